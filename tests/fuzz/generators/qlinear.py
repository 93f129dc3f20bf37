"""ONNX Runtime's operators on 8-bit tensors."""

import numpy as np

from cases import require
from generators.quantization import BYTES, quantizes_exactly, scale, zero_point
from generators.recurrent import activations
from generators.registry import generates
from generators.windows import image, pool


def codes(g, shape, dtype):
    """Over the whole range of the type."""
    return g.within(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def uneven_scale(g):
    """With it a result is hardly ever within rounding of a tie."""
    return g.given(g.random.uniform(0.01, 0.05), np.float32)


def parameters(g, dtype, draw_scale=uneven_scale, optional=False):
    """ONNX Runtime dies where a node's last input is left out, so that one is never optional."""
    zero = codes(g, (), dtype)
    return draw_scale(g), g.maybe(zero, 0.8) if optional else zero


def operand(g, shape, dtype, **options):
    return codes(g, shape, dtype), *parameters(g, dtype, **options)


@generates("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(g):
    shape, dtype = g.shape(g.between(0, 3)), g.choose(BYTES)
    draw, shapes = g.choose([scale, uneven_scale]), [shape, g.broadcastable(shape)]
    a, b = (operand(g, sizes, dtype, draw_scale=draw, optional=True) for sizes in shapes)
    g.add(*a, *b, *parameters(g, dtype, draw))


@generates("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def qlinear_activation(g):
    dtype = g.choose(BYTES)
    x = operand(g, g.shape(g.between(0, 3)), dtype, optional=True)
    g.add(*x, *parameters(g, dtype), alpha=g.factor())


@generates("com.microsoft.QLinearSoftmax")
def qlinear_softmax(g):
    shape, dtype = g.several(g.between(1, 3), 2, 5), g.choose(BYTES)
    # ONNX Runtime wraps a signed result that lies beyond the type.
    steps = g.given(1 / g.choose([255, 100.5, *[256] * (dtype.kind == "u")]), np.float32)
    result = steps, g.given(np.iinfo(dtype).min, dtype)
    axis = g.maybe(g.axis(len(shape)))
    g.add(*operand(g, shape, dtype), *result, axis=axis, opset=g.choose([11, 13]))


@generates("com.microsoft.QLinearConcat")
def qlinear_concat(g):
    shape, dtype = g.several(g.between(1, 3), 1, 4), g.choose(BYTES)
    axis, inputs = g.axis(len(shape)), list(parameters(g, dtype))
    for _ in range(g.between(2, 3)):
        shape[axis] = g.between(1, 3)
        inputs += operand(g, shape, dtype)
    g.add(*inputs, axis=axis)


@generates("com.microsoft.QLinearWhere")
def qlinear_where(g):
    shape, dtype = g.several(g.between(1, 3), 1, 4), g.choose(BYTES)
    x, y = (operand(g, g.broadcastable(shape, False), dtype) for _ in range(2))
    result = parameters(g, dtype)
    for parameter in (*x[1:], *y[1:], *result):  # ONNX Runtime dies of some that are inputs.
        g.constant(parameter)
    g.add(g.tensor(shape, np.bool_), *x, *y, *result)


def add_pool(g, shape, **attributes):
    require(shape[0] > 0)  # ONNX Runtime divides by it.
    last, dtype = g.flag(), g.choose(BYTES)
    shape = [shape[0], *shape[2:], shape[1]] if last else shape
    x = operand(g, shape, dtype)
    g.add(*x, *parameters(g, dtype), channels_last=last, **attributes)


@generates("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_pool(g):
    add_pool(g, image(g).shape)


@generates("com.microsoft.QLinearAveragePool")
def qlinear_pool(g):
    x, attributes = pool(g)
    # ONNX Runtime counts what `ceil_mode` adds as pads too, as in its older AveragePool.
    counts_pads = g.option(0) if attributes["ceil_mode"] else g.flag()
    add_pool(g, x.shape, count_include_pad=counts_pads, **attributes)


@generates("com.microsoft.QGemm")
def qgemm(g):
    (rows, depth, columns), flips = g.several(3, 1, 5), [g.flag(), g.flag()]
    a_type = g.choose(BYTES)
    b_type = a_type if a_type.kind == "i" else g.choose(BYTES)
    a = g.tensor([rows, depth][:: -1 if flips[0] else 1], a_type)
    b = g.tensor([depth, columns][:: -1 if flips[1] else 1], b_type)
    each = g.choose([(), (columns,)])
    g.add(
        *(a, scale(g), zero_point(g, a_type)),
        *(b, scale(g, each), zero_point(g, b_type, each)),
        g.maybe(g.tensor(g.broadcastable([rows, columns], grow=False), np.int32)),
        *g.choose([(), (scale(g), zero_point(g, a_type))]),
        transA=flips[0],
        transB=flips[1],
        alpha=g.option(0.5, 2.0),
    )


@generates("com.microsoft.QEmbedLayerNormalization")
def qembed_layer_normalization(g):
    *tokens, width = g.several(3, 1, 4)
    dtype, segments = g.choose(BYTES), g.maybe(g.within(0, 1, tokens, np.int32))
    shapes = [[5, width], [5, width], segments and [2, width], [width], [width]]
    g.add(
        g.within(0, 4, tokens, np.int32),
        segments,
        # ONNX Runtime needs their sizes stated.
        *(shape and g.setting(g.numbers(shape, dtype), dtype) for shape in shapes),
        g.maybe(g.within(0, 1, tokens, np.int32)),
        *(shape and scale(g) for shape in shapes),
        *(shape and zero_point(g, dtype) for shape in shapes),
        outputs=2,
        epsilon=g.choose([0.5, 0.1]),
    )


@generates("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(g):
    direction = g.option("forward", "reverse", "bidirectional")
    directions = 2 if direction == "bidirectional" else 1
    (steps, batch, features, hidden), dtype = g.several(4, 1, 3), g.choose(BYTES)
    each = g.choose([[directions], [directions, 4 * hidden]])

    def uneven(*shape):
        return g.maybe(g.given(g.random.uniform(-1, 1, shape), np.float32))

    def scale_and_zero():  # ONNX Runtime takes one zero point, which is 0 for signed weights.
        zero = g.given(np.full(each, g.between(0, 9) * (dtype.kind == "u")), dtype)
        return g.given(g.random.uniform(0.02, 0.1, each), np.float32), zero

    g.add(
        quantizes_exactly(g, [steps, batch, features]),
        *(g.tensor([directions, size, 4 * hidden], dtype) for size in (features, hidden)),
        uneven(directions, 8 * hidden),
        g.maybe(g.given([steps] * batch, np.int32)),
        *(uneven(directions, batch, hidden) for _ in range(2)),
        uneven(directions, 3 * hidden),
        *scale_and_zero(),
        *scale_and_zero(),
        outputs=[g.chance(0.7) for _ in range(3)],
        direction=direction,
        hidden_size=hidden,
        clip=g.option(None, 0.5),
        input_forget=g.flag(),
        **activations(g, 3 * directions),
    )
