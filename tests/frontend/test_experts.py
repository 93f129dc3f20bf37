"""Mixtures of experts, and other matmuls that gather their weights."""

import numpy as np
import pytest
import torch
from onnx import helper
from transformers.models.phimoe.modeling_phimoe import sparsemixer

import opfuse
from graphs import model_from_nodes
from harness import assert_same_tensors, run_onnxruntime

EXPERTS, WIDTH, INNER = 6, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
SWIGLU |= {"activation_alpha": 1.702, "activation_beta": 1.0}


def drawn(seed, *shape):
    """fp16 holds them exactly."""
    return np.random.default_rng(seed).normal(size=shape).astype("e").astype("f")


def tokens_of(count):
    """No token takes the second expert."""
    logits = drawn(1, count, EXPERTS)
    logits[:, 1] -= 16
    return {"x": drawn(0, count, WIDTH), "logits": logits.astype("e").astype("f")}


def model_of(operator, inputs, constants, dtype="f", **attributes):
    def typed(arrays):
        return {k: x.astype(dtype) if x.dtype == "f" else x for k, x in arrays.items() if k}

    names = [*inputs, *(name if x is not None else "" for name, x in constants.items())]
    node = helper.make_node(operator, names, ["y"], domain="com.microsoft", **attributes)
    given = {name: x for name, x in constants.items() if x is not None}
    model = model_from_nodes([node], typed(inputs), typed(given))
    return model, typed(inputs)


def float_layers(first=2 * INNER):
    return {
        "w1": drawn(2, EXPERTS, first, WIDTH) / 8,
        "b1": drawn(3, EXPERTS, first),
        "w2": drawn(4, EXPERTS, WIDTH, INNER) / 8,
        "b2": drawn(5, EXPERTS, WIDTH),
    }


def packed_layers(bits, block, has_zeros):
    """The inputs of a QMoE, and those of the MoE that it stands for."""
    rng, packed, plain, zeros = np.random.default_rng(bits), {}, float_layers(), {}

    def pack(codes):
        if bits == 8:
            return codes
        even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
        return even[..., ::2] | even[..., 1::2] << 4

    for layer in "12":
        shape = plain[f"w{layer}"].shape
        blocks = (*shape[:2], shape[2] // block) if block else shape[:2]
        codes, zero = (rng.integers(0, 2**bits, sizes, np.uint8) for sizes in (shape, blocks))
        scales = (rng.integers(1, 5, blocks) / 2 ** (bits + 3)).astype("f")
        steps = (
            codes.reshape(*blocks, -1) - (zero[..., None] if has_zeros else 2 ** (bits - 1)) * 1.0
        )
        plain[f"w{layer}"] = (steps * scales[..., None]).reshape(shape).astype("f")
        packed |= {f"w{layer}": pack(codes), f"s{layer}": scales, f"b{layer}": plain[f"b{layer}"]}
        zeros[f"z{layer}"] = pack(zero)
    return packed | (dict.fromkeys(["w3", "s3", "b3"]) | zeros if has_zeros else {}), plain


def run(model, inputs, device, **options):
    return opfuse.compile(model, device=device, tune=False, **options).run(inputs)["y"]


def assert_close(actual, expected, dtype):
    tolerance = 1e-2 if dtype == "e" else 1e-4
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("products", ["generated", "library"])
@pytest.mark.parametrize(("count", "dtype"), [(1, "e"), (3, "f"), (70, "f"), (70, "e"), (700, "e")])
def test_few_and_many_tokens(device, count, dtype, products):
    arguments = "MoE", tokens_of(count), float_layers()
    expected = run_onnxruntime(*model_of(*arguments, k=2, **SWIGLU))["y"]
    model, inputs = model_of(*arguments, dtype, k=2, **SWIGLU)
    assert_close(run(model, inputs, device, products=products), expected, dtype)


@pytest.mark.parametrize(("count", "dtype"), [(2, "e"), (2, "f"), (70, "e"), (70, "f")])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 0, False), (4, 16, True), (8, 32, False), (8, 0, True)]
)
def test_packed_experts(device, count, dtype, bits, block, has_zeros):
    packed, plain = packed_layers(bits, block, has_zeros)
    routing = SWIGLU | {"k": 2, "normalize_routing_weights": 1}
    expected = run_onnxruntime(*model_of("MoE", tokens_of(count), plain, **routing))["y"]
    form = routing | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    arguments = "QMoE", tokens_of(count), packed
    assert_close(run_onnxruntime(*model_of(*arguments, **form))["y"], expected, "e")
    model, inputs = model_of(*arguments, dtype, weights_prepacked=0, **form)
    assert_close(run(model, inputs, device, products="generated"), expected, dtype)


