"""What whole models need: few kernels, little memory, a decode step, and safe 16-bit products."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from c_api import run
from exports import EXPORTED_BATCH, cached, tiny_model
from test_zoo import NAMES, TEXT

# On an H100. A lost fusion raises one.
KERNELS = {
    "resnet50": 24,
    "mobilenet_v3_large": 69,
    "convnext_tiny": 10,
    "vit_b_16": 14,
    "bert_base": 14,
    "gpt2": 13,
    "llama_135m": 11,
    "whisper_tiny_encoder": 13,
}
ATTENTION_LAYERS = 2


def explained(opfuse, name, exporter, dynamic, *flags):
    sizes = ["--dim", f"batch={EXPORTED_BATCH}", *(["--dim", "seq=16"] if name in TEXT else [])]
    path = tiny_model(name, exporter, dynamic)
    return opfuse.json("explain", path, "--target", "h100", *(sizes if dynamic else []), *flags)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", NAMES)
def test_kernels_and_memory(opfuse, name, exporter, dynamic):
    report = explained(opfuse, name, exporter, dynamic)
    emitters = [kernel["emitter"] for kernel in report["kernels"]]
    is_transformer = name not in ("resnet50", "mobilenet_v3_large", "convnext_tiny")
    assert emitters.count("attention") == ATTENTION_LAYERS * is_transformer
    assert len(emitters) == KERNELS[name]
    assert report["arena_bytes"] <= 1.3 * report["most_alive_bytes"]
    if is_transformer:
        first, second = (i for i, emitter in enumerate(emitters) if emitter == "attention")
        assert second - first <= 7


def test_a_decode_step_continues_the_whole_model(device):
    import torch

    import zoo

    path = cached("decode", zoo.DECODE, lambda folder: zoo.export_decode(folder, tiny=True))
    (ids,) = zoo.make_inputs("llama_135m", 2, tiny=True)
    expected = zoo.build("llama_135m", tiny=True)(ids).numpy()
    caches = [cache.numpy() for cache in zoo.make_decode_inputs(zoo.build_decode(True), 2, 0)[2]]
    for past in range(4):
        inputs = {
            "input_ids": ids[:, past : past + 1].numpy(),
            "position_ids": torch.full((2, 1), past).numpy(),
            **{f"past_{i}": cache for i, cache in enumerate(caches)},
        }
        hidden, *caches = run(path, inputs, device=device, tune=False).values()
        np.testing.assert_allclose(hidden[:, 0], expected[:, past], atol=2e-5)


@pytest.mark.parametrize("large", ["nothing", "input", "weight", "between"])
def test_fp16_precision_keeps_values_beyond_its_range(device, tmp_path, large):
    """The sigmoid would turn an overflow into a finite, wrong result."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[8, 32] x) => (float[8, 32] y) {
          p = MatMul(x, u)  a = Abs(p)  q = MatMul(a, v)  s = Mul(q, c)  y = Sigmoid(s) }""")
    rng = np.random.default_rng(0)
    x, u, v = (rng.uniform(0.5, 1, (rows, 32)).astype(np.float32) for rows in (8, 32, 32))
    x *= {"input": 2e5, "between": 5e3}.get(large, 1)
    v *= 2e5 if large == "weight" else 1
    q = x.astype(np.float64) @ u @ v
    c = np.float32(1 / q.max())
    for name, array in {"u": u, "v": v, "c": np.array(c)}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, tmp_path / "model.onnx")
    (y,) = run(tmp_path / "model.onnx", {"x": x}, device=device, precision="fp16").values()
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-q * c)), rtol=1e-3)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_layers_that_share_a_mask_are_shown_once(opfuse, exporter):
    kernels = explained(opfuse, "bert_base", exporter, True)["kernels"]
    assert len({kernel["like"] for kernel in kernels if kernel["emitter"] == "attention"}) == 1
