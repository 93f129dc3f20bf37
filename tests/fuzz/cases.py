"""What all kinds of random graph share."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    NotImplemented,
    RuntimeException,
)

from harness import run_onnxruntime

onnxruntime.set_default_logger_severity(3)  # Its RoiAlign warns outside any session.

REFUSALS = (Fail, InvalidArgument, InvalidGraph, NotImplemented, RuntimeException)
RUNTIME_VERSION = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
NEW_RUNTIME = RUNTIME_VERSION >= (1, 30)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]
MAX_ELEMENTS = 20000


class DiscardError(Exception):
    """The proposed node is invalid, or too sensitive to rounding."""


@dataclass
class Value:
    name: str
    array: np.ndarray
    exact: bool = True  # Whether every runtime computes the same bits.

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype

    @property
    def finite(self):
        return bool(np.isfinite(self.array).all())


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: dict
    scale: float  # The largest finite value anywhere in the graph.
    upgrade: int | None = None  # The opset that `optimize` is also asked for.
    functions: bool = False  # Whether `optimize` writes fused regions as functions.
    precision: float = 2e-5  # The error allowed, as a part of `scale`.
    operators: tuple = ()  # Those that were drawn, without their helpers.


class Chooser:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.names = 0

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        self.names += 1
        return f"v{self.names}"


def require(condition):
    if not condition:
        raise DiscardError


def run_on_copies(model, inputs):
    """ONNX Runtime's BatchNormalization writes its running statistics into the inputs."""
    return run_onnxruntime(model, {name: array.copy() for name, array in inputs.items()})


def describe(name, array, shape=None):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape if shape is None else shape)


def largest_finite(array):
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def is_on_grid(array):
    """Sums and products of such numbers do not round."""
    return not (array[np.isfinite(array)].astype(np.float64) * 256 % 1).any()
