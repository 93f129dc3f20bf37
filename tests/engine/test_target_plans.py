"""Plans that are written for a named GPU, on a machine that need have none."""

import json
import os
import re
import struct

import numpy as np
import pytest

import opfuse
from exports import tiny_model
from harness import CommandLine, assert_same_tensors, normal, save_text

command_line = CommandLine()
SOFTMAX = "g (float[n,96] x) => (float[n,96] y) { e = Exp(x)  y = Softmax(e) }"
SELECTION = """g (float[8,4] x, bool[8] keep) => (float[n,4] y) {
    wave = Sin(x)
    rows = Compress <axis = 0> (wave, keep)
    y = Exp(rows)
}"""


def contents_of(path):
    """What the plan was made with, and its cubins by their sources."""
    plan = path.read_bytes()
    manifest = json.loads(plan[struct.unpack_from("<Q", plan, 24)[0] :])

    def part(span):
        return plan[span[0] : span[0] + span[1]]

    kernels = {part(entry["key"]).decode(): part(entry["value"]) for entry in manifest["kernels"]}
    return manifest["made_with"], kernels


@pytest.mark.parametrize(
    ("target", "name", "arch"), [("h100", "NVIDIA H100", "sm_90a"), ("t4", "Tesla T4", "sm_75")]
)
def test_it_holds_a_cubin_of_each_kernel(target, name, arch, tmp_path):
    model, plan = save_text(tmp_path / "model.onnx", SOFTMAX), tmp_path / "model.plan"
    report = opfuse.write_plan(model, plan, device="cpu", target=target, dim={"n": 40})
    assert (report["device"], report["kernels"], report["cubins"]) == (name, 1, 1)
    made_with, kernels = contents_of(plan)
    assert made_with["target"] == target
    ((key, cubin),) = kernels.items()
    assert f"-arch={arch} " in key
    assert cubin.startswith(b"\x7fELF")
    # A plan is explained for its own target.
    source = command_line("explain", plan, "--kernel", 1).stdout
    assert source.strip() in key


def test_a_range_adds_kernels_that_take_sizes_and_renewing_compiles_nothing(monkeypatch, tmp_path):
    text = "g (float[3,n] x) => (float[n,3] y) { t = Transpose(x)  y = Exp(t) }"
    model, plan = save_text(tmp_path / "model.onnx", text), tmp_path / "model.plan"
    opfuse.write_plan(model, plan, device="cpu", target="h100", dim={"n": (5, 7, 15)})
    assert [key for key in contents_of(plan)[1] if "sizes.lanes" in key]
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "cache"))
    opfuse.write_plan(plan, tmp_path / "again.plan", device="cpu", target="h100")
    assert (tmp_path / "again.plan").read_bytes() == plan.read_bytes()
    assert not (tmp_path / "cache").exists()


def test_it_holds_the_stages_that_an_example_leads_to(tmp_path):
    model, plan = save_text(tmp_path / "model.onnx", SELECTION), tmp_path / "model.plan"
    example = {"x": normal(8, 4), "keep": np.arange(8) % 2 == 0}
    opfuse.write_plan(model, plan, example, device="cpu", target="h100")
    sources = "".join(contents_of(plan)[1])
    assert re.search(r"\bsin", sources, re.IGNORECASE)
    assert re.search(r"\bexp", sources, re.IGNORECASE)


def test_on_another_device_it_is_rebuilt_and_says_so(tmp_path):
    model = save_text(tmp_path / "model.onnx", "g (float[4] x) => (float[4] y) { y = Neg(x) }")
    plan = tmp_path / "model.plan"
    opfuse.write_plan(model, plan, device="cpu", target="l4")
    with pytest.warns(opfuse.PlanRebuiltWarning, match="target was 'l4' and the device is 'cpu'"):
        assert_same_tensors(opfuse.compile(plan, device="cpu").run(normal(4)), {"y": -normal(4)})
    opfuse.write_plan(plan, plan, device="cpu")
    assert opfuse.compile(plan, device="cpu").describe()["plan"]["rebuilt"] is False


@pytest.fixture
def target_here():
    targets = {("7.5", 40): "t4", ("8.0", 108): "a100", ("8.9", 58): "l4", ("9.0", 132): "h100"}
    gpu = next(entry for entry in command_line.json("devices")["devices"] if "capability" in entry)
    key = (gpu["capability"], gpu["multiprocessors"])
    return targets.get(key) or pytest.skip("no target is like this GPU")


def assert_runs_as_written(plan, tmp_path, *flags):
    cache = tmp_path / "cache"
    environment = os.environ | {"OPFUSE_CACHE_DIR": str(cache)}
    report = command_line.json("run", plan, "--device", "cuda", *flags, env=environment)
    assert (report["plan"]["rebuilt"], report["plan"]["reason"]) == (False, "")
    assert not cache.exists()  # Any new kernel or choice would be in it.
    assert command_line.json("compare", plan, "--device", "cuda", *flags)["passed"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet50", {"dim": {"batch": 2}}),
        ("bert_base", {"dim": {"batch": 2, "seq": (1, 16, 24)}}),
        ("gpt2", {"dim": {"batch": (1, 2, 4), "seq": 16}, "precision": "fp16"}),
    ],
)
def test_its_gpu_compiles_and_tunes_nothing(name, options, target_here, tmp_path):
    model, plan = tiny_model(name, "torchscript", dynamic=True), tmp_path / "model.plan"
    opfuse.write_plan(model, plan, device="cpu", target=target_here, **options)
    assert_runs_as_written(plan, tmp_path)


@pytest.mark.gpu
def test_its_gpu_compiles_no_stage(target_here, tmp_path):
    model, plan = save_text(tmp_path / "model.onnx", SELECTION), tmp_path / "model.plan"
    example = {"x": normal(8, 4), "keep": np.arange(8) % 2 == 0}
    np.savez(tmp_path / "in.npz", **example)
    opfuse.write_plan(model, plan, example, device="cpu", target=target_here)
    assert_runs_as_written(plan, tmp_path, "--inputs", tmp_path / "in.npz")
