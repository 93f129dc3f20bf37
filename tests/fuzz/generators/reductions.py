"""Reductions, scans, softmaxes, losses and normalizations."""

import math

import numpy as np

from cases import require
from generators.registry import generates


def reduce(g, x):
    axes = g.maybe(g.axes(x.rank, 0), 0.85)
    attributes = {"axes": axes, "keepdims": g.flag(), "noop_with_empty_axes": g.flag()}
    if x.array.size == 0:
        require(x.dtype != np.float16 or g.opset >= 18)  # Upgraded, ONNX Runtime dies of these.
        # ONNX Runtime then ignores negative axes and `noop_with_empty_axes`.
        require(min(axes) >= 0 if axes else not attributes["noop_with_empty_axes"])
        # Its mean of nothing is 0 and not NaN, and so is its extreme of no integers.
        integers = x.dtype.kind != "f" and g.op in ("ReduceMax", "ReduceMin", "ReduceLogSum")
        undefined = integers or g.op == "ReduceMean"
        require(not undefined or (axes and all(x.shape[axis] for axis in axes)))
    g.add(x, g.setting(axes), **attributes)


@generates("ReduceSum", "ReduceL1", exact=True, smooth=True, special=True)
@generates("ReduceMax", "ReduceMin", exact=True, smooth=True, extreme=True)
@generates("ReduceSumSquare", "ReduceL2", "ReduceMean", smooth=True)
def reduction(g):
    reduce(g, g.data())


@generates("ReduceLogSumExp", smooth=True, large=True)
def log_sum_exp(g):
    x = g.data()
    require(x.dtype.kind == "f")  # ONNX Runtime truncates each term of an integer sum.
    reduce(g, x)


@generates("ReduceProd")
def product(g):
    x = g.data(0, 2)
    require(x.array.size <= 12)
    reduce(g, x)


@generates("ReduceLogSum")
def log_sum(g):
    reduce(g, g.within(1, 5, g.shape(g.between(0, 3)), g.dtype()))


@generates("ArgMax", "ArgMin", extreme=True)
def arg_extreme(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    # ONNX Runtime ignores a negative axis of an empty tensor.
    require(x.shape[axis or 0] > 0 and (x.array.size > 0 or (axis or 0) >= 0))
    g.add(x, axis=axis, keepdims=g.flag(), select_last_index=g.flag())


@generates("CumSum", exact=True, smooth=True, special=True)
@generates("CumProd", needs_new_runtime=True)
def cumulative(g):
    x = g.data(1)
    g.add(x, g.setting(g.axis(x.rank), g.dtype(1)), exclusive=g.flag(), reverse=g.flag())


@generates("Softmax", "LogSoftmax", smooth=True, large=True)
@generates("Hardmax", exact=True)
def along_rows(g):
    x = g.data(1)
    g.add(x, axis=g.maybe(g.axis(x.rank), 0.7 if x.rank > 1 else 1))


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", smooth=True, large=True)
def loss(g):
    x = g.data(2)
    require(x.array.size > 0)
    classes = x.shape[1]
    labels = g.within(0, classes - 1, [x.shape[0], *x.shape[2:]], g.dtype(1))
    attributes = {"reduction": g.option("none", "sum", "mean"), "ignore_index": g.option(0, -100)}
    g.add(x, labels, g.maybe(g.positive([classes], x.dtype)), outputs=g.between(1, 2), **attributes)


def epsilon(g, x):
    """The default magnifies the rounding of a row whose elements are all alike."""
    return g.option(0.5, 0.01) if x.exact and x.dtype != np.float16 else 0.5


def parameters(g, x, shape, count=2):
    return [g.tensor(shape, x.dtype) for _ in range(count)]


@generates("BatchNormalization", smooth=True)
def batch_normalization(g):
    x = g.data(2)
    spatial = g.option(0, 1) if g.opset < 9 else None
    shape = x.shape[1:] if spatial == 0 else x.shape[1:2]
    training = g.flag() if g.opset >= 14 and x.array.size else None
    operands = [*parameters(g, x, shape, 3), g.positive(shape, x.dtype)]
    # ONNX Runtime updates the statistics in place, even if they are the scale or the bias too.
    require(not training or len({operand.array.tobytes() for operand in operands}) == 4)
    g.add(
        x,
        *operands,
        outputs=3 if training else 1,
        epsilon=0.5 if training else g.option(0.5),
        momentum=g.option(0.75),
        spatial=spatial,
        training_mode=training,
    )


@generates("InstanceNormalization", smooth=True)
def instance_normalization(g):
    x = g.data(3, 5)
    require(0 not in x.shape[2:])  # ONNX Runtime dies of an empty image.
    g.add(x, *parameters(g, x, x.shape[1:2]), epsilon=epsilon(g, x))


@generates("GroupNormalization", smooth=True)
def group_normalization(g):
    x = g.data(3)
    require(x.shape[1] > 0)  # ONNX's body reshapes by a 0, which means "keep".
    groups = g.choose([n for n in range(1, 34) if x.shape[1] % n == 0])
    shape = [x.shape[1] if g.opset >= 21 else groups]
    attributes = {"num_groups": groups, "epsilon": g.choose([0.5, 0.1]), "stash_type": g.option(1)}
    g.add(x, *parameters(g, x, shape), **attributes)


@generates("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", smooth=True)
def layer_normalization(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    shape = x.shape[-1 if axis is None else axis :]
    if g.op != "SimplifiedLayerNormalization" and g.chance(0.3):
        shape = g.broadcastable(x.shape, grow=False)
    scale, bias = parameters(g, x, shape)
    # The statistics of ONNX Runtime's own operator serve training alone.
    outputs = [True, *(g.op == "LayerNormalization" and g.chance(0.3) for _ in range(2))]
    attributes = {"axis": axis, "epsilon": epsilon(g, x), "stash_type": g.option(1)}
    g.add(x, scale, g.maybe(bias), outputs=outputs, **attributes)


@generates("LpNormalization")
def lp_normalization(g):
    x = g.data(1)
    require(x.array.size > 0)  # ONNX Runtime divides by the length.
    g.add(x, axis=g.maybe(g.axis(x.rank)), p=g.option(1, 2))


@generates("MeanVarianceNormalization")
def mean_variance_normalization(g):
    x = g.data(2)
    # From opset 13 ONNX's checker fails on the default axes, also in an upgraded file.
    axes = g.maybe(g.axes(x.rank), 0.5 if x.rank == 4 and g.opset >= 13 else 1)
    over = tuple(axes or (0, 2, 3))
    require(x.dtype != np.float16)  # Its body in ONNX has constants in fp32.
    # It has no epsilon to speak of.
    require(math.prod(x.shape) > 0 and x.array.astype(float).std(over).min() > 0.4)
    g.add(x, axes=axes)


@generates("LRN", smooth=True)
def local_response_normalization(g):
    numbers = {name: g.option(0.5, 2.0) for name in ("alpha", "beta", "bias")}
    x = g.data(4, 4)
    require(0 not in x.shape[1:])  # ONNX Runtime dies of an empty image.
    g.add(x, size=g.choose([1, 3, 5]), **numbers)
