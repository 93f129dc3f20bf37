"""Valid files at and beyond the limits of docs/limits.md, and names that look like code."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from graphs import count_operators, parse, save
from harness import assert_same_tensors, normal

HOSTILE = ['"); evil(); //', "*/ #error evil\n", "../../evil", "evil\x1b[2J", "%s%n{}"]


def rename(model, names):
    for node in model.graph.node:
        node.name = names.get(node.name, node.name)
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
    for port in (*model.graph.input, *model.graph.output):
        port.name = names.get(port.name, port.name)
        for dim in port.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = names[dim.dim_param]


def test_names_reach_no_source_no_path_and_no_terminal(opfuse, device, tmp_path):
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { [node] t = Exp(x)  y = Add(t, x) }")
    rename(model, dict(zip(["x", "node", "y", "t", "n"], HOSTILE, strict=True)))
    folder = tmp_path / "a" / "b"
    folder.mkdir(parents=True)
    path, sized = save(model, folder), ["--dim", f"{HOSTILE[4]}=3"]

    (kernel,) = opfuse.json("explain", path, "--source", *sized)["kernels"]
    assert "evil" not in kernel["source"]
    assert "%n" not in kernel["source"]
    assert "\x1b" not in opfuse("explain", path, "--source", *sized).stdout

    opfuse("run", path, "--device", device, "--outputs", folder, *sized)
    assert {file.name for file in tmp_path.rglob("*.*")} == {"model.onnx", "output_0.pb"}
    x = normal(3, 4)
    outputs = opfuse.run(path, {HOSTILE[0]: x}, "--device", device)
    assert_same_tensors(outputs, {HOSTILE[2]: np.exp(x) + x})


@pytest.mark.parametrize(("rank", "status"), [(32, 0), (33, 2)])
def test_rank(opfuse, tmp_path, rank, status):
    shape = [1] * (rank - 1) + [3]
    path = save(parse(f"g (float{shape} x) => (float{shape} y) {{ y = Softmax(x) }}"), tmp_path)
    done = opfuse("run", path, "--device", "cpu", status=status)
    assert status == 0 or "more than 32 axes" in done.stderr


def test_the_rank_of_an_inner_value(opfuse, tmp_path):
    shape = [1] * 31 + [3]
    text = f"""g (float{shape} x) => (float y) <int64[1] first = {{0}}> {{
        [grow] u = Unsqueeze(x, first)  y = ReduceSum <keepdims = 0> (u) }}"""
    path = save(parse(text), tmp_path)
    done = opfuse("run", path, "--device", "cpu", status=2)
    assert "'grow' (Unsqueeze): it gives more than 32 axes" in done.stderr
    opfuse("optimize", path, "-o", tmp_path / "out.onnx")
    assert count_operators(onnx.load(tmp_path / "out.onnx")) == {"Unsqueeze": 1, "ReduceSum": 1}


def nested_branches(depth):
    """Built from the outside in, because Protobuf's Python copies no deep message."""
    model = parse("g (float[2] x, bool c) => (float[2] y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.output.add(name=f"y{level + 1}")
            if name == "else_branch" or level + 1 == depth:
                graph.node.add(op_type="Neg", input=["x"], output=[f"y{level + 1}"])
    return model


@pytest.mark.parametrize(("depth", "status"), [(30, 0), (34, 2)])
def test_nesting(opfuse, tmp_path, depth, status):
    path = save(nested_branches(depth), tmp_path)
    np.save(tmp_path / "c.npy", np.array(True))
    done = opfuse("run", path, "--input", f"c={tmp_path / 'c.npy'}", status=status)
    assert status == 0 or "nested" in done.stderr
    opfuse("optimize", path, "-o", tmp_path / "out.onnx", status=status)


def calling_functions(bodies):
    model = parse("g (float[2] x) => (float[2] y) { y = local.f0(x) }", domains=', "local" : 1')
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    for number, body in enumerate(bodies):
        text = f"{header} f{number} (x) => (y) {{ {body} }}"
        model.functions.append(onnx.parser.parse_function(text))
    return model


@pytest.mark.parametrize(
    "bodies",
    [
        ["y = local.f1(x)", "y = local.f0(x)"],
        [f"t = local.f{i}(x)  y = local.f{i}(t)" for i in range(1, 40)] + ["y = Neg(x)"],
        [f"y = local.f{i}(x)" for i in range(1, 9000)] + ["y = Neg(x)"],
    ],
    ids=["recursive", "doubling", "deep"],
)
def test_functions_that_inline_without_bound_are_refused(opfuse, tmp_path, bodies):
    path = save(calling_functions(bodies), tmp_path)
    done = opfuse("optimize", path, "-o", tmp_path / "out.onnx", status=2, timeout=20)
    assert "local functions" in done.stderr


def test_a_long_chain_that_collapses_is_reported_briefly(opfuse, tmp_path):
    count = 2000
    model = parse("g (float[2, 2] x) => (float[2, 2] y) <float c = {1.001}> { v0 = MatMul(x, x) }")
    names = [*(f"v{i}" for i in range(count)), "y"]
    model.graph.node.extend(helper.make_node("Mul", [a, "c"], [b]) for a, b in pairwise(names))
    result = tmp_path / "out.onnx"
    report = opfuse.json("optimize", save(model, tmp_path), "-o", result)
    assert count_operators(onnx.load(result)) == {"Gemm": 1}
    assert max(len(rewrite["nodes"]) for rewrite in report["rewrites"]) <= 32


def test_folding_never_inflates_a_file(opfuse, tmp_path):
    model = parse("""g (float[1] x) => (float[1000, 1000] y) <int64[2] shape = {1000, 1000}> {
        big = Expand(one, shape)  wave = Sin(big)  y = Add(x, wave) }""")
    model.graph.initializer.append(helper.make_tensor("one", TensorProto.FLOAT, [], [1]))
    opfuse("optimize", save(model, tmp_path), "-o", tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 2000
