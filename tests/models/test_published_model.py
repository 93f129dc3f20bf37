"""A file that others exported, opened through the symbolic links of the Hugging Face cache."""

import numpy as np
import onnx
import pytest

from c_api import run
from graphs import count_operators, optimize
from harness import assert_same_tensors, run_onnxruntime


def download(file):
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"cannot download all-MiniLM-L6-v2: {error}")


def sentences(batch, length):
    """Random tokens, with padding in all rows but the first."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = (np.arange(length) < length - 2 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


@pytest.mark.parametrize(("batch", "length"), [(1, 5), (3, 24)])
def test_run(device, batch, length):
    path, inputs = download("onnx/model.onnx"), sentences(batch, length)
    outputs = run(path, inputs, device=device, tune=False)
    assert_same_tensors(outputs, run_onnxruntime(path, inputs))


def test_run_quantized(device):
    path, inputs = download("onnx/model_quantized.onnx"), sentences(3, 24)
    (actual,) = run(path, inputs, device=device, tune=False).values()
    (expected,) = run_onnxruntime(path, inputs).values()
    assert np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.999


def test_optimize(opfuse, tmp_path):
    path, inputs = download("onnx/model.onnx"), sentences(3, 24)
    optimized = optimize(opfuse, path, tmp_path)
    assert_same_tensors(run_onnxruntime(optimized, inputs), run_onnxruntime(path, inputs))
    before, after = onnx.load(path), onnx.load(optimized)
    assert after.graph.input == before.graph.input
    assert count_operators(after)["Shape"] < count_operators(before)["Shape"] / 4


def test_a_newer_opset_raises_every_layer(opfuse, tmp_path):
    path, inputs = download("onnx/model.onnx"), sentences(3, 24)
    raised = optimize(opfuse, path, tmp_path, "--opset", 23)
    operators = count_operators(onnx.load(raised))
    assert [operators[name] for name in ("Attention", "Gelu", "LayerNormalization")] == [6, 6, 13]
    assert_same_tensors(run_onnxruntime(raised, inputs), run_onnxruntime(path, inputs))
