"""Operators that reduce or scan axes."""

import math
from functools import partial
from typing import Any

import torch

from opfuse.torch._builder import Builder, Value, known, lowers, opmath, require


def _axes(x: Value, dim: Any) -> list[int]:
    if not x.rank:
        return []
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in dims]


def _reduce(g: Builder, operator: str, x: Value, axes: list[int], keepdim: bool) -> Value:
    return g.op(operator, x, g.ints(axes), keepdims=int(keepdim)) if axes else x


def _accumulated(g: Builder, x: Value) -> Value:
    """In the result's type, or in a wider one where ONNX does not reduce that."""
    dtype = g.result.dtype
    return g.cast(g.cast(x, dtype), dtype if dtype.is_floating_point else torch.int64)


def _arithmetic(
    operator: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    axes = _axes(x, dim)
    if operator == "ReduceMean" and any(x.shape[axis] == 0 for axis in axes):
        return g.expand(g.filler(math.nan), g.result.shape)
    return _reduce(g, operator, _accumulated(g, x), axes, keepdim)


lowers("sum", "sum.dim_IntList")(partial(_arithmetic, "ReduceSum"))
lowers("mean", "mean.dim")(partial(_arithmetic, "ReduceMean"))
lowers("prod", "prod.dim_int")(partial(_arithmetic, "ReduceProd"))


def _ordered(g: Builder, x: Value) -> Value:
    return g.cast(x, torch.int32) if x.dtype in (torch.bool, torch.int16) else x


def _extreme(operator: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce(g, operator, _ordered(g, x), _axes(x, dim), keepdim)


lowers("amax", "max")(partial(_extreme, "ReduceMax"))
lowers("amin", "min")(partial(_extreme, "ReduceMin"))


def _logical(operator: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    # Unlike in the other reductions, an empty list names no axis.
    axes = [] if isinstance(dim, list | tuple) and not dim else _axes(x, dim)
    flags = _reduce(g, operator, g.cast(g.cast(x, torch.bool), torch.int32), axes, keepdim)
    return g.test("Greater", flags, g.cast(0, torch.int32))


lowers("any", "any.dim", "any.dims")(partial(_logical, "ReduceMax"))
lowers("all", "all.dim", "all.dims")(partial(_logical, "ReduceMin"))


def _position(operator: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if dim is None or not x.rank:
        flat = g.reshape(x, [math.prod(x.shape)])
        return g.reshape(_position(operator, g, flat, 0), [1] * x.rank if keepdim else [])
    settings: dict[str, Any] = {"dtype": torch.int64, "axis": dim, "keepdims": int(keepdim)}
    found = g.op(operator, _ordered(g, x), **settings)
    if not x.dtype.is_floating_point:
        return found
    # The first NaN wins.
    is_nan = g.cast(g.test("IsNaN", x), torch.int32)
    has_nan = g.cast(_reduce(g, "ReduceMax", is_nan, [dim], keepdim), torch.bool)
    return g.where(has_nan, g.op("ArgMax", is_nan, **settings), found)


def _with_position(kind: str, g: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [
        _extreme(f"Reduce{kind}", g, x, dim, keepdim),
        _position(f"Arg{kind}", g, x, dim, keepdim),
    ]


for _kind in ("Max", "Min"):
    lowers(f"arg{_kind.lower()}")(partial(_position, f"Arg{_kind}"))
    lowers(f"{_kind.lower()}.dim")(partial(_with_position, _kind))


@lowers("var_mean.correction")
def _var_mean(
    g: Builder, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    require(not known(count == 0), "it reduces nothing")
    x = g.cast(x, opmath(x.dtype))
    centered = g.op("Sub", x, _reduce(g, "ReduceMean", x, axes, True))
    squares = _reduce(g, "ReduceSum", g.op("Mul", centered, centered), axes, keepdim)
    lost = g.cast(1 if correction is None else correction, x.dtype)
    freedom = g.op("Max", g.op("Sub", g.cast(count, x.dtype), lost), g.cast(0, x.dtype))
    return [g.op("Div", squares, freedom), _reduce(g, "ReduceMean", x, axes, keepdim)]


@lowers("var.correction")
def _var(g: Builder, *args: Any, **kwargs: Any) -> Value:
    return _var_mean(g, *args, **kwargs)[0]


@lowers("cumsum")
def _cumsum(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return g.op("CumSum", _accumulated(g, x), g.cast(dim, torch.int64)) if x.rank else x


def _softmax(operator: str, g: Builder, x: Value, dim: int, _half_to_float: Any = None) -> Value:
    require(x.rank, "it is of a scalar")
    return g.op(operator, g.cast(x, g.result.dtype), axis=dim)


lowers("_softmax")(partial(_softmax, "Softmax"))
lowers("_log_softmax")(partial(_softmax, "LogSoftmax"))


@lowers("_safe_softmax")
def _safe_softmax(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    """Zeros for a row that is all -inf, spelled so that attention around it still fuses."""
    weights = _softmax("Softmax", g, x, dim)
    is_masked = g.test("Equal", _reduce(g, "ReduceMax", x, [dim], True), g.cast(-math.inf, x.dtype))
    return g.where(is_masked, g.cast(0, weights.dtype), weights)
