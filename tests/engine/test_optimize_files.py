"""How `optimize` writes: by rename, with external data, and in little memory."""

import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import opfuse as package
from graphs import count_operators, parse, save
from harness import (
    DATA,
    assert_same_tensors,
    contents,
    normal,
    optimize_and_check,
    run_onnxruntime,
    save_linear_relu_div,
)

WIDTH = 128
X = normal(5, WIDTH)
EXTERNAL = {"save_as_external_data": True, "location": "model.onnx.data"}

with_either_storage = pytest.mark.parametrize("storage", [{}, EXTERNAL], ids=["inside", "external"])


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def peak_bytes(*command):
    """A child starts with its parent's peak, so a small parent does the measuring."""
    script = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""
    return int(subprocess.check_output([sys.executable, "-c", script, *command]))


@with_either_storage
def test_in_place(opfuse, storage, tmp_path):
    model = tmp_path / "model.onnx"
    expected = save_linear_relu_div(model, width=WIDTH, **storage)
    for _ in range(2):
        report = optimize_and_check(opfuse, model, model)
        assert "Div" not in report["after"]["operators"]
        assert_same_tensors(run_onnxruntime(model, {"x": X}), expected(X))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("output", ["model.onnx", "other.onnx"])
def test_a_backup_of_the_replaced_model_stays_right(opfuse, output, tmp_path):
    expected = save_linear_relu_div(tmp_path / "model.onnx", width=WIDTH, **EXTERNAL)
    other = save_linear_relu_div(
        tmp_path / "other.onnx", 4, width=WIDTH + 1, **EXTERNAL | {"location": "other.onnx.data"}
    )
    x, old = (X, expected) if output == "model.onnx" else (normal(5, WIDTH + 1), other)
    shutil.copy(tmp_path / output, tmp_path / "backup.onnx")
    report = optimize_and_check(opfuse, tmp_path / "model.onnx", tmp_path / output)
    assert re.search(rf"/{output}\.[0-9a-f]{{8}}\.data$", report["data_file"])
    assert_same_tensors(run_onnxruntime(tmp_path / output, {"x": X}), expected(X))
    assert_same_tensors(run_onnxruntime(tmp_path / "backup.onnx", {"x": x}), old(x))


@pytest.mark.parametrize("output", ["model.onnx", "out.onnx"])
def test_repeating_it_adds_no_file(opfuse, output, tmp_path):
    save_linear_relu_div(tmp_path / "model.onnx", width=WIDTH, **EXTERNAL)
    command = ("optimize", tmp_path / "model.onnx", "-o", tmp_path / output)
    opfuse(*command)
    first = contents(tmp_path)
    opfuse(*command)
    assert contents(tmp_path) == first


def test_a_data_file_that_differs_in_one_byte_is_not_shared(opfuse, tmp_path):
    expected = save_linear_relu_div(tmp_path / "model.onnx", width=WIDTH, **EXTERNAL)
    names = set()
    for _ in range(3):
        report = optimize_and_check(opfuse, tmp_path / "model.onnx", tmp_path / "out.onnx")
        assert_same_tensors(run_onnxruntime(tmp_path / "out.onnx", {"x": X}), expected(X))
        data = Path(report["data_file"])
        data.write_bytes(data.read_bytes()[:-1] + b"\x7f")
        names.add(data)
    assert len(names) == 3


@pytest.mark.parametrize(
    ("flags", "options", "functions"),
    [
        ([], {}, 0),
        (["--inline"], {"inline": True}, 0),
        (["--functions"], {"functions": True}, 1),
        (["--functions"], {"inline": False}, 1),
    ],
)
def test_functions_are_an_option(opfuse, flags, options, functions, tmp_path):
    model, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    expected = save_linear_relu_div(model, width=WIDTH)
    assert optimize_and_check(opfuse, model, output, *flags)["fusions"] == functions
    assert len(onnx.load(output).functions) == functions
    assert_same_tensors(run_onnxruntime(output, {"x": X}), expected(X))
    package.optimize(model, tmp_path / "same.onnx", **options)
    assert (tmp_path / "same.onnx").read_bytes() == output.read_bytes()


def test_onnxruntime_quantizes_every_layer_of_the_default_output(opfuse, tmp_path):
    layers = "".join(f"p{i} = MatMul(x{i}, w{i})  x{i + 1} = Tanh(p{i}) " for i in range(4))
    model = parse(f"g (float[2, 8] x0) => (float[2, 8] x4) {{ {layers} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(8, 8) * np.float32(i + 1), f"w{i}") for i in range(4)
    )
    opfuse("optimize", save(model, tmp_path), "-o", tmp_path / "out.onnx")
    quantize_dynamic(tmp_path / "out.onnx", tmp_path / "int8.onnx")
    operators = count_operators(onnx.load(tmp_path / "int8.onnx"))
    assert (operators["MatMulInteger"], operators["MatMul"]) == (4, 0)


def test_an_old_output_is_replaced_not_overwritten(opfuse, tmp_path):
    model, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    save_linear_relu_div(model)
    output.write_bytes(b"old")
    with output.open("rb") as reader:
        optimize_and_check(opfuse, model, output)
        assert reader.read() == b"old"


