"""Matmuls, convolutions, pools, norms and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opfuse.torch._builder import Builder, Value, known, lowers, opmath, require


def _require_real(x: Value) -> None:
    require(x.dtype.is_floating_point, "it is of integers")


def _per_axis(numbers: Any, rank: int) -> list[int]:
    """`int` guards the value of a symbolic number."""
    listed = [int(n) for n in (numbers if isinstance(numbers, list | tuple) else [numbers])]
    return listed * rank if len(listed) == 1 else listed


@lowers("mm", "bmm", "mv", "dot")
def _matmul(g: Builder, x: Value, y: Value) -> Value:
    require(x.dtype.itemsize >= 4 or x.dtype.is_floating_point, "it is of small integers")
    return g.op("MatMul", x, y)


@lowers("addmm", "baddbmm", "addmv")
def _addmm(g: Builder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    _require_real(x)
    if x.rank == y.rank == 2 and known(alpha == 1) and known(beta == 1):
        return g.op("Gemm", x, y, bias)
    wide = opmath(x.dtype)
    product = g.op("Mul", g.cast(g.op("MatMul", x, y), wide), g.cast(alpha, wide))
    # With a beta of 0, NaNs in the bias do not count.
    if beta == 0:
        return product
    return g.op("Add", product, g.op("Mul", g.cast(bias, wide), g.cast(beta, wide)))


@lowers("convolution")
def _convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Value:
    _require_real(x)
    require(all(v is None or v.dtype == x.dtype for v in (weight, bias)), "its types differ")
    rank = x.rank - 2
    settings: dict[str, Any] = {
        "strides": _per_axis(stride, rank),
        "pads": _per_axis(padding, rank) * 2,
        "dilations": _per_axis(dilation, rank),
        "group": int(groups),
    }
    if not transposed:
        return g.op("Conv", x, weight, bias, **settings)
    extra = _per_axis(output_padding, rank)
    return g.op("ConvTranspose", x, weight, bias, output_padding=extra, **settings)


def _pool(
    g: Builder, operator: str, rank: int, x: Value, window: Sequence[Any], **settings: Any
) -> Value:
    _require_real(x)
    kernel, stride, padding = window
    is_batched = x.rank == rank + 2
    pooled = g.op(
        operator,
        x if is_batched else g.reshape(x, [1, *x.shape]),
        kernel_shape=_per_axis(kernel, rank),
        strides=_per_axis(stride or kernel, rank),
        pads=_per_axis(padding, rank) * 2,
        **settings,
    )
    return pooled if is_batched else g.op("Squeeze", pooled, g.ints([0]))


def _max_pool(
    rank: int,
    g: Builder,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    settings = {"dilations": _per_axis(dilation, rank), "ceil_mode": int(ceil_mode)}
    return [_pool(g, "MaxPool", rank, x, (kernel, stride, padding), **settings)]


def _avg_pool(
    rank: int,
    g: Builder,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "it has a divisor of its own")
    settings = {"count_include_pad": int(count_include_pad), "ceil_mode": int(ceil_mode)}
    return _pool(g, "AveragePool", rank, x, (kernel, stride, padding), **settings)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(g: Builder, x: Value, output_size: Sequence[Any]) -> Value:
    """One axis at a time. Windows differ in length, so the shorter ones are masked."""
    shape, wide = list(x.shape), opmath(x.dtype)
    pooled = g.cast(x, wide)
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        size = shape[axis]
        require(not known(count == 0), "it gives nothing")
        if known(size % count == 0):
            split = [*shape[:axis], count, size // count, *shape[axis + 1 :]]
            pooled = g.op("ReduceMean", g.reshape(pooled, split), g.ints([axis + 1]), keepdims=0)
        else:
            pooled = _uneven_means(g, pooled, axis, size, count, x.rank - 1 - axis)
        shape[axis] = count
    return pooled


def _uneven_means(g: Builder, x: Value, axis: int, size: Any, count: Any, after: int) -> Value:
    numbers = (0, 1, size, count, size + count - 1, size - 1, size // count + 2)
    zero, one, length, parts, rounding, last, longest = (g.cast(n, torch.int64) for n in numbers)
    scaled = g.op("Mul", g.reshape(g.op("Range", zero, parts, one), [count, 1]), length)
    start, end = g.op("Div", scaled, parts), g.op("Div", g.op("Add", scaled, rounding), parts)
    positions = g.op("Add", start, g.op("Range", zero, longest, one))
    windows = g.op("Gather", x, g.op("Min", positions, last), axis=axis)
    inside = g.reshape(g.test("Less", positions, end), [count, size // count + 2, *[1] * after])
    kept = g.where(inside, windows, g.cast(0, x.dtype))
    lengths = g.reshape(g.cast(g.op("Sub", end, start), x.dtype), [count, *[1] * after])
    return g.op("Div", g.op("ReduceSum", kept, g.ints([axis + 1]), keepdims=0), lengths)


def _standardize(g: Builder, x: Value, axes: list[int], eps: Any) -> list[Value]:
    """With the mean and the reciprocal deviation, which a backward pass takes."""
    wide = g.cast(x, opmath(x.dtype))
    mean = g.op("ReduceMean", wide, g.ints(axes))
    centered = g.op("Sub", wide, mean)
    variance = g.op("ReduceMean", g.op("Mul", centered, centered), g.ints(axes))
    scale = g.op("Reciprocal", g.op("Sqrt", g.op("Add", variance, g.cast(eps, wide.dtype))))
    return [g.op("Mul", centered, scale), mean, scale]


def _affine(g: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = g.op("Mul", x, g.cast(weight, x.dtype)) if weight else x
    return g.op("Add", x, g.cast(bias, x.dtype)) if bias else x


@lowers("native_layer_norm")
def _layer_norm(
    g: Builder, x: Value, shape: Sequence[Any], weight: Value | None, bias: Value | None, eps: Any
) -> list[Value]:
    first = x.rank - len(shape)
    normed, *statistics = _standardize(g, x, list(range(first, x.rank)), eps)
    if x.dtype == torch.float64 or not weight or weight.dtype != x.dtype:
        return [_affine(g, normed, weight, bias), *statistics]
    whole = g.op("LayerNormalization", x, weight, bias, axis=first, epsilon=float(eps))
    return [whole, *statistics]


@lowers("_fused_rms_norm")
def _rms_norm(
    g: Builder, x: Value, shape: Sequence[Any], weight: Value | None, eps: Any
) -> list[Value]:
    wide = g.cast(x, opmath(x.dtype))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    power = g.op("ReduceMean", g.op("Mul", wide, wide), g.ints(range(x.rank - len(shape), x.rank)))
    scale = g.op("Reciprocal", g.op("Sqrt", g.op("Add", power, g.cast(eps, wide.dtype))))
    return [_affine(g, g.op("Mul", wide, scale), weight, None), scale]


@lowers("native_group_norm")
def _group_norm(
    g: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    batch, channels, pixels, groups, eps = rest
    grouped = g.reshape(x, [batch, groups, channels // groups * pixels])
    normed, *statistics = _standardize(g, grouped, [2], eps)
    weight, bias = (v and g.reshape(v, [channels, *[1] * (x.rank - 2)]) for v in (weight, bias))
    normed = _affine(g, g.reshape(normed, x.shape), weight, bias)
    return [normed, *(g.reshape(statistic, [batch, groups]) for statistic in statistics)]


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _momentum: Any,
    eps: Any,
) -> list[Value]:
    weight = weight or g.expand(g.cast(1, mean.dtype), mean.shape)
    bias = bias or g.expand(g.cast(0, weight.dtype), mean.shape)
    if x.dtype == torch.float64:
        # The attribute would round epsilon to fp32.
        variance, eps = g.op("Add", variance, g.cast(eps, variance.dtype)), 0
    normed = g.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(eps))
    # The statistics for the backward pass are empty on the CPU.
    if known(g.result[1].numel() == 0):
        return [normed, *(g.constant([], result.dtype) for result in g.result[1:])]
    wide = g.cast(variance, opmath(variance.dtype))
    return [
        normed,
        mean,
        g.op("Reciprocal", g.op("Sqrt", g.op("Add", wide, g.cast(eps, wide.dtype)))),
    ]


@lowers("cudnn_batch_norm")
def _cudnn_batch_norm(
    g: Builder, x: Value, weight: Value, bias: Value, mean: Value, variance: Value, *rest: Any
) -> list[Value]:
    training, momentum, eps = rest
    require(not training, "cuDNN keeps state for its backward pass")
    return _batch_norm(g, x, weight, bias, mean, variance, momentum, eps)


def _attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: Any,
    is_causal: bool,
    scale: Any,
) -> list[Value]:
    require(known(dropout == 0), "it draws random numbers")
    require(query.rank == 4, "it has no axis of heads")
    require(query.dtype != torch.float64, "ONNX would round its scale to fp32")
    require(scale is None or scale > 0, "its scale is not positive")
    settings: dict[str, Any] = {} if scale is None else {"scale": float(scale)}
    if mask is not None:
        mask = g.expand(g.cast(mask, query.dtype), [query.shape[2], key.shape[2]])
    return [g.op("Attention", query, key, value, mask, is_causal=int(is_causal), **settings)]


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _cpu_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> list[Value]:
    return _attention(g, query, key, value, attn_mask, dropout_p, is_causal, scale)


@lowers("_scaled_dot_product_flash_attention")
def _flash_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: Any = None,
) -> list[Value]:
    # This kernel aligns the causal mask to the last key, and ONNX to the first.
    require(not is_causal or query.shape[-2] == key.shape[-2], "its causal mask is not square")
    return _attention(g, query, key, value, None, dropout_p, is_causal, scale)


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _masked_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: Any = None,
) -> list[Value]:
    return _attention(g, query, key, value, attn_bias, dropout_p, is_causal, scale)
