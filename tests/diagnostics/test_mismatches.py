"""`compare` against a user's own outputs or a second model, and what it says of a mismatch.

tests/api/gpu_bisect_test.cc plants faults in the compiler itself.
"""

import shlex

import numpy as np
import onnx
import pytest

from graphs import parse, save
from harness import normal, read_tensors, run_onnxruntime, write_tensors
from layered import save_layers, with_weights

X = {"x0": normal(32, 32)}


@pytest.fixture
def model(tmp_path):
    return save_layers(tmp_path / "model.onnx")


@pytest.fixture
def data(model, tmp_path):
    """With the outputs of ONNX Runtime."""
    write_tensors(tmp_path / "data", X)
    write_tensors(tmp_path / "data", run_onnxruntime(model, X), "output")
    return tmp_path / "data"


def test_another_runtimes_outputs_agree(opfuse, device, model, data):
    report = opfuse.json("compare", model, "--device", device, "--inputs", data, "--expected", data)
    (output,) = report["outputs"]
    assert output["expected"]["agrees"]
    assert output["expected"]["error"] < 2e-6


def test_one_wrong_element_is_a_mismatch_that_no_fusion_caused(opfuse, model, data, tmp_path):
    wrong = read_tensors(data, "output")["x3"].copy()
    wrong[7, 7] += 0.01
    np.save(tmp_path / "wrong.npy", wrong)
    flags = ["compare", model, "--inputs", data, "--expect", f"x3={tmp_path / 'wrong.npy'}"]
    report = opfuse.json(*flags, "--bisect", status=1, cwd=tmp_path)
    assert "differs from the expected output" in report["outputs"][0]["reason"]
    assert report["bisect"]["cause"] == "expectation"
    assert not (tmp_path / "mismatch").exists()
    assert opfuse.json(*flags, "--tolerance", "1e-3")["passed"]


def test_a_second_model_is_compared_on_the_same_inputs(opfuse, device, model, tmp_path):
    other = tmp_path / "other.onnx"
    opfuse("optimize", model, "-o", other)
    assert opfuse.json("compare", model, "--device", device, "--against", other)["passed"]

    changed = onnx.load(model)
    changed.graph.node[10].op_type = "Sigmoid"
    onnx.save(changed, other)
    text = opfuse("compare", model, "--device", device, "--against", other, status=1).stdout
    assert "x3: it differs from the second model's" in text


@pytest.fixture
def rounding(opfuse, tmp_path):
    """One division moves into a product, which changes last bits. Gives the flags that see it."""
    text = """g (float[32, 32] x0) => (float[32, 32] y) <float three = {3}> {
        [abs] a = Abs(x0)  [first] p = MatMul(a, w)  [third] d = Div(p, three)
        [min] n = Min(d, a)  [second] q = MatMul(n, w)  [max] m = Max(q, x0)  [neg] y = Neg(m) }"""
    with_weights(tmp_path / "model.onnx", text, {"w": (32, 32)})
    write_tensors(tmp_path / "data", X)
    given = ["model.onnx", "--device", "cpu", "--inputs", "data"]
    opfuse("run", *given, "--outputs", "data", "--no-fuse", cwd=tmp_path)
    return ["compare", *given, "--expected", "data", "--tolerance", "0"]


def test_bisect_names_the_rewrite_that_changed_a_result(opfuse, rounding, tmp_path):
    assert "--bisect finds" in opfuse(*rounding, status=1, cwd=tmp_path).stdout
    found = opfuse.json(*rounding, "--bisect", status=1, cwd=tmp_path)["bisect"]
    assert found["culprit"]["rule"] == "scale-into-product"
    assert found["culprit"]["nodes"] == ["first", "third"]
    assert opfuse.json(*rounding, *found["mend"], cwd=tmp_path)["passed"]

    small = onnx.load(tmp_path / "mismatch" / "model.onnx")
    onnx.checker.check_model(small, full_check=True)
    assert [node.name for node in small.graph.node] == ["first", "third"]
    np.testing.assert_array_equal(read_tensors(tmp_path / "mismatch", "input")["a"], abs(X["x0"]))


