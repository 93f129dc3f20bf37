"""inspect, compare against a second model, and bench, from the Python package."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from graphs import parse, save
from harness import normal, save_linear_relu_div


@pytest.fixture
def model(tmp_path):
    save_linear_relu_div(tmp_path / "model.onnx", batch="batch", width=200)
    return tmp_path / "model.onnx"


def test_a_port_has_the_names_of_its_sizes(model):
    (port,) = opfuse.Model(model).inputs
    assert (port.shape, port.dims) == ((None, 200), ("batch", 200))
    assert repr(port).endswith("shape=(None, 200), dims=('batch', 200))")
    assert pickle.loads(pickle.dumps(port)).dims == port.dims
    (output,) = opfuse.compile(model, device="cpu").output_shapes(normal(3, 200))
    assert output.dims == (3, 200)


def test_inspect_gives_the_same_for_a_path_and_a_loaded_model(model):
    report = opfuse.inspect(model, dim={"batch": 3})
    assert report["work"]["flops"] == 2 * 3 * 200 * 200
    assert opfuse.inspect(onnx.load(model), dim={"batch": 3}) == report


def test_an_engine_gives_inner_tensors(model):
    outputs = opfuse.compile(model, device="cpu", fetch=["positive"]).run(normal(3, 200))
    assert list(outputs) == ["y", "positive"]
    np.testing.assert_allclose(outputs["y"], outputs["positive"] / 2, rtol=1e-6)


def test_optimize_cuts_and_warns_of_a_conversion_without_samples(model, tmp_path):
    opfuse.optimize(model, tmp_path / "part.onnx", from_="product", to="positive")
    assert opfuse.inspect(tmp_path / "part.onnx")["operators"] == {"Relu": 1}
    with pytest.warns(opfuse.UnmeasuredRangesWarning):
        opfuse.optimize(model, tmp_path / "half.onnx", precision="fp16")


def test_compare_takes_samples_and_thresholds(model, tmp_path):
    save_linear_relu_div(tmp_path / "other.onnx", divisor=2.02, batch="batch", width=200)
    np.savez(tmp_path / "sample.npz", x=normal(3, 200))
    asked = {
        "against": tmp_path / "other.onnx",
        "samples": tmp_path / "sample.npz",
        "device": "cpu",
    }
    assert opfuse.compare(model, **asked, min_top_1=1, max_error={"relative": 0.011})["passed"]
    assert not opfuse.compare(model, **asked, max_error={"relative": 0.009})["passed"]


def test_bench_times_onnxruntime_beside_opfuse(model, device):
    report = opfuse.bench(
        model,
        sweep={"batch": [1, 4]},
        contexts=[1, 2],
        runs=3,
        against="onnxruntime",
        device=device,
        tune=False,
    )
    assert len(report["sizes"]) == 2
    for size in report["sizes"]:
        assert size["against"]["provider"].endswith("ExecutionProvider")
        rows = size["against"]["measurements"]
        assert {(row["contexts"], row["runs"]) for row in rows} == {(1, 3), (2, 6)}
        assert all(row["latency_us"]["p50"] > 0 for row in rows)


def test_the_packages_command_finds_onnxruntime(model, tmp_path):
    (tmp_path / "scratch").mkdir()
    words = [
        "bench",
        model,
        "--dim",
        "batch=2",
        "--runs",
        "2",
        "--against",
        "onnxruntime",
        "--device",
        "cpu",
    ]
    variables = {
        "PYTHONPATH": str(Path(opfuse.__file__).parents[1]),
        "TMPDIR": str(tmp_path / "scratch"),
    }
    text = subprocess.check_output(
        [sys.executable, "-m", "opfuse", *words], env=os.environ | variables, text=True
    )
    assert "speed-up" in text
    assert "runs on its CPUExecutionProvider" in text
    assert list((tmp_path / "scratch").glob("opfuse-*")) == []


def test_what_onnxruntime_cannot_run_is_an_error(tmp_path):
    custom = parse("g (float[2] x) => (float[2] y) { y = my.Magic(x) }", domains=', "my": 1')
    body = '<domain: "my", opset_import: ["": 18]> Magic (x) => (y) { y = Neg(x) }'
    asked = {"against": "onnxruntime", "runs": 1, "device": "cpu"}
    with pytest.raises(opfuse.UnsupportedError, match=r"cannot time ONNX Runtime.*Magic"):
        opfuse.bench(opfuse.Model(save(custom, tmp_path)).define(body), **asked)
    with pytest.raises(opfuse.InvalidInputError, match="needs the model's ONNX file"):
        opfuse.bench(opfuse.Model(custom).define(body), **asked)
