"""ONNX's attention and rotary embedding, and ONNX Runtime's older forms of attention."""

import numpy as np

from cases import NEW_RUNTIME, require
from generators.quantization import BYTES, scale, zero_point
from generators.registry import generates


def mask(g, shape, dtype):
    keeps = g.numbers(shape, np.bool_)
    # For a row that is all masked, ONNX Runtime 1.24 gives a mean, and in fp64 1.30 gives NaN.
    if not NEW_RUNTIME or dtype == np.float64:
        keeps[..., 0] = True
    return g.given(keeps) if g.chance(0.5) else g.tensor(shape, dtype)


@generates("Attention", smooth=True)
def attention(g):
    batch, shared, group, queries, keys, size, value_size = g.several(7, 1, 3)
    dtype, heads, merged = g.dtype(), shared * group, g.chance(0.4)
    # Here ONNX Runtime strides wrongly through the heads, and ONNX's reference agrees with us.
    require(not (merged and dtype == np.float16 and group > 1))

    def operand(count, length, width):
        shape = [batch, length, count * width] if merged else [batch, count, length, width]
        return g.tensor(shape, dtype)

    past = g.choose([0, 0, 1, 3])
    caches = [
        g.tensor([batch, shared, past, n], dtype) if past else None for n in (size, value_size)
    ]
    outer = [g.choose([1, batch]), g.choose([1, heads])][g.between(0, 2) :]
    hidden = g.maybe(mask(g, [*outer, queries, past + keys], dtype))
    causal = g.flag() if queries > 1 else None  # ONNX Runtime ignores it for a single query.
    # Its 1.24 precedes ONNX's corrections to the softcap, the stages and the lengths.
    softcap = g.option(1.5) if NEW_RUNTIME or not (hidden or causal) else None
    stage = g.option(0, 3, *[1, 2] * NEW_RUNTIME)
    lengths = g.maybe(g.within(1, keys, [batch]), 0.3) if NEW_RUNTIME and not past else None
    g.add(
        operand(heads, queries, size),
        operand(shared, keys, size),
        operand(shared, keys, value_size),
        hidden,
        *caches,
        lengths,
        outputs=[True, past > 0, past > 0, g.chance(0.3)],
        is_causal=causal,
        softcap=softcap,
        scale=g.option(0.5, 0.3),
        q_num_heads=heads if merged else None,
        kv_num_heads=shared if merged else None,
        qk_matmul_output_mode=stage,
        softmax_precision=g.option(1),
    )


@generates("RotaryEmbedding", smooth=True)
def rotary_embedding(g):
    batch, heads, length, half = g.several(4, 1, 3)
    dtype, merged, rotated = g.dtype(), g.chance(0.5), g.maybe(g.between(1, half))
    shape = [batch, length, heads * half * 2] if merged else [batch, heads, length, half * 2]
    positions = g.maybe(g.within(0, 4, [batch, length]))
    table = [*([5] if positions else [batch, length]), rotated or half]
    g.add(
        g.tensor(shape, dtype),
        g.tensor(table, dtype),
        g.tensor(table, dtype),
        positions,
        interleaved=g.flag(),
        num_heads=heads if merged else None,
        rotary_embedding_dim=rotated and 2 * rotated,
    )


def padding_mask(g, batch, queries, keys):
    if g.chance(0.3):
        return g.within(1, keys, [batch], np.int32)
    keeps = g.numbers(g.choose([[batch, keys], [batch, queries, keys]]), np.bool_)
    keeps[..., 0] = True
    return g.given(keeps, np.int32)


def shared_attributes(g, heads):
    return {
        "num_heads": heads,
        "scale": g.option(0.5),
        "unidirectional": g.flag(),
        "mask_filter_value": g.option(-100.0),
    }


@generates("com.microsoft.MultiHeadAttention", smooth=True)
def multi_head_attention(g):
    batch, heads, queries, size, value_size = g.several(5, 1, 3)
    keys, past = g.choose([queries, queries, 4]), g.choose([0, 0, 2])
    value_size = size if past else value_size
    lengths, widths = [queries, keys, keys], [heads * size, heads * size, heads * value_size]
    scores = [g.choose([1, batch]), g.choose([1, heads]), queries, past + keys]
    g.add(
        *(g.tensor([batch, *pair], "f") for pair in zip(lengths, widths, strict=True)),
        g.maybe(g.tensor([sum(widths)], "f")),
        g.maybe(padding_mask(g, batch, queries, past + keys)),
        g.maybe(g.tensor(scores, "f")),
        *(g.tensor([batch, heads, past, size], "f") for _ in range(2 if past else 0)),
        outputs=3 if past else 1,
        **shared_attributes(g, heads),
    )


@generates("com.microsoft.Attention")
def projected_attention(g):
    batch, heads, length, size, features = g.several(5, 1, 3)
    past = g.choose([0, 0, 2])
    widths = None if past else g.maybe([heads * size, heads * size, heads * g.between(1, 3)])
    total = sum(widths) if widths else 3 * heads * size
    # ONNX Runtime's CPU kernel lacks these.
    refused = dict.fromkeys(["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"])
    g.add(
        g.tensor([batch, length, features], "f"),
        g.given(g.numbers([features, total], "f") / 4),
        g.tensor([total], "f"),
        g.maybe(padding_mask(g, batch, length, past + length)),
        g.tensor([2, batch, heads, past, size], "f") if past else None,
        None if past else g.maybe(g.tensor([batch, heads, length, length], "f")),
        outputs=2 if past else 1,
        qkv_hidden_sizes=widths,
        **shared_attributes(g, heads),
        **refused,
    )


@generates("com.microsoft.QAttention")
def quantized_attention(g):
    batch, heads, length, size, features = g.several(5, 1, 3)
    past, total, dtype = g.choose([0, 0, 2]), 3 * heads * size, g.choose(BYTES)
    each = g.choose([(), (total,)])
    g.add(
        g.tensor([batch, length, features], np.uint8),
        g.tensor([features, total], dtype),
        g.tensor([total], "f"),
        g.given(1 / 16, "f"),
        scale(g, each),
        g.maybe(padding_mask(g, batch, length, past + length)),
        g.maybe(zero_point(g, np.uint8)),
        g.maybe(zero_point(g, dtype, each)),
        g.tensor([2, batch, heads, past, size], "f") if past else None,
        outputs=2 if past else 1,
        **shared_attributes(g, heads),
        **dict.fromkeys(["do_rotary", "past_present_share_buffer"]),  # opfuse refuses these.
    )