def test_the_printed_command_shows_it_and_no_earlier_model_is_lost(opfuse, rounding, tmp_path):
    (tmp_path / "mismatch").mkdir()
    text = opfuse(*rounding, "--bisect", status=1, cwd=tmp_path).stdout
    command = shlex.split(text.split("shows it:\n")[1].split("\n\n")[0].replace("\\\n", ""))
    assert command[:3] == ["opfuse", "compare", "mismatch-2/model.onnx"]
    assert opfuse(*command[1:], status=1, cwd=tmp_path).stdout.endswith("mismatch\n")
    done = opfuse(*rounding, "--bisect", "--reproducer", "data", status=2, cwd=tmp_path)
    assert "not an empty folder" in done.stderr


@pytest.mark.parametrize("products", ["library", "generated"])
def test_the_first_overflow_is_named_with_the_flag_that_mends_it(
    opfuse, device, products, tmp_path
):
    text = """g (float[32, 32] x) => (float[32, 32] y) <float big = {1e6}, float one = {1}> {
        [first] p = MatMul(x, w)  [tanh] t = Tanh(p)  [grow] grown = Mul(t, big)
        [shift] shifted = Add(grown, one)  [second] q = MatMul(shifted, w)
        [norm] n = LayerNormalization(q, gain)  [third] y = MatMul(n, w) }"""
    model = with_weights(tmp_path / "model.onnx", text, {"w": (32, 32), "gain": (32,)})
    flags = ["compare", model, "--device", device, "--precision", "fp16", "--products", products]
    overflow = opfuse.json(*flags)["overflow"]
    (value,) = overflow["values"]
    assert (value["name"], value["nodes"], value["read_by"]) == ("shifted", ["shift"], "second")
    assert value["largest"] == pytest.approx(1e6, rel=0.01)
    assert overflow["mend"] == ["--keep-fp32", "second"]
    assert "The value shifted, from shift, reaches 1e+06" in opfuse(*flags).stdout
    assert opfuse.json(*flags, *overflow["mend"])["overflow"] is None


def test_an_overflow_in_attention_is_mended_too(opfuse, device, tmp_path):
    text = """g (float[2, 32, 32] q, float[2, 32, 32] k, float[2, 32, 32] v)
        => (float[2, 32, 32] y)
        { [scores] s = MatMul(q, k)  [softmax] a = Softmax(s)  [mix] y = MatMul(a, v) }"""
    values = normal(3, 2, 32, 32)
    write_tensors(tmp_path, {"q": values[0] / 4, "k": values[1], "v": values[2] * 1e5})
    flags = ["compare", save(parse(text), tmp_path), "--inputs", tmp_path, "--device", device]
    overflow = opfuse.json(*flags, "--precision", "fp16")["overflow"]
    assert [value["name"] for value in overflow["values"]] == ["v"]
    assert opfuse.json(*flags, "--precision", "fp16", *overflow["mend"])["overflow"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--expected", "data"], "need every input"),
        (["--inputs", "data", "--expected", "."], "output_0.pb"),
        (["--inputs", "data", "--expect", "X3=data/output_0.pb"], "did you mean 'x3'?"),
        (
            ["--inputs", "data", "--expect", "x3=short.npy"],
            "f32[3], and the model gives f32[32,32]",
        ),
        (["--expect", "short.npy"], "NAME=FILE"),
        (["--inputs", "data", "--expected", "data", "--against", "model.onnx"], "not both"),
        (["--against", "narrow.onnx"], "the second model 'narrow.onnx'"),
        (["--against", "absent.onnx"], "absent.onnx"),
        (["--tolerance", "1e-3"], "none is given"),
        (["--against", "model.onnx", "--tolerance", "0,001"], "such as 1e-4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_expectations_are_refused(opfuse, model, data, flags, message, tmp_path):
    np.save(tmp_path / "short.npy", normal(3))
    save_layers(tmp_path / "narrow.onnx", width=16)
    assert message in opfuse("compare", model, *flags, status=2, cwd=tmp_path).stderr
