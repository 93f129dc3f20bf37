"""The operators of the language models that ONNX Runtime's model builder writes."""

import numpy as np

from generators.quantization import scale
from generators.registry import generates


def packed(g, *shape):
    return g.within(0, 255, shape, np.uint8)


@generates("com.microsoft.MatMulNBits", smooth=True)
def matmul_nbits(g):
    bits, block, dtype = g.option(2, 4, 8), g.choose([16, 32]), g.dtype()
    depth, columns, per_byte = g.choose([16, 32, 48, 64, 7, 40]), g.between(1, 5), 8 // (bits or 4)
    blocks = -(-depth // block)
    zero = g.maybe(packed(g, columns, -(-blocks // per_byte)))
    groups, bias = None, g.constant(g.maybe(g.given(g.numbers([columns], dtype))))
    if per_byte == 2 and g.chance(0.4):  # For other widths ONNX Runtime has neither of these.
        zero = g.choose([zero, g.positive([columns, blocks], dtype)])
        # With groups it ignores packed zero points.
        if depth % block == 0 and (zero is None or zero.dtype == dtype):
            groups = g.maybe(g.within(0, blocks - 1, [depth], np.int32))
        bias = None if dtype == np.float16 else bias  # With either it drops an fp16 bias.
    steps = g.random.integers(-8, 9, g.choose([[columns, blocks], [columns * blocks]]))
    scales = g.given(steps / 256, dtype)
    if dtype == np.float16:  # Beside constant weights, it reads other fp16 scales as garbage.
        g.constant(scales)
    g.add(
        g.tensor([*g.several(g.between(0, 2), 1, 3), depth], dtype),
        packed(g, columns, blocks, block // per_byte),
        scales,
        zero,
        groups,
        bias,
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        accuracy_level=g.option(0, 1),  # The higher ones permit ONNX Runtime to round more.
    )


@generates("com.microsoft.MatMulBnb4", smooth=True)
def matmul_bnb4(g):
    depth, columns, block = g.choose([16, 64, 5, 40]), g.choose([1, 2, 5, 16]), g.choose([16, 32])
    g.add(
        g.tensor([*g.several(g.between(1, 2), 1, 3), depth], "f"),
        packed(g, -(-depth * columns // 2)),
        g.positive([-(-depth * columns // block)], "f"),
        K=depth,
        N=columns,
        block_size=block,
        quant_type=g.between(0, 1),
        transB=g.option(1),
        training_mode=g.option(0),
    )


@generates("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(g):
    """NumPy has no 4-bit types, so tests/frontend/test_narrow_types.py has those."""
    bits, block, outer = g.option(4, 8), g.choose([16, 32]), g.several(g.between(1, 2), 1, 4)
    per_byte, blocks = 8 // (bits or 4), g.between(1, 4)
    # ONNX Runtime 1.24 does not begin each row of zero points at a whole byte.
    zero = g.maybe(packed(g, *outer, blocks // per_byte)) if blocks % per_byte == 0 else None
    g.add(
        packed(g, *outer, blocks * block // per_byte),
        g.within(-outer[0], outer[0] - 1, g.several(g.between(1, 2), 1, 3), g.dtype(1)),
        g.constant(scale(g, [*outer, blocks], g.dtype(2))),  # It needs their sizes stated.
        g.constant(zero),
        bits=bits,
        block_size=block,
        gather_axis=g.option(0),
        quantize_axis=len(outer),
    )


@generates("com.microsoft.RotaryEmbedding", smooth=True)
def runtime_rotary_embedding(g):
    batch, heads, length, half = g.several(4, 1, 3)
    dtype, merged, rotated = g.dtype(), g.chance(0.5), g.maybe(g.between(1, half))
    shape = [batch, length, heads * half * 2] if merged else [batch, heads, length, half * 2]
    g.add(
        g.tensor(shape, dtype),
        g.within(0, 4, g.choose([[batch, length], [1]])),
        *(g.tensor([8, rotated or half], dtype) for _ in range(2)),
        interleaved=g.flag(),
        num_heads=heads if rotated else None,
        rotary_embedding_dim=rotated and 2 * rotated,
        scale=g.option(1.0, 0.5),
        is_packed_batching=g.option(0),
    )


@generates("com.microsoft.GroupQueryAttention", smooth=True)
def group_query_attention(g):
    batch, shared, group, length = g.several(4, 1, 3)
    dtype, heads, rotates, past = g.dtype(), shared * group, g.flag(), g.choose([0, 1, 4])
    size, total = g.choose([16, 32] if rotates else [8, 16]), past + length
    batch = 1 if past and length > 1 else batch  # As ONNX Runtime demands.
    capacity = g.choose([past, total + 2])
    # A step may follow prompts of different lengths. What a prompt's padding gives is not defined.
    last = g.several(batch, length - 1 if length == 1 else total - 1, total - 1)

    def small(*shape):
        return g.given(g.numbers(shape, dtype) / 4, dtype)

    counts = g.choose([[heads, shared, shared], [heads + 2 * shared, None, None]])
    table = [8, g.choose([8, size // 2])]
    # In a prompt ONNX Runtime reads the first position alone, and counts on from it.
    counted = np.tile(np.arange(length) + g.between(0, 3), [batch, 1])
    positions = g.within(0, 7, [batch, length]) if past else g.given(counted)
    bias = [g.choose([1, batch]), g.choose([1, heads]), length, total]
    g.add(
        *(count and small(batch, length, count * size) for count in counts),
        *(small(batch, shared, capacity, size) if capacity else None for _ in range(2)),
        g.given(last, np.int32),
        g.setting(total, np.int32),
        *(small(*table) if rotates else None for _ in range(2)),
        g.maybe(positions, 0.3) if rotates else None,
        g.maybe(small(*bias), 0.3),
        g.maybe(g.tensor([heads], dtype), 0.2),
        outputs=3,
        num_heads=heads,
        kv_num_heads=shared,
        do_rotary=rotates,
        rotary_interleaved=g.flag(),
        local_window_size=g.option(-1, 1, 2, 3),
        scale=g.option(0.5),
        softcap=g.option(0.0, 0.5),
        smooth_softmax=g.option(None, 0, 1),
        qk_output=g.option(0),
    )


@generates("com.microsoft.MoE", smooth=True)
def mixture_of_experts(g):
    """On the CPU, ONNX Runtime has no third layer and no sparse mixer."""
    experts, width, inner = g.between(1, 5), g.choose([4, 16, 24]), g.choose([3, 8, 16])
    tokens = g.several(g.between(1, 2), 1, 5)
    count, activation = int(np.prod(tokens)), g.option("relu", "gelu", "silu", "swiglu", "identity")
    first = 2 * inner if activation == "swiglu" else inner

    def weights(*shape):
        return g.constant(g.given(g.numbers([experts, *shape], np.float32) / 4))

    logits = g.random.permutation(count * experts).reshape(count, experts) / 8
    g.add(
        g.tensor([*tokens, width], np.float32),
        g.given(logits, np.float32),
        weights(first, width),
        g.maybe(weights(first)),
        weights(width, inner),
        g.maybe(weights(width)),
        k=g.between(1, experts),
        activation_type=activation,
        activation_alpha=g.option(1.702),
        activation_beta=g.option(1.0),
        normalize_routing_weights=g.option(0, 1),
        swiglu_fusion=1 if activation == "swiglu" else g.option(0),
        swiglu_limit=g.option(1.5),
        use_sparse_mixer=g.option(0),
    )
