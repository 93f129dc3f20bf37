"""What `profile` reports. No test depends on how long anything takes."""

import json
from itertools import pairwise

import pytest

from graphs import parse, save
from harness import normal, write_tensors
from layered import save_layers


@pytest.fixture
def model(tmp_path):
    return save_layers(tmp_path / "model.onnx", count=4, width=128)


def test_each_kernel_has_a_time_a_share_and_rates(opfuse, device, model):
    flags = (model, "--device", device, "--products", "library")
    kernels = opfuse.json("profile", *flags)["kernels"]
    explained = opfuse.json("explain", *flags)["kernels"]
    assert [kernel["nodes"] for kernel in kernels] == [kernel["nodes"] for kernel in explained]
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)
    for kernel in kernels:
        assert kernel["gb_per_s"] * kernel["time_us"] * 1e3 == pytest.approx(kernel["bytes"])
        assert kernel["tflop_per_s"] * kernel["time_us"] * 1e6 == pytest.approx(kernel["flops"])
    text = opfuse("profile", *flags).stdout
    assert text.count(" 4x ") == 2
    assert max(map(len, text.splitlines())) <= 100


def test_the_cpu_claims_no_floor(opfuse, model):
    report = opfuse.json("profile", model, "--device", "cpu")
    assert (report["ceilings"], report["median_prediction_error"]) == (None, None)
    assert {(kernel["floor_us"], kernel["bound"]) for kernel in report["kernels"]} == {(None, None)}
    assert "No GPU is in use" in opfuse("profile", model, "--device", "cpu").stdout


def test_the_trace_has_the_kernels_end_to_end(opfuse, device, model, tmp_path):
    trace = tmp_path / "trace.json"
    kernels = opfuse.json("profile", model, "--device", device, "--trace", trace)["kernels"]
    slices = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len({(event["pid"], event["tid"]) for event in slices}) == 1
    for event, kernel in zip(slices, kernels, strict=True):
        assert (event["name"], event["args"]["nodes"]) == (kernel["name"], kernel["nodes"])
        assert event["dur"] == pytest.approx(kernel["time_us"], abs=0.003)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


@pytest.mark.parametrize("flag", ["--trace", "--report"])
def test_a_file_that_cannot_be_written_is_named(opfuse, model, flag, tmp_path):
    assert "absent" in opfuse("profile", model, flag, tmp_path / "absent" / "f", status=2).stderr


def test_a_plan_with_no_kernel_or_with_a_bit_cast_is_profiled(opfuse, device, tmp_path):
    empty = parse("g (float[0, 4] x) => (float[0, 4] y) { y = Relu(x) }")
    assert opfuse.json("profile", save(empty, tmp_path), "--device", device)["kernels"] == []
    cast = parse(
        """g (float[3] x) => (int32[3] y) {
        a = Abs(x)  [bits] d = BitCast <to = 6> (a)  y = Neg(d) }""",
        opset=26,
    )
    report = opfuse.json("profile", save(cast, tmp_path), "--device", device)
    assert report["host_steps"] == []
    assert [kernel["operators"] for kernel in report["kernels"]] == [["Abs"], ["Neg"]]


def test_a_run_that_overflows_has_no_profile(opfuse, device, model, tmp_path):
    write_tensors(tmp_path, {"x0": normal(32, 128) * 1e6})
    flags = ["--device", device, "--precision", "fp16", "--inputs", tmp_path]
    assert "overflows fp16" in opfuse("profile", model, *flags, status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "work", "bound"),
    [(8192, "Relu(x)", "memory"), (4096, "MatMul(x, x)", "arithmetic"), (32, "Relu(x)", "latency")],
)
def test_the_floor_follows_from_the_ceilings_of_devices(opfuse, size, work, bound, tmp_path):
    port = f"float16[{size}, {size}]"
    model = save(parse(f"g ({port} x) => ({port} y) {{ y = {work} }}"), tmp_path)
    flags = (model, "--device", "cuda", "--products", "library", "--no-tune")
    report = opfuse.json("profile", *flags)
    gpu = opfuse.json("devices")["devices"][0]
    assert report["ceilings"] == {key: gpu[key] for key in ("memory_tb_per_s", "tflop_per_s")}
    (kernel,) = report["kernels"]
    memory_us = kernel["bytes"] / gpu["memory_tb_per_s"] / 1e6
    arithmetic_us = kernel["flops"] / gpu["tflop_per_s"]["fp16"] / 1e6
    assert kernel["floor_us"] == pytest.approx(max(memory_us, arithmetic_us))
    assert kernel["over_floor"] == pytest.approx(kernel["time_us"] / kernel["floor_us"])
    assert (kernel["bound"], kernel["beats_datasheet"]) == (bound, False)
    assert f"  {bound} " in opfuse("profile", *flags).stdout
