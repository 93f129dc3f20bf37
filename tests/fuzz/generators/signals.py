"""Fourier transforms and their windows."""

import numpy as np
from onnx import TensorProto

from cases import NEW_RUNTIME, require
from generators.registry import generates


@generates("DFT", smooth=True)
def dft(g):
    rank, parts = g.between(3, 4), g.between(1, 2)
    x = g.tensor([*g.several(rank - 1, 1, 6), parts], g.dtype())
    axis = g.maybe(g.signed(g.between(1, rank - 2), rank))
    inverse = g.flag()
    onesided = g.flag() if parts == 1 and not inverse else None
    length = g.setting(g.maybe(g.between(1, 8), 0.4), g.dtype(1))
    g.add(x, length, g.setting(axis), axis=axis, inverse=inverse, onesided=onesided)


@generates("STFT", smooth=True)
def stft(g):
    length, parts, dtype = g.between(1, 8), g.between(1, 2), g.dtype()
    x = g.tensor([g.between(1, 2), length + g.between(0, 9), parts], dtype)
    window = g.maybe(g.tensor([length], dtype))
    # ONNX Runtime reads past the window of a complex signal, and 1.24 steps twice as far in one.
    require(parts == 1 or (NEW_RUNTIME and not window))
    frame = g.setting(g.maybe(length) if window else length)
    # ONNX's shape inference has another default for `onesided` than its specification.
    onesided = g.between(0, 1) if parts == 1 else 0
    g.add(x, g.setting(g.between(1, 4)), window, frame, onesided=onesided)


def output_type(g):
    return g.option(TensorProto.FLOAT, TensorProto.DOUBLE)


@generates("HannWindow", "HammingWindow", "BlackmanWindow")
def window(g):
    g.add(g.setting(g.between(2, 20), g.dtype()), periodic=g.flag(), output_datatype=output_type(g))


@generates("MelWeightMatrix")
def mel_weight_matrix(g):
    dtype = g.dtype()
    counts = [g.between(1, 8), g.choose([8, 16, 33, 64]), g.choose([8000, 16000])]
    hertz = [g.choose([0, 20, 300]), g.choose([3000, 3900])]
    operands = [*(g.setting(n, dtype) for n in counts), *(g.setting(f, np.float32) for f in hertz)]
    g.add(*operands, output_datatype=output_type(g))
