"""Operators that read, write or select at positions which data gives."""

import math

import numpy as np

from cases import require
from generators.registry import MOVES, generates


def indices(g, length, shape, dtype=np.int64):
    return g.within(-length if g.opset >= 11 else 0, length - 1, shape, dtype)


def coordinates(g, lengths, shape):
    """[*shape, len(lengths)]"""
    return np.stack([indices(g, length, shape).array for length in lengths], -1)


@generates("Gather", **MOVES)
def gather(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    g.add(x, indices(g, x.shape[axis or 0], g.shape(g.between(0, 2)), g.dtype(1)), axis=axis)


def element_indices(g, x, axis):
    shape = [g.choose([size, g.between(min(size, 1), size)]) for size in x.shape]
    shape[axis] = g.size()
    return indices(g, x.shape[axis], shape, g.dtype(1))


@generates("GatherElements", **MOVES)
def gather_elements(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    g.add(x, element_indices(g, x, axis or 0), axis=axis)


@generates("GatherND", **MOVES)
def gather_nd(g):
    x = g.data(1)
    batch = g.between(0, x.rank - 1) if g.opset >= 12 else 0
    lengths = x.shape[batch : g.between(batch + 1, x.rank)]
    shape = [*x.shape[:batch], *g.shape(g.between(0, 2))]
    g.add(x, g.given(coordinates(g, lengths, shape)), batch_dims=batch or g.option(0))


def reduction(g):
    return g.option("none", "add", "mul", *["max", "min"] * (g.opset >= 18))


@generates("Scatter", exact=True, opsets=range(9, 11))
@generates("ScatterElements", exact=True)
def scatter_elements(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    positions = element_indices(g, x, axis or 0)
    g.add(x, positions, g.tensor(positions.shape, x.dtype), axis=axis, reduction=reduction(g))


@generates("ScatterND", exact=True)
def scatter_nd(g):
    x = g.data(1)
    depth, shape = g.between(1, x.rank), g.several(g.between(0, 2), 0 if g.empty_axes else 1, 3)
    reduces = reduction(g)
    if reduces != "mul" and g.chance(0.3):
        shape = [g.between(17, 60)]  # So many are sorted first.
    positions = g.given(coordinates(g, x.shape[:depth], shape))
    g.add(x, positions, g.tensor([*shape, *x.shape[depth:]], x.dtype), reduction=reduces)


@generates("TensorScatter", **MOVES, needs_new_runtime=True)
def tensor_scatter(g):
    cache = g.data(3)
    axis = g.maybe(g.signed(g.between(1, cache.rank - 1), cache.rank))
    mode = g.option("linear", "circular")
    shape = list(cache.shape)
    length = shape[axis or -2]
    shape[axis or -2] = count = g.between(0, length)
    starts = g.within(0, 2 * length if mode == "circular" else length - count, shape[:1])
    g.add(cache, g.tensor(shape, cache.dtype), g.maybe(starts), axis=axis, mode=mode)


@generates("ReverseSequence", **MOVES)
def reverse_sequence(g):
    x, time = g.data(2), g.maybe(g.between(0, 1))
    batch = None if time is None else 1 - time
    lengths = g.within(1, x.shape[time or 0], [x.shape[1 - (time or 0)]])
    g.add(x, lengths, time_axis=time, batch_axis=batch)


@generates("OneHot", exact=True)
def one_hot(g):
    depth, shape = g.between(1, 5), g.shape(g.between(1, 3))
    require(0 not in shape)  # ONNX Runtime divides by a product of sizes.
    # ONNX Runtime has kernels for a few combinations of types.
    positions, count, values = g.choose(["qqq", "qqf", "fff", "qff", "iff", "fqq", "qfq", "qif"])
    # It counts negative indices from the end before opset 11 too.
    chosen = g.within(-depth - 1 if g.opset >= 11 else 0, depth + 1, shape, positions)
    operands = g.setting(g.choose([depth, [depth]]), count), g.tensor([2], values)
    g.add(chosen, *operands, axis=g.maybe(g.axis(len(shape) + 1)))


@generates("TopK", exact=True, extreme=True)
def top_k(g):
    is_long = g.chance(0.2)  # More than one block sorts.
    x = g.tensor([g.between(1, 3), g.between(2000, 9000)], g.dtype()) if is_long else g.data(1)
    axis = None if is_long else g.maybe(g.axis(x.rank))
    require(x.array.size > 0)  # ONNX Runtime divides by the number of rows.
    k = g.between(0 if g.empty_axes else 1, max(x.shape[-1 if axis is None else axis], 1))
    k = min(k, g.between(1, 300)) if is_long else k
    # With `sorted` = 0 any order is right.
    g.add(x, g.setting([k]), outputs=2, k=k, axis=axis, largest=g.flag(), sorted=g.option(1))


@generates("NonZero", special=True, extreme=True)
def non_zero(g):
    g.add(g.data(1))


@generates("Compress", **MOVES)
def compress(g):
    x = g.data(1)
    axis = g.maybe(g.axis(x.rank))
    length = math.prod(x.shape) if axis is None else x.shape[axis]
    g.add(x, g.tensor([g.choose([length, g.between(0, length)])], np.bool_), axis=axis)


@generates("Unique", exact=True, extreme=True)
def unique(g):
    x = g.data(1, 3)
    require(x.array.size > 0)  # ONNX Runtime dies of an empty one.
    wanted = [True, *(g.chance(0.6) for _ in range(3))]
    g.add(x, outputs=wanted, axis=g.maybe(g.axis(x.rank)), sorted=g.flag())


@generates("NonMaxSuppression")
def non_max_suppression(g):
    batch, classes, count = g.shape(3)
    centered = g.flag()
    if g.chance(0.3):
        batch, count = 1, g.between(60, 200)  # The kernel takes 64 at a time.
    require(batch * classes * count < 1000)
    boxes = (g.positive if centered else g.tensor)([batch, count, 4], np.float32)
    scores = g.random.permutation(batch * classes * count).reshape(batch, classes, count) / 16
    limits = [
        g.setting(g.maybe([g.between(0, g.choose([5, count]))], 0.9)),
        g.setting(g.option([0.13], [0.51]), "f"),
        g.setting(g.option([0.2], [0.5]), "f"),
    ]
    g.add(boxes, g.given(scores, "f"), *limits, center_point_box=centered)
