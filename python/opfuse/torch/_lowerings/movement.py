"""Operators that create, copy, view or join tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opfuse.torch._builder import Builder, Value, known, lowers, require

_END = 2**63 - 1


@lowers("alias", "detach", "clone", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def _same(_g: Builder, x: Value, *_args: Any, pin_memory: bool = False, **_kwargs: Any) -> Value:
    require(not pin_memory, "it pins memory")
    return x


@lowers("copy")
def _copy(g: Builder, _x: Value, source: Value, non_blocking: bool = False) -> Value:
    return g.expand(source, g.result.shape)


@lowers("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _view(g: Builder, x: Value, *_args: Any) -> Value:
    return g.reshape(x, g.result.shape)


@lowers("as_strided")
def _as_strided(g: Builder, x: Value, size: Any, stride: Any, storage_offset: Any = None) -> Value:
    """Only where it changes the strides of axes of one element, as pooling to 1 x 1 does."""
    traced = g.operands[0]
    axes = zip(traced.shape, traced.stride(), size, stride, strict=False)
    is_same = x.rank == len(size) and all(
        known(old_size == new_size) and (known(new_size == 1) or known(old_step == new_step))
        for old_size, old_step, new_size, new_step in axes
    )
    require(is_same and storage_offset is None, "it addresses memory")
    return x


@lowers("expand")
def _expand(g: Builder, x: Value, _size: Any, implicit: bool = False) -> Value:
    return g.expand(x, g.result.shape)


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(g: Builder, x: Value, shape: Sequence[Any], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return g.expand(g.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@lowers("permute")
def _permute(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, [axis % x.rank for axis in dims])


@lowers("transpose.int", "t")
def _transpose(g: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return g.permute(x, order)


@lowers("slice.Tensor")
def _slice(
    g: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    return g.slice(x, dim, 0 if start is None else start, _END if end is None else end, step)


def _position(index: Any, size: Any) -> Any:
    """Counted from the start. The comparison guards the sign of a symbolic index."""
    return index + size if index < 0 else index


@lowers("select.int")
def _select(g: Builder, x: Value, dim: int, index: Any) -> Value:
    start = _position(index, x.shape[dim])
    return g.reshape(g.slice(x, dim, start, start + 1), g.result.shape)


@lowers("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def _split(g: Builder, x: Value, _sizes: Any, dim: int = 0) -> list[Value]:
    parts, start = [], 0
    for part in g.result:
        parts.append(g.slice(x, dim, start, start + part.shape[dim]))
        start += part.shape[dim]
    return parts


@lowers("unbind.int")
def _unbind(g: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [g.reshape(g.slice(x, dim, i, i + 1), part.shape) for i, part in enumerate(g.result)]


@lowers("cat")
def _cat(g: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    # A tensor of shape (0,) may join any other.
    parts = [g.cast(x, g.result.dtype) for x in tensors if x.rank == g.result.dim()]
    return g.op("Concat", *parts, axis=dim)


def _overwrite(g: Builder, x: Value, source: Value, axis: int, start: Any, end: Any) -> Value:
    before, after = g.slice(x, axis, 0, start), g.slice(x, axis, end, _END)
    return g.op("Concat", before, g.cast(source, x.dtype), after, axis=axis)


@lowers("slice_scatter")
def _slice_scatter(
    g: Builder,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    size, count = x.shape[dim], source.shape[dim]
    first = torch.sym_min(torch.sym_max(_position(0 if start is None else start, size), 0), size)
    if known(step == 1):
        return _overwrite(g, x, source, dim, first, first + count)
    if count == 0:
        return x
    begin, limit, stride, one, zero, last = (
        g.cast(number, torch.int64) for number in (-first, size - first, step, 1, 0, count - 1)
    )
    offsets = g.op("Range", begin, limit, one)
    nearest = g.op("Min", g.op("Max", g.op("Div", offsets, stride), zero), last)
    is_written = g.test("Equal", g.op("Mul", nearest, stride), offsets)
    along_axis = [size] + [1] * (x.rank - 1 - dim % x.rank)
    spread = g.op("Gather", g.cast(source, x.dtype), nearest, axis=dim)
    return g.where(g.reshape(is_written, along_axis), spread, x)


@lowers("select_scatter")
def _select_scatter(g: Builder, x: Value, source: Value, dim: int, index: Any) -> Value:
    shape, start = list(x.shape), _position(index, x.shape[dim])
    shape[dim] = 1
    return _overwrite(g, x, g.reshape(source, shape), dim, start, start + 1)


@lowers("flip")
def _flip(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims if x.rank else ():
        x = g.slice(x, axis, -1, -_END, -1)
    return x


@lowers("repeat")
def _repeat(g: Builder, x: Value, repeats: Sequence[Any]) -> Value:
    shape = [1] * (len(repeats) - x.rank) + list(x.shape)
    return g.op("Tile", g.reshape(x, shape), g.ints(repeats)) if repeats else x


def _pad(mode: str, g: Builder, x: Value, pad: Sequence[Any], value: Any = 0) -> Value:
    # ONNX crops before it reflects, and ATen after.
    require(mode == "constant" or all(known(amount >= 0) for amount in pad), "it also crops")
    amounts = [*pad, *[0] * (2 * x.rank - len(pad))]
    pads = g.ints([*amounts[-2::-2], *amounts[::-2]])
    return g.op("Pad", x, pads, g.filler(value), mode=mode) if pad else x


lowers("constant_pad_nd")(partial(_pad, "constant"))
for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d")(partial(_pad, "reflect"))
    lowers(f"replication_pad{_rank}d")(partial(_pad, "edge"))


def _triangle(upper: int, g: Builder, x: Value, diagonal: Any = 0) -> Value:
    return g.op("Trilu", x, g.cast(diagonal, torch.int64), upper=upper)


lowers("tril")(partial(_triangle, 0))
lowers("triu")(partial(_triangle, 1))


def _filled(value: Any, g: Builder, *_args: Any, pin_memory: bool = False, **_kwargs: Any) -> Value:
    require(not pin_memory, "it pins memory")
    return g.expand(g.filler(value), g.result.shape)


lowers("ones", "ones_like", "new_ones")(partial(_filled, 1))
lowers("zeros", "zeros_like", "new_zeros", "zero")(partial(_filled, 0))
lowers("empty.memory_format", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(
    partial(_filled, 0)
)


@lowers("full", "full_like", "new_full", "fill.Scalar", "fill.Tensor", "scalar_tensor")
def _full(g: Builder, *args: Any, **kwargs: Any) -> Value:
    return _filled(args[-1], g, **kwargs)


@lowers("arange.start", "arange.start_step")
def _arange(g: Builder, start: Any, _end: Any, step: Any = 1, **kwargs: Any) -> Value:
    require(not kwargs.get("pin_memory"), "it pins memory")
    is_whole = all(isinstance(number, int | torch.SymInt) for number in (start, step))
    require(is_whole or g.result.dtype.is_floating_point, "it counts integers by fractions")
    dtype = torch.int64 if is_whole else torch.float64
    counted = g.op("Range", *(g.cast(number, torch.int64) for number in (0, g.result.shape[0], 1)))
    scaled = g.op("Mul", g.cast(counted, dtype), g.cast(step, dtype))
    return g.op("Add", scaled, g.cast(start, dtype))


@lowers("arange", "prims::iota")
def _count(g: Builder, end: Any, start: Any = 0, step: Any = 1, **kwargs: Any) -> Value:
    return _arange(g, start, end, step, **kwargs)
