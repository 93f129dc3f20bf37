"""The operators of `ai.onnx.ml` that converters put around a network."""

import math

import numpy as np

from generators.registry import generates


def features(g):
    return g.tensor(g.several(g.between(1, 2), 1, 4), g.dtype())


def floats(g, count):
    return g.numbers([count], np.float32).tolist()


@generates("ai.onnx.ml.Scaler", smooth=True)
def scaler(g):
    x = features(g)
    count = g.choose([1, x.shape[-1]])
    g.add(x, offset=floats(g, count), scale=floats(g, count))


@generates("ai.onnx.ml.ArrayFeatureExtractor", exact=True, smooth=True)
def array_feature_extractor(g):
    x = features(g)
    g.add(x, g.within(0, x.shape[-1] - 1, g.several(g.between(1, 2), 1, 3)))


@generates("ai.onnx.ml.Binarizer")
def binarizer(g):
    g.add(g.data(), threshold=g.factor())


@generates("ai.onnx.ml.Imputer", special=True)
def imputer(g):
    x = features(g)
    count, is_float = g.choose([1, x.shape[-1]]), x.dtype.kind == "f"
    g.add(
        x,
        imputed_value_floats=floats(g, count) if is_float else None,
        imputed_value_int64s=None if is_float else g.several(count, -9, 9),
        replaced_value_float=g.option(0.5, math.nan),
        replaced_value_int64=g.option(2),
    )


@generates("ai.onnx.ml.Normalizer")
def normalizer(g):
    g.add(features(g), norm=g.option("MAX", "L1", "L2"))


@generates("ai.onnx.ml.LinearRegressor", smooth=True)
def linear_regressor(g):
    x, targets = features(g), g.between(1, 3)
    g.add(
        x,
        coefficients=floats(g, targets * x.shape[-1]),
        intercepts=g.maybe(floats(g, targets)),
        targets=targets,
        post_transform=g.option("NONE"),
    )
