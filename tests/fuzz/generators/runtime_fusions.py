"""The fused operators that ONNX Runtime's optimizers write."""

import numpy as np

from cases import require
from generators.matmuls import gemm
from generators.registry import generates
from generators.windows import convolution

ACTIVATIONS = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "LeakyRelu": [0.25],
    "HardSigmoid": [0.3, 0.4],
}


@generates("com.microsoft.FusedConv", smooth=True)
def fused_conv(g):
    x, shape, attributes = convolution(g, np.float32)
    name, numbers = g.choose([*ACTIVATIONS.items(), ("Clip", [0.0, 6.0])])
    operands = g.tensor(shape, x.dtype), g.maybe(g.tensor(shape[:1], x.dtype))
    g.add(x, *operands, activation=name, activation_params=numbers, **attributes)


@generates("com.microsoft.FusedGemm", smooth=True)
def fused_gemm(g):
    name, numbers = g.choose(list(ACTIVATIONS.items()))
    alpha, beta, gamma = [*numbers, None, None, None][:3]
    gemm(g, activation=name, activation_alpha=alpha, activation_beta=beta, activation_gamma=gamma)


@generates("com.microsoft.FusedMatMul", smooth=True)
def fused_matmul(g):
    batch, (rows, depth, columns) = g.several(g.between(0, 2), 1, 3), g.shape(3)
    require(rows * depth * columns > 0 or not batch)  # ONNX Runtime divides by these.
    operands, flags = [], {}
    for side, matrix in [("A", [rows, depth]), ("B", [depth, columns])]:
        flags[f"trans{side}"] = flipped = g.flag()
        flags[f"transBatch{side}"] = rotated = g.flag() if batch else None
        first, last = matrix[:: -1 if flipped else 1]
        operands.append(g.tensor([first, *batch, last] if rotated else [*batch, first, last], "f"))
    g.add(*operands, alpha=g.factor(), **flags)


@generates("com.microsoft.Gelu", smooth=True)
def gelu(g):
    g.add(g.data())


@generates("com.microsoft.QuickGelu", smooth=True, large=True)
def quick_gelu(g):
    g.add(g.data(), alpha=g.factor())


@generates("com.microsoft.BiasGelu", "com.microsoft.FastGelu", smooth=True, large=True)
def bias_gelu(g):
    x = g.data(1)
    require(x.shape[-1] > 0)  # ONNX Runtime divides by it.
    g.add(x, g.maybe(g.tensor(x.shape[-1:], x.dtype), 0.8))


@generates("com.microsoft.SkipLayerNormalization", smooth=True)
@generates("com.microsoft.SkipSimplifiedLayerNormalization", smooth=True)
def skip_normalization(g):
    x = g.data(2, 3)
    require(x.shape[-1] > 0)  # ONNX Runtime divides by it.
    skip = g.tensor(g.choose([x.shape, x.shape[-2:]]), x.dtype)
    scale, *biases = (g.tensor(x.shape[-1:], x.dtype) for _ in range(3))
    outputs = [True, False, False, g.chance(0.5)]
    g.add(x, skip, scale, *map(g.maybe, biases), outputs=outputs, epsilon=g.choose([0.5, 0.1]))


@generates("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(g):
    *tokens, width = g.several(3, 1, 4)

    def table(*shape):  # ONNX Runtime needs their sizes stated.
        return g.setting(g.numbers(shape, "f"), "f")

    segments = g.maybe(g.within(0, 1, tokens, np.int32))
    g.add(
        g.within(0, 4, tokens, np.int32),
        segments,
        *(table(5, width) for _ in range(2)),
        segments and table(2, width),
        *(table(width) for _ in range(2)),
        g.maybe(g.within(0, 1, tokens, np.int32)),
        g.maybe(g.within(0, 4, g.choose([tokens, [1, tokens[1]]]), np.int32)),
        outputs=g.between(2, 3),
        epsilon=g.choose([0.5, 0.1]),
        mask_index_type=g.option(1),
    )
