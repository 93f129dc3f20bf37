"""`--fetch` gives out inner tensors."""

import numpy as np
import onnx
import pytest

from graphs import save
from harness import assert_same_tensors, normal, run_onnxruntime, write_tensors
from layered import save_layers

X = {"x0": normal(32, 32)}


@pytest.fixture
def model(tmp_path):
    return save_layers(tmp_path / "model.onnx")


def expected(path, names):
    model = onnx.load(path)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return run_onnxruntime(model, X)


def test_tensors_from_inside_fusions_follow_the_outputs(opfuse, device, model):
    flags = ["--fetch", "p1", "--fetch", "s*", "--fetch", "x3", "--fetch", "s1", "--device", device]
    outputs = opfuse.run(model, X, *flags, "--no-tune")
    assert_same_tensors(outputs, expected(model, ["p1", "s0", "s1", "s2"]))


def test_a_plan_gives_them_too(opfuse, model, tmp_path):
    opfuse("compile", model, "-o", tmp_path / "model.plan", "--device", "cpu")
    outputs = opfuse.run(tmp_path / "model.plan", X, "--fetch", "t0", "--device", "cpu")
    assert_same_tensors(outputs, expected(model, ["t0"]))


def test_compare_judges_them_by_files_and_by_a_second_model(opfuse, model, tmp_path):
    def verdicts(*flags):
        words = ["compare", model, "--inputs", tmp_path, "--fetch", "g*", "--device", "cpu"]
        report = opfuse.json(*words, *flags, status=None)
        return {output["name"]: output["verdict"] == "passed" for output in report["outputs"]}

    write_tensors(tmp_path, X)
    np.save(tmp_path / "wanted.npy", expected(model, ["g1"])["g1"])
    assert all(verdicts("--expect", f"g1={tmp_path / 'wanted.npy'}").values())
    assert not verdicts("--expect", f"g2={tmp_path / 'wanted.npy'}")["g2"]
    other = onnx.load(model)
    other.graph.node[10].op_type = "Sigmoid"
    assert verdicts("--against", save(other, tmp_path, "other.onnx")) == {
        "x3": False,
        "g0": True,
        "g1": False,
        "g2": False,
    }


def test_an_unknown_name_is_refused(opfuse, model):
    assert "did you mean 'p1'?" in opfuse("run", model, "--fetch", "P1", status=2).stderr
    assert "'zz*'" in opfuse("run", model, "--fetch", "zz*", status=2).stderr