@with_either_storage
@pytest.mark.parametrize("output", ["out.onnx", "model.onnx"])
def test_a_failed_write_changes_no_file(opfuse, storage, output, tmp_path):
    model = tmp_path / "model.onnx"
    save_linear_relu_div(model, width=WIDTH, **storage)
    (tmp_path / "out.onnx").write_bytes(b"old")
    (tmp_path / "out.onnx.data").write_bytes(b"old data")
    before = contents(tmp_path)
    done = opfuse("optimize", model, "-o", tmp_path / output, status=2, preexec_fn=limit_file_size)
    assert "cannot write" in done.stderr
    assert contents(tmp_path) == before


def test_a_bad_model_leaves_the_old_output(opfuse, tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"old")
    opfuse("optimize", DATA / "bad-models" / "cycle.onnx", "-o", tmp_path / "out.onnx", status=2)
    assert contents(tmp_path) == {"out.onnx": b"old"}


@pytest.mark.parametrize("output", ["absent/out.onnx", "."])
def test_an_unwritable_output_is_named(opfuse, output, tmp_path):
    save_linear_relu_div(tmp_path / "model.onnx")
    done = opfuse("optimize", "model.onnx", "-o", output, status=2, cwd=tmp_path)
    assert f"cannot write '{output}'" in done.stderr


def test_external_data_travels_with_the_output(opfuse, device, tmp_path):
    source, first, second = (tmp_path / name for name in ("in put", "première", "second"))
    for folder in (source, first, second):
        folder.mkdir()
    expected = save_linear_relu_div(source / "model.onnx", width=WIDTH, **EXTERNAL)
    for folder in (first, second):
        optimize_and_check(opfuse, source / "model.onnx", folder / "out.onnx")
    assert contents(first) == contents(second)
    assert sorted(contents(first)) == ["out.onnx", "out.onnx.data"]
    (source / "model.onnx.data").unlink()
    assert_same_tensors(run_onnxruntime(first / "out.onnx", {"x": X}), expected(X))
    assert_same_tensors(opfuse.run(first / "out.onnx", {"x": X}, "--device", device), expected(X))


def test_large_weights_are_never_copied_in_memory(opfuse, tmp_path):
    model = tmp_path / "model.onnx"
    save_linear_relu_div(model, width=8192, **EXTERNAL)
    size = (tmp_path / "model.onnx.data").stat().st_size
    assert peak_bytes(opfuse.path, "explain", model, "--target", "h100") <= 1.3 * size
    assert peak_bytes(opfuse.path, "optimize", model, "-o", tmp_path / "out.onnx") <= 1.3 * size
    assert (tmp_path / "out.onnx.data").stat().st_size >= size
    for data in tmp_path.glob("*.data"):
        data.unlink()  # pytest keeps the folders of its last runs.


def test_a_flatten_of_an_old_opset_stays_one_node(opfuse, tmp_path):
    text = "g (float[a, b, c, d] x) => (float[?, ?] y) { y = Flatten <axis = 2> (x) }"
    source = save(parse(text, opset=8, ir_version=4), tmp_path)
    report = optimize_and_check(opfuse, source, tmp_path / "out.onnx")
    assert report["after"]["operators"] == {"Flatten": 1}


def test_repeated_nodes_of_unknown_sizes_are_merged_but_draws_are_not(opfuse, tmp_path):
    text = """g (float[n] x) => (int64[?, 1] a, int64[?, 1] b, float[n] noise) {
        p = IsNaN(x)  q = IsNaN(x)  i = NonZero(p)  j = NonZero(q)
        a = Transpose(i)  b = Transpose(j)
        r = RandomNormalLike(x)  s = RandomNormalLike(x)  noise = Sub(r, s) }"""
    report = optimize_and_check(opfuse, save(parse(text), tmp_path), tmp_path / "out.onnx")
    counts = report["after"]["operators"]
    assert [counts[name] for name in ("NonZero", "Transpose", "RandomNormalLike")] == [1, 1, 2]


@pytest.mark.parametrize("operator", ["Add", "Sub", "Mul", "Div"])
def test_a_convolution_of_unknown_sizes_takes_what_is_affine(operator, opfuse, tmp_path):
    text = f"""g (float[1,2,h,h] a, float[1,2,k,k] b) => (float[?,?,?,?] y)
        <float[2,2,1,1] w = {{1,2,3,4}}, float[1,2,1,1] c = {{0.5, 0.25}}> {{
        s = Max(a, b)  p = Conv(s, w)  y = {operator}(p, c) }}"""
    source, target = save(parse(text), tmp_path), tmp_path / "out.onnx"
    report = optimize_and_check(opfuse, source, target)
    assert report["after"]["operators"] == {"Max": 1, "Conv": 1}
    inputs = {"a": normal(1, 2, 3, 3), "b": normal(1, 2, 1, 1)}
    assert_same_tensors(run_onnxruntime(target, inputs), run_onnxruntime(source, inputs))
