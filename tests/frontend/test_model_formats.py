"""Models in the text forms that `onnx.save` writes, and with sparse tensors."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from graphs import parse, save
from harness import assert_same_tensors, normal, run_onnxruntime

X = normal(2, 3)
WEIGHT = np.float32([[0, 1.5], [0, 0], [-2, 0]])
PRODUCT = "g (float[n,3] x) => (float[n,2] y) { y = MatMul(x, w) }"
TEXT_EXTENSIONS = ["onnxtxt", "textproto", "json"]


def saved_product(folder, extension):
    model = parse(PRODUCT)
    model.doc_string = "größer"
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return save(model, folder, f"model.{extension}")


def assert_multiplies(opfuse, path):
    assert_same_tensors(opfuse.run(path, {"x": X}, "--device", "cpu"), {"y": X @ WEIGHT})


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("extension", [*TEXT_EXTENSIONS, "onnxtext", "pbtxt", "onnxjson"])
def test_text_loads(opfuse, tmp_path, extension):
    path = saved_product(tmp_path, extension)
    assert_multiplies(opfuse, path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    opfuse("optimize", path, "-o", tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").doc_string == "größer"
    assert_multiplies(opfuse, tmp_path / "out.onnx")


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("extension", TEXT_EXTENSIONS)
def test_broken_text_is_named(opfuse, tmp_path, extension):
    path = saved_product(tmp_path, extension)
    text = path.read_text("utf-8")
    path.write_text(text[: len(text) // 2], "utf-8")
    assert "not an ONNX model in" in opfuse("explain", path, status=2).stderr
    path.write_text(text, "utf-16")
    assert "not UTF-8" in opfuse("explain", path, status=2).stderr


def test_a_null_among_numbers_is_no_zero(opfuse, tmp_path):
    text = "g (float[2] x) => (float[2] y) <float[2] w = {1.5, 2.5}> { y = Mul(x, w) }"
    path = save(parse(text), tmp_path, "model.json")
    path.write_text(path.read_text().replace("2.5", "null"))
    assert "null" in opfuse("explain", path, status=2).stderr.replace(str(path), "")


def test_a_binary_model_loads_under_any_name(opfuse, tmp_path):
    assert_multiplies(opfuse, saved_product(tmp_path, "onnx").rename(tmp_path / "model.json"))


def sparse_weight(indices):
    values = numpy_helper.from_array(np.float32([1.5, -2]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [3, 2])


@pytest.mark.parametrize("as_node", [False, True], ids=["initializer", "constant"])
@pytest.mark.parametrize("indices", [[1, 4], [[0, 1], [2, 0]]], ids=["flat", "coordinates"])
def test_sparse_tensors_run_and_stay_sparse(opfuse, tmp_path, indices, as_node):
    model, weight = parse(PRODUCT), sparse_weight(indices)
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=weight))
    else:
        model.graph.sparse_initializer.append(weight)
    path, target = save(model, tmp_path), tmp_path / "out.onnx"
    assert_multiplies(opfuse, path)
    opfuse("optimize", path, "-o", target, "--opset", 21)
    assert not onnx.load(target).graph.initializer
    assert_same_tensors(run_onnxruntime(target, {"x": X}), {"y": X @ WEIGHT})


@pytest.mark.parametrize("indices", [[1, 6], [-1, 4], [[0, 2], [2, 0]], [1, 2, 4]])
def test_bad_sparse_indices(opfuse, tmp_path, indices):
    model = parse(PRODUCT)
    model.graph.sparse_initializer.append(sparse_weight(indices))
    done = opfuse("run", save(model, tmp_path), "--dim", "n=1", "--device", "cpu", status=2)
    assert "sparse tensor 'w': its ind" in done.stderr
