"""`opfuse bench`. No test asks for a speed."""

import pytest

from harness import normal, save_linear_relu_div, write_tensors


@pytest.fixture
def model(tmp_path):
    save_linear_relu_div(tmp_path / "model.onnx", batch="batch")
    return tmp_path / "model.onnx"


def test_every_size_and_count_of_contexts_is_measured(opfuse, device, model):
    flags = ["--sweep", "batch=1,8", "--contexts", "1,3", "--runs", 20, "--device", device]
    report = opfuse.json("bench", model, *flags, "--no-tune")
    assert [size["dims"] for size in report["sizes"]] == [{"batch": 1}, {"batch": 8}]
    assert [size["inputs"] for size in report["sizes"]] == [{"x": [1, 24]}, {"x": [8, 24]}]
    modes = [None] if device == "cpu" else [False, True]
    for size in report["sizes"]:
        rows = size["measurements"]
        assert [(row["contexts"], row["copies"], row["runs"]) for row in rows] == [
            (count, copies, 20 * count) for count in (1, 3) for copies in modes
        ]
        for row in rows:
            us = row["latency_us"]
            assert 0 < us["min"] <= us["p50"] <= us["p90"] <= us["p99"] <= us["max"]
            # Little's law: no more requests are under way than there are contexts.
            assert 0 < row["per_s"] * us["mean"] / 1e6 <= row["contexts"]
        parts = [size[key] for key in ("load_s", "compile_s", "first_run_s")]
        assert min(parts) > 0
        assert size["startup_s"] == pytest.approx(sum(parts))
        assert size["kernels"] >= 1
        if device == "cpu":
            assert (size["gpu_us"], size["peak_device_bytes"]) == (None, None)
        else:
            assert size["gpu_us"] > 0
            assert isinstance(size["peak_device_bytes"], int)  # Other processes move it.


def test_a_plan_is_swept_inside_its_range(opfuse, device, model, tmp_path):
    plan = tmp_path / "model.plan"
    opfuse("compile", model, "-o", plan, "--dim", "batch=1:4:8", "--device", device, "--no-tune")
    words = ["bench", plan, "--runs", 2, "--device", device]
    assert opfuse.json(*words)["sizes"][0]["inputs"] == {"x": [4, 24]}
    sizes = opfuse.json(*words, "--sweep", "batch=2,8")["sizes"]
    assert [size["inputs"]["x"][0] for size in sizes] == [2, 8]
    assert "outside its range" in opfuse(*words, "--sweep", "batch=2,9", status=2).stderr


def test_given_inputs_are_run_for_the_given_time(opfuse, device, model, tmp_path):
    write_tensors(tmp_path, {"x": normal(3, 24)})
    words = [
        "bench",
        model,
        "--inputs",
        tmp_path,
        "--seconds",
        0.05,
        "--device",
        device,
        "--no-tune",
    ]
    for row in opfuse.json(*words)["sizes"][0]["measurements"]:
        assert row["runs"] / row["per_s"] >= 0.05
    text = opfuse(*words).stdout
    assert "x[3,24]" in text
    assert "Start-up" in text
    assert ("Peak device memory" in text) == (device == "cuda")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--dim batch=N"),
        (["--sweep", "bacth=1,2"], "no dimension 'bacth'"),
        (["--sweep", "batch="], "NAME=SIZE,SIZE"),
        (["--dim", "batch=1", "--contexts", "0"], "1 or more"),
        (["--dim", "batch=1", "--contexts", "1000"], "at most 256"),
        (["--dim", "batch=1", "--runs", "2", "--seconds", "1"], "excludes"),
        (["--dim", "batch=1", "--against", "torch"], "against onnxruntime, not 'torch'"),
        (["--dim", "batch=1", "--against", "onnxruntime"], "python -m opfuse bench"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_refused(opfuse, model, flags, message):
    assert message in opfuse("bench", model, *flags, status=2).stderr
