"""`opfuse inspect`."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from graphs import parse, save
from harness import DATA
from layered import save_mixture, with_weights

WIDTH = 256  # Its square is too large a tensor to be read.
LINEAR = f"""g (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y)
    <float16 half = {{0}}> {{ p = MatMul(x, w)  a = Add(p, b)  r = Relu(a)  y = Relu(r) }}"""


@pytest.fixture
def linear(tmp_path):
    return with_weights(tmp_path / "model.onnx", LINEAR, {"w": (WIDTH, WIDTH), "b": (WIDTH,)})


def test_it_shows_ports_operators_weights_and_work(opfuse, linear):
    report = opfuse.json("inspect", linear, "--dim", "length=7")
    shape = ["batch", "length", WIDTH]
    assert report["inputs"] == [{"name": "x", "dtype": "f32", "shape": shape, "has_default": False}]
    assert report["outputs"] == [{"name": "y", "dtype": "f32", "shape": shape}]
    assert (report["ir_version"], report["opsets"]) == (9, {"ai.onnx": 18})
    assert list(report["operators"].items()) == [("Relu", 2), ("Add", 1), ("MatMul", 1)]
    elements = WIDTH * WIDTH + WIDTH
    assert report["weights"] == {
        "f32": {"tensors": 2, "elements": elements, "bytes": 4 * elements},
        "f16": {"tensors": 1, "elements": 1, "bytes": 2},
    }
    assert report["work"] == {
        "dims": {"batch": 1, "length": 7},
        "assumed": ["batch"],
        "flops": 2 * 7 * WIDTH * WIDTH,
        "activation_bytes": 4 * 4 * 7 * WIDTH,
        "complete": True,
        "reason": None,
    }
    assert report["unsupported"] == []
    assert f"x: f32[batch, length, {WIDTH}]" in opfuse("inspect", linear).stdout


def test_its_operations_are_those_of_the_kernels(opfuse, tmp_path):
    model = save_mixture(tmp_path / "model.onnx")
    plan = opfuse.json("explain", model, "--no-fuse")["summary"]
    assert opfuse.json("inspect", model)["work"]["flops"] == plan["flops"] > 0


@pytest.mark.parametrize("form", ["external", "typed", "constant", "text", "plan"])
def test_every_form_of_a_model_gives_the_same(opfuse, linear, form, tmp_path):
    model, other = onnx.load(linear), tmp_path / ("other.textproto" if form == "text" else "other")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w")
    if form == "typed":
        weight.float_data.extend(numpy_helper.to_array(weight).flat)
        weight.ClearField("raw_data")
    if form == "constant":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=weight))
        model.graph.initializer.remove(weight)
    onnx.save(model, other, save_as_external_data=form == "external", size_threshold=0)
    sizes = ["--dim", "batch=2", "--dim", "length=3"]
    if form == "plan":
        opfuse("compile", linear, "-o", other, "--device", "cpu", *sizes)
    wanted, got = (opfuse.json("inspect", path, *sizes) for path in (linear, other))
    for key in ("inputs", "outputs", "weights", "work", "unsupported"):
        assert got[key] == wanted[key]


def test_weights_are_not_read(opfuse, tmp_path):
    rows, columns = 1 << 14, 1 << 14
    head = parse(f"g (float[1, {rows}] x) => (float[1, {columns}] y) {{ y = MatMul(x, w) }}")
    size = 4 * rows * columns

    def field(tag, length):
        return bytes(
            [tag, *(length >> shift & 127 | 128 for shift in range(0, 28, 7)), length >> 28]
        )

    # A second `graph` field merges into the first. Its weights are a hole in the file.
    tensor = onnx.TensorProto(name="w", dims=[rows, columns], data_type=1).SerializeToString()
    start = tensor + field(0x4A, size)
    for tag in (0x2A, 0x3A):
        start = field(tag, len(start) + size) + start
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(file.write(head.SerializeToString() + start) + size)
    limit = f'ulimit -d {size // 4096} && exec "$0" inspect "$1"'  # A quarter of them, in KB.
    command = ["bash", "-c", limit, opfuse.path, tmp_path / "huge.onnx"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "1.1 GB" in text
    assert "536.9 MFLOP" in text


def test_all_that_will_not_run_is_listed(opfuse, tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) {
        [one] a = my.Magic(x)  [two] b = my.Magic(a)
        y = If(c) <then_branch = t () => (float[2] u) { [inner] u = my.Other(b) },
                   else_branch = e () => (float[2] v) { v = Relu(b) }> }"""
    model = save(parse(text, domains=', "my": 1'), tmp_path)
    report = opfuse.json("inspect", model)
    assert [(entry["nodes"], entry["reason"].split("'")[1]) for entry in report["unsupported"]] == [
        (["one", "two"], "Magic"),
        (["inner"], "Other"),
    ]
    assert report["operators"] == {"my.Magic": 2, "If": 1, "Relu": 1, "my.Other": 1}
    (tmp_path / "magic.txt").write_text(
        '<domain: "my", opset_import: ["": 18]> Magic (x) => (y) { y = Neg(x) }'
    )
    defined = opfuse.json("inspect", model, "--define", tmp_path / "magic.txt")
    assert [entry["nodes"] for entry in defined["unsupported"]] == [["inner"]]


def test_a_known_operator_on_a_type_that_does_not_run_is_listed(opfuse, tmp_path):
    text = "g (float[2] x) => (string[2] y) { [spell] y = Cast <to = 8> (x) }"
    (entry,) = opfuse.json("inspect", save(parse(text), tmp_path))["unsupported"]
    assert entry["nodes"] == ["spell"]


def test_counting_stops_where_data_decides(opfuse, tmp_path):
    text = f"""g (float[2, {WIDTH}] x, bool c) => (float[n, m] y) {{ p = MatMul(x, w)
        [choose] y = If(c) <then_branch = t () => (float[2, {WIDTH}] u) {{ u = MatMul(p, own) }},
            else_branch = e () => (float[{WIDTH}, 2] v) {{ v = Transpose(p) }}> }}"""
    model = onnx.load(with_weights(tmp_path / "model.onnx", text, {"w": (WIDTH, WIDTH)}))
    own = numpy_helper.from_array(np.ones((WIDTH, WIDTH), np.float32), "own")
    model.graph.node[1].attribute[0].g.initializer.append(own)
    report = opfuse.json("inspect", save(model, tmp_path))
    assert report["weights"]["f32"]["tensors"] == 2
    assert [port["name"] for port in report["inputs"]] == ["x", "c"]
    assert (report["work"]["flops"], report["work"]["complete"]) == (4 * WIDTH * WIDTH, False)
    assert "'c' decide" in report["work"]["reason"]
    assert report["unsupported"] == []


def test_a_short_data_file_is_listed(opfuse, linear, tmp_path):
    onnx.save(onnx.load(linear), linear, save_as_external_data=True, location="weights")
    os.truncate(tmp_path / "weights", 1000)
    (entry,) = opfuse.json("inspect", linear)["unsupported"]
    assert "past the end of 'weights'" in entry["reason"]


def test_a_broken_file_is_refused_or_its_fault_listed(opfuse, linear):
    linear.write_bytes(linear.read_bytes()[:-2000])
    assert "truncated" in opfuse("inspect", linear, status=2).stderr
    for path in sorted((DATA / "bad-models").rglob("*.onnx")):
        done = opfuse("inspect", path, status=None)
        assert done.returncode in (0, 2), path
        if opfuse("explain", path, status=None).returncode != 0 and done.returncode == 0:
            assert "supports every node" not in done.stdout or "assumed" in done.stdout, path
