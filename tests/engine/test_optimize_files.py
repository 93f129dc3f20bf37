"""How `optimize` writes: by rename, with external data, and in little memory."""

import resource
import subprocess
import sys

import pytest

from harness import (
    DATA,
    assert_same_tensors,
    normal,
    optimize_and_check,
    run_onnxruntime,
    save_linear_relu_div,
)

WIDTH = 128
X = normal(5, WIDTH)
EXTERNAL = {"save_as_external_data": True, "location": "model.onnx.data"}

with_either_storage = pytest.mark.parametrize("storage", [{}, EXTERNAL], ids=["inside", "external"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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
