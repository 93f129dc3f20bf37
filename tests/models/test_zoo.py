"""The zoo's eight architectures at their tiny size, against PyTorch."""

import functools

import numpy as np
import onnx
import pytest

from c_api import run
from exports import EXPORTED_BATCH, tiny_model
from graphs import count_operators, optimize
from harness import run_onnxruntime

TEXT = ("bert_base", "gpt2", "llama_135m")
VISION = ("resnet50", "mobilenet_v3_large", "convnext_tiny", "vit_b_16")
NAMES = (*VISION, *TEXT, "whisper_tiny_encoder")

pytestmark = [
    pytest.mark.parametrize("exporter", ["dynamo", "torchscript"]),
    pytest.mark.parametrize("name", NAMES),
]
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def input_names(name):
    return ["input_ids", "attention_mask"] if name in TEXT else ["input"]


@functools.cache
def example(name, batch, seq):
    """Inputs by name, and PyTorch's output."""
    import zoo

    inputs = zoo.make_inputs(name, batch, tiny=True)
    if name in TEXT:
        inputs = [tensor.repeat(1, 2)[:, :seq] for tensor in inputs]
    arrays = dict(zip(input_names(name), (tensor.numpy() for tensor in inputs), strict=False))
    return arrays, zoo.build(name, tiny=True)(*inputs).numpy()


def examples(name, dynamic):
    sizes = [(1, 1), (2, 7), (3, 32)] if dynamic else [(EXPORTED_BATCH, 16)]
    return [example(name, batch, seq) for batch, seq in sizes]


def assert_matches(outputs, expected):
    assert outputs["output"].shape == expected.shape
    # ONNX Runtime is within 2e-6 of PyTorch, and within 1e-5 for mobilenet_v3_large.
    assert np.abs(outputs["output"] - expected).max() <= 5e-5 * np.abs(expected).max()


def shapes_of(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


@static_and_dynamic
def test_run(device, name, exporter, dynamic):
    path = tiny_model(name, exporter, dynamic)
    chosen = examples(name, dynamic)
    for inputs, expected in chosen if device == "cpu" else chosen[-1:]:
        assert_matches(run(path, inputs, device=device, tune=False), expected)


def test_run_on_tiles(device, name, exporter):
    inputs, expected = examples(name, dynamic=False)[0]
    path = tiny_model(name, exporter, dynamic=False)
    assert_matches(run(path, inputs, device=device, tune=False, products="generated"), expected)


@static_and_dynamic
def test_optimize(opfuse, tmp_path, name, exporter, dynamic):
    path = tiny_model(name, exporter, dynamic)
    optimized = optimize(opfuse, path, tmp_path)
    for inputs, expected in examples(name, dynamic):
        assert_matches(run_onnxruntime(optimized, inputs), expected)
    assert_matches(run(optimized, inputs, device="cpu"), expected)

    before, after = onnx.load(path), onnx.load(optimized)
    assert after.graph.input == before.graph.input
    assert after.graph.output == before.graph.output
    operators = count_operators(after)
    # This export's loop passes the batch size through a float, so it folds only for a known size.
    keeps_loop = (name, exporter, dynamic) == ("convnext_tiny", "dynamo", True)
    assert operators["Loop"] == keeps_loop
    # Each free size is read once, however often the exporter read it.
    assert operators["Shape"] <= (3 if dynamic else 0)


@static_and_dynamic
def test_optimize_to_a_newer_opset(opfuse, tmp_path, name, exporter, dynamic):
    optimized = optimize(opfuse, tiny_model(name, exporter, dynamic), tmp_path, "--opset", 23)
    for inputs, expected in examples(name, dynamic):
        assert_matches(run_onnxruntime(optimized, inputs), expected)
    assert_matches(run(optimized, inputs, device="cpu"), expected)
    operators = count_operators(onnx.load(optimized))
    assert not {"Softmax", "Erf", "Tanh", "Sqrt", "Neg"} & set(operators)


def test_optimize_pins_dimensions(opfuse, tmp_path, name, exporter):
    flags = ["--dim", "batch=3", *(["--dim", "seq=32"] if name in TEXT else [])]
    pinned = optimize(opfuse, tiny_model(name, exporter, dynamic=True), tmp_path, *flags)
    inputs, expected = example(name, 3, 32)
    assert_matches(run_onnxruntime(pinned, inputs), expected)
    model = onnx.load(pinned)
    assert shapes_of(model.graph.input) == {key: list(x.shape) for key, x in inputs.items()}
    assert shapes_of(model.graph.output) == {"output": list(expected.shape)}
    assert not {"Shape", "Loop"} & set(count_operators(model))
