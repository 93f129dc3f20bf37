"""A matmul of a few rows reads weights of 4 or 8 bits as they are packed."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import opfuse
from graphs import model_from_nodes
from harness import assert_same_tensors, normal, run_onnxruntime

DEPTH, WIDTH = 512, 264
RANDOM = np.random.default_rng(0)


def bytes_of(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def scales_of(*shape):
    return RANDOM.uniform(0.002, 0.01, shape).astype(np.float32)


def n_bits(y, bits, block, zero_points):
    blocks = DEPTH // block
    weights = {
        f"{y}_w": bytes_of(WIDTH, blocks, block * bits // 8),
        f"{y}_s": scales_of(WIDTH, blocks),
    }
    if zero_points:
        weights[f"{y}_z"] = bytes_of(WIDTH, blocks * bits // 8)
    sizes = {"K": DEPTH, "N": WIDTH, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", ["x", *weights], [y], domain="com.microsoft", **sizes)
    return [node], weights


def dequantized(axis, block):
    """Signed codes, as [k, n]."""
    shape = [DEPTH, WIDTH]
    shape[axis] //= block
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s"], ["real"], axis=axis, block_size=block),
        helper.make_node("MatMul", ["x", "real"], ["y"]),
    ]
    return nodes, {"w": bytes_of(DEPTH, WIDTH).view(np.int8), "s": scales_of(*shape)}


def gated():
    (gate, first), (up, second) = n_bits("gate", 4, 32, True), n_bits("up", 4, 32, True)
    behind = [
        helper.make_node("Sigmoid", ["gate"], ["open"]),
        helper.make_node("Mul", ["open", "up"], ["y"]),
    ]
    return gate + up + behind, first | second


# With the bits of each weight that a run reads.
LAYERS = {
    "4 bits": (n_bits("y", 4, 32, False), 4),
    "4 bits with zero points": (n_bits("y", 4, 16, True), 4),
    "8 bits": (n_bits("y", 8, 128, True), 8),
    "a gated pair": (gated(), 8),
    "signed bytes": (dequantized(0, 64), 8),
    "signed halves of bytes": (dequantized(0, 32), 4),
    "blocks across the sum": (dequantized(1, 8), 32),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_weights_stay_packed(device, name, rows):
    (nodes, weights), bits = LAYERS[name]
    inputs = {"x": normal(rows, DEPTH)}
    model = model_from_nodes(nodes, inputs, weights, opset=21)
    if "halves" in name:
        codes = model.graph.initializer[0]
        codes.data_type, codes.raw_data = TensorProto.INT4, codes.raw_data[: DEPTH * WIDTH // 2]
    (kernel,) = opfuse.explain(model, target="h100")["kernels"]
    assert bits <= kernel["bytes"] * 8 / (DEPTH * WIDTH) < 2 * bits
    actual = opfuse.compile(model, device=device, products="generated").run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs), 1e-4, 1e-4)


def in_fp16(name, rows):
    (nodes, weights), _ = LAYERS[name]
    halves = {
        key: x.astype(np.float16) if x.dtype == np.float32 else x for key, x in weights.items()
    }
    inputs = {"x": normal(rows, DEPTH).astype(np.float16)}
    wide = {key: x.astype(np.float32) if x.dtype == np.float16 else x for key, x in halves.items()}
    wide_inputs = {"x": inputs["x"].astype(np.float32)}
    expected = run_onnxruntime(model_from_nodes(nodes, wide_inputs, wide), wide_inputs)["y"]
    return model_from_nodes(nodes, inputs, halves), inputs, expected


PACKED_IN_GEMMS = ["4 bits", "4 bits with zero points", "8 bits", "a gated pair", "signed bytes"]


@pytest.mark.parametrize("rows", [5, 16, 23, 150])
@pytest.mark.parametrize("name", PACKED_IN_GEMMS)
def test_more_rows_decode_into_tensor_cores(device, name, rows):
    model, inputs, expected = in_fp16(name, rows)
    (kernel,) = opfuse.explain(model, target="h100")["kernels"]
    assert "-bit weights" in kernel["detail"]
    actual = opfuse.compile(model, device=device, products="generated").run(inputs)["y"]
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3 * expected.std())


@pytest.mark.parametrize("name", PACKED_IN_GEMMS)
def test_for_a_library_each_run_unpacks_them(device, name):
    model, inputs, expected = in_fp16(name, 40)
    kernels = opfuse.explain(model, target="h100", products="library")["kernels"]
    assert "unpack" in kernels[0]["name"]
    actual = opfuse.compile(model, device=device, products="library").run(inputs)["y"]
    np.testing.assert_allclose(actual, expected, rtol=4e-3, atol=4e-3 * expected.std())
