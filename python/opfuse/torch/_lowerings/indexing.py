"""Operators that read at computed indices. Each checks them as ATen does."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opfuse.torch._builder import Builder, Value, known, lowers, require


@lowers("embedding")
def _embedding(g: Builder, table: Value, index: Value, *_args: Any, **_kwargs: Any) -> Value:
    return g.op("Gather", table, g.checked_index(index, 0, table.shape[0]))


@lowers("index_select")
def _index_select(g: Builder, x: Value, dim: int, index: Value) -> Value:
    require(x.rank, "it indexes a scalar")
    picked = g.op("Gather", x, g.checked_index(index, 0, x.shape[dim]), axis=dim)
    return g.reshape(picked, g.result.shape)


@lowers("gather")
def _gather(g: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    require(x.rank and x.rank == index.rank, "it indexes a scalar")
    return g.op("GatherElements", x, g.checked_index(index, 0, x.shape[dim]), axis=dim)


def _index(checks: bool, g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(i.dtype in (torch.int32, torch.int64) for i in given.values()), "it takes a mask")
    require(not known(g.result.numel() == 0), "it reads nothing")
    axes = list(given)
    # The indexed axes become one, and their indices one position in it.
    position, count, zero = None, 1, g.cast(0, torch.int64)
    for axis, index in given.items():
        size = x.shape[axis]
        index = g.checked_index(index, -size, size) if checks else g.cast(index, torch.int64)
        if len(axes) == 1:
            return g.op("Gather", x, index, axis=axis)
        extent = g.cast(size, torch.int64)
        index = g.where(g.test("Less", index, zero), g.op("Add", index, extent), index)
        position = g.op("Add", g.op("Mul", position, extent), index) if position else index
        count *= size
    # The result's new axes take the place of adjacent ones, and otherwise come first.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    moved = g.permute(x, [*others[:first], *axes, *others[first:]])
    merged = g.reshape(moved, [*moved.shape[:first], count, *moved.shape[first + len(axes) :]])
    return g.op("Gather", merged, position, axis=first)


lowers("index.Tensor")(partial(_index, True))
lowers("_unsafe_index.Tensor")(partial(_index, False))
