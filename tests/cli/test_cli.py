"""What the command line promises: exit statuses, JSON fields, inputs, outputs and shapes."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness import (
    ROOT,
    assert_same_tensors,
    normal,
    read_tensors,
    save_linear_relu_div,
    save_text,
    write_tensors,
)

DEMO = ROOT / "models" / "linear_relu_div.onnx"
WITHOUT_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
A, B = normal(3, 4), normal(3, 4)[::-1] * 3


@pytest.fixture
def model(tmp_path):
    """Swapping its inputs or its outputs shows."""
    graph = """graph (float[batch, 4] a, float[batch, 4] b)
        => (float[batch, 4] d, float[batch, 4] p) { d = Sub(a, b)  p = Mul(a, d) }"""
    return save_text(tmp_path / "model.onnx", graph)


def assert_outputs(folder):
    assert_same_tensors(read_tensors(folder, "output"), {"d": A - B, "p": A * (A - B)})


@pytest.mark.parametrize(
    "command", ["optimize", "run", "compare", "explain", "profile", "compile", "devices"]
)
def test_help_shows_an_example(opfuse, command):
    assert command in opfuse("--help").stdout
    text = opfuse(command, "--help").stdout
    assert f"opfuse {command} " in text.partition("Example")[2]
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "compare"),
        (["frobnicate"], "frobnicate"),
        (["run"], "MODEL"),
        (["run", "absent.onnx"], "absent.onnx"),
        (["run", ROOT / "models"], "directory"),
        (["optimize", DEMO], "--output"),
        (["run", DEMO, "--bogus"], "--bogus"),
        (["optimize", DEMO, "-o", "o", "--inline", "--functions"], "excludes"),
        (["run", DEMO, "--device", "tpu"], "auto, cpu, cuda"),
        (["run", DEMO, "--precision", "fp8"], "fp32, tf32, fp16, bf16"),
        (["run", DEMO, "--format", "csv"], "csv"),
        (["run", DEMO, "--input", "x.npy"], "NAME=FILE"),
        (["run", DEMO, "--input", "x=absent.npy"], "absent.npy"),
        (["run", DEMO, "--inputs", ROOT / "models"], "input_0.pb"),
        (["explain", DEMO, "--target", "voodoo"], "h100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_usage_exits_2_and_names_the_cause(opfuse, args, cause):
    done = opfuse(*args, status=2)
    assert cause in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["explian", DEMO], "there is no command 'explian'; did you mean explain?"),
        (["opt", DEMO], "there is no command 'opt'; did you mean optimize?"),
        (["RUN", DEMO], "there is no command 'RUN'; did you mean run?"),
        (["frobnicate"], "there is no command 'frobnicate'; see --help"),
        (["--verison"], "opfuse has no flag --verison; did you mean --version?"),
        (
            ["run", "--precison", "fp16", DEMO],
            "run has no flag --precison; did you mean --precision?",
        ),
        (["run", DEMO, "--no_fuse"], "run has no flag --no_fuse; did you mean --no-fuse?"),
        (["run", DEMO, "--sede=3"], "run has no flag --sede; did you mean --seed?"),
        (["run", DEMO, "-json"], "run has no flag -json; did you mean --json?"),
        (
            ["optimize", DEMO, "--ouptut", "o"],
            "optimize has no flag --ouptut; did you mean --output?",
        ),
        (
            ["run", DEMO, "--target", "h100"],
            "run has no flag --target; it belongs to explain, compile",
        ),
        (["--inline", "optimize", DEMO], "opfuse has no flag --inline; it belongs to optimize"),
        (
            ["compare", DEMO, "--no-fuse"],
            "compare has no flag --no-fuse; it belongs to run, explain, profile, bench",
        ),
        (["run", DEMO, "--output", "o"], "run has no flag --output; did you mean --outputs?"),
        (["run", DEMO, "--bogus"], "run has no flag --bogus; see --help"),
        (["run", DEMO, "---"], "run has no flag ---; see --help"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistyped_word_gets_a_suggestion_only_if_one_is_near(opfuse, args, message):
    assert opfuse(*args, status=2).stderr == f"opfuse: {message}\n"


def test_a_failure_is_one_json_object_too(opfuse):
    assert "absent.onnx" in opfuse.json("compare", "absent.onnx", status=2)["error"]


def test_a_missing_gpu_exits_3(opfuse):
    assert "GPU" in opfuse("run", DEMO, "--device", "cuda", status=3, env=WITHOUT_GPU).stderr


def test_auto_warns_when_it_falls_to_the_cpu(opfuse):
    warning = opfuse("run", DEMO, env=WITHOUT_GPU).stderr
    assert "no GPU can be used" in warning
    assert "--device cpu" in warning
    assert "GPU" not in opfuse("run", DEMO, "--device", "cpu", env=WITHOUT_GPU).stderr


def test_an_inconclusive_compare_exits_1(opfuse, device, tmp_path):
    graph = """graph (float[32, 32] x) => (float[32, 32] y) <float big = {1e6}>
        { raised = Add(x, big)  y = Sub(raised, big) }"""
    model = save_text(tmp_path / "cancels.onnx", graph)
    report = opfuse.json("compare", model, "--device", device, status=1)
    assert (report["passed"], report["verdict"]) == (False, "inconclusive")


def test_devices_ends_with_the_cpu(opfuse):
    assert opfuse.json("devices")["devices"][-1]["device"] == "cpu"
    assert "No GPU" in opfuse("devices", env=WITHOUT_GPU).stdout


def test_compare_reports_both_sides(opfuse, device):
    report = opfuse.json("compare", DEMO, "--device", device, "--products", "library")
    assert report["passed"] is True
    assert report["precision"] == "fp32"
    assert (report["device"] == "cpu") == (device == "cpu")
    assert report["compile_s"] >= 0
    assert (report["unfused"]["kernels"], report["fused"]["kernels"]) == (3, 1)
    assert report["fused"]["bytes"] < report["unfused"]["bytes"]
    for side in (report["unfused"], report["fused"]):
        assert 0 < side["error"] < 2e-6
        assert side["time_us"] is None if device == "cpu" else side["time_us"] > 0


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_compare_passes_at_a_lower_precision(opfuse, device, precision):
    report = opfuse.json("compare", DEMO, "--device", device, "--precision", precision)
    assert report["precision"] == precision


def test_compare_without_a_gpu_says_so_and_prints_no_time(opfuse):
    table = opfuse("compare", DEMO, env=WITHOUT_GPU).stdout
    assert "evaluated on the CPU" in table
    assert "us" not in table.split()
    assert table.endswith("passed\n")


def test_explain_shows_one_library_call_and_needs_no_gpu(opfuse):
    flags = ["--target", "h100", "--products", "library"]
    report = opfuse.json("explain", DEMO, *flags, env=WITHOUT_GPU)
    (kernel,) = report["kernels"]
    assert kernel["emitter"] == "library"
    assert kernel["nodes"] == [node.name for node in onnx.load(DEMO).graph.node]
    assert "alpha=0.5" in kernel["detail"]


@pytest.mark.parametrize(
    "divisor", [-2.0, 0.0, np.linspace(-3, 2, 24)], ids=["negative", "zero", "per-column"]
)
def test_other_divisors_take_at_most_one_more_kernel(opfuse, device, divisor, tmp_path):
    model = tmp_path / "model.onnx"
    expected = save_linear_relu_div(model, divisor)
    first, *rest = opfuse.json("explain", model, "--products", "library")["kernels"]
    assert (first["emitter"], first["nodes"][:2]) == ("library", ["linear", "relu"])
    assert len(rest) <= 1
    x = normal(5, 24)
    assert_same_tensors(opfuse.run(model, {"x": x}, "--device", device), expected(x))


def test_explain_says_why_nodes_did_not_fuse(opfuse, tmp_path):
    graph = """graph (float[64, 64] x) => (float[64, 64] y)
        { [square] p = MatMul(x, x)  [softmax] y = Softmax(p) }"""
    model = save_text(tmp_path / "model.onnx", graph)
    refused = opfuse.json("explain", model, "--products", "library")["refused"]
    assert any(set(entry["nodes"]) == {"square", "softmax"} for entry in refused), refused
    assert all(entry["reason"] for entry in refused)


@pytest.mark.parametrize("names", [("b", "a"), ("", "")], ids=["by-name", "by-position"])
def test_inputs_folder(opfuse, model, names, tmp_path):
    arrays = (B, A) if names[0] == "b" else (A, B)
    for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
        onnx.save_tensor(numpy_helper.from_array(array, name), tmp_path / f"input_{index}.pb")
    opfuse("run", model, "--inputs", tmp_path, "--outputs", tmp_path / "new" / "folder")
    assert_outputs(tmp_path / "new" / "folder")


def test_input_files_in_and_npy_out(opfuse, device, model, tmp_path):
    a, b = tmp_path / "données a=1.npy", tmp_path / "b.pb"
    np.save(a, np.asfortranarray(A))
    onnx.save_tensor(numpy_helper.from_array(B), b)
    flags = ["--input", f"b={b}", "--input", f"a={a}", "--outputs", tmp_path, "--format", "npy"]
    report = opfuse.json("run", model, "--device", device, *flags)
    assert [(output["name"], output["shape"]) for output in report["outputs"]] == [
        ("d", [3, 4]),
        ("p", [3, 4]),
    ]
    outputs = {name: np.load(tmp_path / f"output_{i}.npy") for i, name in enumerate("dp")}
    assert_same_tensors(outputs, {"d": A - B, "p": A * (A - B)})


def test_an_input_file_overrides_the_folder(opfuse, model, tmp_path):
    write_tensors(tmp_path, {"a": A, "b": A})
    np.save(tmp_path / "b.npy", B)
    flags = ["--input", f"b={tmp_path / 'b.npy'}", "--inputs", tmp_path, "--outputs", tmp_path]
    opfuse("run", model, *flags)
    assert_outputs(tmp_path)


@pytest.mark.parametrize(
    ("name", "array", "causes"),
    [
        ("c", A, ["'c'", "'a', 'b'"]),
        ("a", A.astype(np.float64), ["'a'", "f64", "f32"]),
        ("a", normal(3, 5), ["'a'", "[3,5]"]),
    ],
    ids=["name", "type", "shape"],
)
def test_a_wrong_input_is_refused(opfuse, model, name, array, causes, tmp_path):
    np.save(tmp_path / "in.npy", array)
    done = opfuse("run", model, "--input", f"{name}={tmp_path / 'in.npy'}", status=2)
    assert all(cause in done.stderr for cause in causes), done.stderr


def test_inputs_not_given_are_seeded_and_announced(opfuse, model):
    first, again, other = (
        opfuse("run", model, "--dim", "batch=3", "--json", *seed) for seed in ([], [], ["--seed=1"])
    )
    assert json.loads(first.stdout) == json.loads(again.stdout) != json.loads(other.stdout)
    assert "input 'a' is not given" in first.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--dim", "batch=7"],
        ["--dim=batch=7"],
        ["--dim", " batch = 7\r"],
        ["--dim", "batch=1:7:32"],
        ["--shape", "a=7,4"],
        ["--shape", "b=7x4"],
        ["--shape", "a=[7, 4]"],
        ["--shape", "a=(7, 4)"],
    ],
    ids=lambda flags: repr(flags[-1]),
)
def test_a_free_dimension_is_fixed(opfuse, model, flags):
    report = opfuse.json("run", model, "--device", "cpu", *flags)
    assert [output["shape"] for output in report["outputs"]] == [[7, 4], [7, 4]]


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        (["--dim", "bacth=7"], ["bacth", "batch"]),
        (["--dim", "batch"], ["NAME=SIZE"]),
        (["--dim", "batch=-1"], ["'-1'"]),
        (["--dim", "batch=1.5"], ["'1.5'"]),
        (["--dim", "batch=9:8:7"], ["LEAST:TYPICAL:MOST"]),
        (["--dim", "batch=99999999999999999999"], ["99999999999999999999"]),
        (["--shape", "c=7,4"], ["'c'"]),
        (["--shape", "a=7,5"], ["'a'", "[7,5]"]),
        (["--shape", "a=(7,)"], ["'a'", "[7]"]),
        (["--shape", "a=7,4", "--shape", "b=8,4"], ["batch", "7", "8"]),
        (["--shape", "a=7,4", "--dim", "batch=8"], ["batch", "7", "8"]),
    ],
    ids=" ".join,
)
def test_a_wrong_size_is_refused(opfuse, model, flags, causes):
    done = opfuse("run", model, "--device", "cpu", *flags, status=2)
    assert all(cause in done.stderr for cause in causes), done.stderr