@pytest.mark.parametrize(
    ("order", "reason"), [({}, "weights_prepacked = 0"), ({"weights_prepacked": 1}, "prepacked")]
)
def test_the_order_of_packed_weights_is_never_guessed(order, reason):
    layers = packed_layers(4, 0, False)[0]
    model, inputs = model_of("QMoE", tokens_of(1), layers, **SWIGLU, **order)
    with pytest.raises(opfuse.Error, match=reason):
        run(model, inputs, "cpu")


def test_gates_may_come_before_their_factors(device):
    layers = float_layers()
    expected = run_onnxruntime(*model_of("MoE", tokens_of(5), layers, **SWIGLU))["y"]
    for name in ("w1", "b1"):
        layers[name] = np.concatenate([layers[name][:, ::2], layers[name][:, 1::2]], 1)
    model, inputs = model_of("MoE", tokens_of(5), layers, **SWIGLU | {"swiglu_fusion": 2})
    assert_close(run(model, inputs, device), expected, "f")


def test_phi_mixes_two_gated_experts(device):
    """ONNX Runtime has neither on the CPU."""
    inputs = tokens_of(40)
    inputs["logits"] = 1 + inputs["logits"] / 40
    layers = float_layers(INNER) | {"w3": drawn(6, EXPERTS, INNER, WIDTH) / 8}
    shares, experts = (x.numpy() for x in sparsemixer(torch.tensor(inputs["logits"]), 0.01, False))
    own = {name: x[experts] for name, x in layers.items()}
    gate, up = (np.einsum("tknh,th->tkn", own[name], inputs["x"]) for name in ("w1", "w3"))
    gate += own["b1"]
    results = np.einsum("tkhn,tkn->tkh", own["w2"], gate / (1 + np.exp(-gate)) * up) + own["b2"]
    assert np.ptp(shares) > 0.5
    model, _ = model_of("MoE", inputs, layers, k=2, activation_type="silu", use_sparse_mixer=1)
    assert_close(run(model, inputs, device), np.einsum("tk,tkh->th", shares, results), "f")


def test_any_number_of_tokens_runs_in_buckets(device):
    model, _ = model_of("MoE", tokens_of(1), float_layers(), k=2, **SWIGLU)
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.shape.dim:
            port.type.tensor_type.shape.dim[0].dim_param = "tokens"
    engine = opfuse.compile(model, device=device, tune=False)
    for count in range(1, 30):
        inputs = tokens_of(count)
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-4)
        assert count < 3 or engine.describe()["bucket"]


@pytest.mark.parametrize("count", [1, 4096])
@pytest.mark.parametrize("bits", [4, 16])
def test_gathered_weights_are_never_stored(bits, count):
    layers = float_layers() if bits == 16 else packed_layers(4, 32, False)[0]
    operator, form = ("MoE", {}) if bits == 16 else ("QMoE", {"block_size": 32})
    form |= {} if bits == 16 else {"weights_prepacked": 0}
    model, _ = model_of(operator, tokens_of(count), layers, "e", k=2, **SWIGLU, **form)
    report = opfuse.explain(model, target="h100", assemble=True)
    smaller_layer_bytes = 2 * INNER * WIDTH
    assert report["arena_bytes"] < count * smaller_layer_bytes


def gathering(count, rows):
    nodes = [
        helper.make_node("Gather", ["w", "ids"], ["own"]),
        helper.make_node("MatMul", ["x", "own"], ["y"]),
    ]
    ids = np.random.default_rng(0).integers(-EXPERTS, EXPERTS, count)
    inputs = {"x": drawn(0, count, rows, WIDTH), "ids": ids}
    return model_from_nodes(nodes, inputs, {"w": drawn(1, EXPERTS, WIDTH, 24) / 8}), inputs


@pytest.mark.parametrize(("count", "rows"), [(2, 1), (50, 1), (11, 3), (3, 20)])
def test_a_gather_in_front_of_a_matmul(device, count, rows):
    model, inputs = gathering(count, rows)
    engine = opfuse.compile(model, device=device, tune=False)
    assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-4)
    inputs["ids"][-1] = EXPERTS
    with pytest.raises(opfuse.Error, match=f"out of range for an axis of size {EXPERTS}$"):
        engine.run(inputs)
