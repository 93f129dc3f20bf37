"""Quantizers and quantized products. Scales are powers of two, so that ties are exact."""

import numpy as np

from cases import NEW_RUNTIME, require
from drafts import type_number
from generators.matmuls import factors
from generators.registry import generates
from generators.windows import convolution

BYTES = [np.dtype(np.uint8), np.dtype(np.int8)]


def scale(g, shape=(), dtype=np.float32):
    return g.given(2.0 ** g.random.integers(-6, 2, shape), dtype)


def zero_point(g, dtype, shape=()):
    return g.given(g.numbers(shape, dtype))


def granularity(g, x):
    """The shape of the scales, and the attributes that say what they are for."""
    if g.opset < 13 or x.rank == 0 or g.chance(0.4):
        return g.choose([[], [], [1]]), {"axis": None, "block_size": None}
    axis = g.maybe(g.axis(x.rank), 0.7 if x.rank > 1 else 1)
    along = 1 if axis is None else axis
    if g.opset < 21 or g.op.startswith("com.microsoft") or g.chance(0.5):
        return [x.shape[along]], {"axis": axis, "block_size": g.option(0)}
    block, shape = g.between(1, 4), list(x.shape)
    shape[along] = -(-shape[along] // block)
    return shape, {"axis": axis, "block_size": block}


@generates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(g):
    x, dtype = g.data(), g.dtype(2)
    require(x.dtype != np.float16 or NEW_RUNTIME)  # 1.24 truncates the quotients of halves.
    shape, attributes = granularity(g, x)
    require(x.array.size > 0 or not attributes["block_size"])  # ONNX Runtime divides by a size.
    zero = g.maybe(zero_point(g, dtype, shape))
    attributes |= {"output_dtype": g.maybe(type_number(dtype)), "precision": None}
    g.add(x, scale(g, shape, x.dtype), zero, saturate=g.flag(), **attributes)


@generates("DequantizeLinear", "com.microsoft.DequantizeLinear", exact=True, extreme=True)
def dequantize(g):
    x = g.data()
    shape, attributes = granularity(g, x)
    zero = None if x.dtype == np.int32 else g.maybe(zero_point(g, x.dtype, shape))
    dtype = g.dtype(1)
    # ONNX Runtime's own operator writes floats into an fp16 result of int32.
    require(x.dtype != np.int32 or dtype == np.float32)
    g.add(x, scale(g, shape, dtype), zero, output_dtype=g.maybe(type_number(dtype)), **attributes)


def quantizes_exactly(g, shape):
    """Its range is 255 steps of a power of two."""
    array = g.random.integers(0, 511, shape) / 2
    require(array.size >= 2)
    array.flat[:2] = 0, 255
    return g.given((array - g.choose([0, 100, 255])) / 32, np.float32)


@generates("DynamicQuantizeLinear")
def dynamic_quantize(g):
    g.add(quantizes_exactly(g, g.shape(g.between(1, 3))), outputs=3)


def quantized_factors(g):
    """Also the shape of the second one's parameters."""
    a, b = factors(g, [g.choose(BYTES), g.choose(BYTES)])
    require(a.shape[-1] > 0)  # ONNX Runtime leaves an empty sum unwritten.
    return a, b, g.choose([(), b.shape[-1:] if b.rank == 2 else (1,)])


@generates("MatMulInteger")
def matmul_integer(g):
    a, b, columns = quantized_factors(g)
    g.add(a, b, g.maybe(zero_point(g, a.dtype)), g.maybe(zero_point(g, b.dtype, columns)))


def with_parameters(g, x, shape=()):
    return x, scale(g, shape), zero_point(g, x.dtype, shape)


@generates("QLinearMatMul")
def qlinear_matmul(g):
    a, b, columns = quantized_factors(g)
    g.add(*with_parameters(g, a), *with_parameters(g, b, columns), *with_parameters(g, a)[1:])


@generates("ConvInteger")
def conv_integer(g):
    x, shape, attributes = convolution(g)
    weights = g.tensor(shape, g.dtype(1))
    g.add(x, weights, *(g.maybe(zero_point(g, v.dtype)) for v in (x, weights)), **attributes)


@generates("QLinearConv")
def qlinear_conv(g):
    x, shape, attributes = convolution(g)
    weights = g.tensor(shape, g.dtype(3))
    filters = [weights, scale(g, g.choose([(), shape[:1]])), zero_point(g, weights.dtype)]
    bias = g.maybe(g.tensor(shape[:1], np.int32))
    g.add(*with_parameters(g, x), *filters, *with_parameters(g, x)[1:], bias, **attributes)


@generates("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(g):
    a, b, columns = quantized_factors(g)
    require(b.rank > 1)
    zeros = g.maybe(zero_point(g, a.dtype)), g.maybe(zero_point(g, b.dtype, columns))
    g.add(a, b, scale(g), scale(g, columns), *zeros, g.maybe(g.tensor(b.shape[-1:], "f")))


@generates("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(g):
    a = quantizes_exactly(g, g.shape(g.between(2, 3)))
    b = g.tensor([a.shape[-1], g.size()], g.choose(BYTES))
    columns = g.choose([(), b.shape[1:]])
    zero, bias = g.maybe(zero_point(g, b.dtype, columns)), g.maybe(g.tensor(b.shape[1:], "f"))
    g.add(a, b, scale(g, columns), zero, bias)
