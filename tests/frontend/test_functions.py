"""Model-local functions: their defaults, their opsets and their names."""

import numpy as np
import onnx
import pytest

from graphs import optimize, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime

X = normal(2, 3, 4)
GRAPH = "g (float[2,3,4] x) => (float[2,3,4] y) { y = local.F(x) }"


def function(text, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {text}'


def with_functions(*functions, graph=GRAPH, opset=18):
    return parse(graph + "".join(functions), opset, domains=', "local" : 1')


def leaky(slope):
    return np.where(X < 0, X * np.float32(slope), X)


def softmax(axes):
    return np.exp(X) / np.exp(X).sum(axes, keepdims=True)


LEAK = function(
    "Leak <slope: float = 0.5> (v) => (w) { w = LeakyRelu <alpha: float = @slope> (v) }"
)
PASS_ON = "(v) => (w) { w = local.Leak <slope: float = @given> (v) }"
BRANCH = """F <slope: float = 0.5> (v) => (w) {
    m = ReduceMax <keepdims = 0> (v)  c = Cast <to = 9> (m)
    w = If(c) <then_branch = a () => (float[2,3,4] y) { y = LeakyRelu <alpha: float = @slope> (v) },
               else_branch = b () => (float[2,3,4] y) { y = Neg(v) }> }"""
CASES = {
    "inner_default": (with_functions(LEAK, function(f"F <given> {PASS_ON}")), leaky(0.5)),
    "outer_default": (
        with_functions(LEAK, function(f"F <given: float = 0.25> {PASS_ON}")),
        leaky(0.25),
    ),
    "default_in_a_branch": (with_functions(function(BRANCH)), leaky(0.5)),
    "older_meaning": (
        with_functions(function("F (v) => (w) { w = Softmax(v) }", 11)),
        softmax((1, 2)),
    ),
    "older_form": (
        with_functions(
            function("F <top: float = 0.5> (v) => (w) { w = Clip <max: float = @top> (v) }", 10)
        ),
        np.minimum(X, 0.5),
    ),
    "newer_opset": (
        with_functions(function("F (v) => (w) { w = Softmax(v) }", 21), opset=13),
        softmax(2),
    ),
    "output_is_input": (with_functions(function("F (v) => (v) { unused = Neg(v) }")), X),
    "taken_name": (
        with_functions(
            function("F (v) => (w) { t = Neg(v)  w = Abs(t) }"),
            graph=GRAPH.replace("y = local.F(x)", "t__1 = local.F(x)  y = Add(t__1, x)"),
        ),
        np.abs(X) + X,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_is_inlined(opfuse, tmp_path, name):
    model, expected = CASES[name]
    path = save(model, tmp_path)
    assert_same_tensors(opfuse.run(path, {"x": X}, "--device", "cpu"), {"y": expected})
    for flags in [(), ("--opset", 23)]:
        optimized = optimize(opfuse, path, tmp_path, *flags)
        assert all(f.domain != "local" for f in onnx.load(optimized).functions)
        assert_same_tensors(run_onnxruntime(optimized, {"x": X}), {"y": expected})


def test_a_definition_has_defaults(opfuse, tmp_path):
    path = save(with_functions(graph=GRAPH.replace("local.F", "local.Leak")), tmp_path)
    (tmp_path / "leak.txt").write_text(LEAK)
    outputs = opfuse.run(path, {"x": X}, "--device", "cpu", "--define", tmp_path / "leak.txt")
    assert_same_tensors(outputs, {"y": leaky(0.5)})


def test_a_function_that_needs_a_newer_opset(opfuse, tmp_path):
    model = with_functions(function("F (v) => (w) { w = Softmax(v) }"), opset=11)
    path, target = save(model, tmp_path), tmp_path / "out.onnx"
    assert "its local function" in opfuse("run", path, "--device", "cpu", status=2).stderr
    opfuse("optimize", path, "-o", target)
    assert onnx.load(target).functions == model.functions
    opfuse("optimize", path, "-o", target, "--opset", 18)
    assert_same_tensors(run_onnxruntime(target, {"x": X}), {"y": softmax(2)})
