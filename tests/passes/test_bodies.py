"""`optimize` rewrites the bodies of If, Loop and Scan, and they share their weights."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from graphs import optimize, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime
from rewrites import with_weights

FLAGS = [{"flag": np.array(value)} for value in (True, False)]
COUNTS = [{"count": np.array(value, np.int64)} for value in (0, 1, 3)]


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def operators(model):
    return Counter(node.op_type for graph in graphs_in(model.graph) for node in graph.node)


def weights(model):
    """The shapes of the large initializers of every graph."""
    tensors = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
    return [tuple(tensor.dims) for tensor in tensors if np.prod(tensor.dims) > 256]


@pytest.fixture
def rewritten(opfuse, tmp_path):
    """Optimizes a model, and checks its results for each of `cases`, which replace inputs."""

    def check(model, cases, *flags):
        inputs = with_weights(model)
        source = save(model, tmp_path)
        target = optimize(opfuse, source, tmp_path, *flags, again=flags)
        for case in cases:
            expected = run_onnxruntime(source, inputs | case)
            assert_same_tensors(run_onnxruntime(target, inputs | case), expected)
        return onnx.load(target)

    return check


def branches(first, second, inputs="", before="", **versions):
    """The branches compute `a` and `b`."""
    text = f"""graph (bool flag, float[n, 32] x {inputs}) => (float[n, 32] y) {{
        {before}
        y = If (flag) <
            then_branch = first () => (float[n, 32] a) {{ {first} }},
            else_branch = second () => (float[n, 32] b) {{ {second} }}> }}"""
    return parse(text, **versions)


GELU = """
    root = Constant <value_float = 1.4142135> ()  half = Constant <value_float = 0.5> ()
    one = Constant <value_float = 1.0> ()
    scaled = Div(x, root)  curve = Erf(scaled)  gate = Add(curve, one)  gated = Mul(x, gate)
    a = Mul(gated, half)"""


def test_both_branches_are_rewritten_and_counted(opfuse, rewritten, tmp_path):
    model = branches(GELU, "t = Transpose(x)  u = Transpose(t)  b = Relu(u)", opset=20)
    assert operators(rewritten(model, FLAGS)) == {"If": 1, "Gelu": 1, "Relu": 1}
    report = opfuse.json("optimize", tmp_path / "model.onnx", "-o", tmp_path / "reported.onnx")
    assert (report["before"]["nodes"], report["after"]["nodes"]) == (12, 3)
    assert "raise-formula" in {remark["rule"] for remark in report["rewrites"]}


@pytest.mark.parametrize("flags", [("--disable-rule", "rewrite-bodies"), ("--isolate", "curve")])
def test_switches_reach_into_bodies(rewritten, flags):
    model = branches(GELU, "b = Relu(x)", opset=20)
    assert "Erf" in operators(rewritten(model, FLAGS, *flags))


def test_weights_that_both_branches_change_alike_are_stored_once(rewritten):
    layer = "p = MatMul(x, W)  q = Mul(p, V)"
    model = branches(
        f"{layer} a = Relu(q)", f"{layer} b = Tanh(q)", ", float[32,32] W, float[32] V"
    )
    after = rewritten(model, FLAGS)
    assert operators(after) == {"If": 1, "MatMul": 2, "Relu": 1, "Tanh": 1}
    assert weights(after) == [(32, 32)]


@pytest.mark.parametrize(
    ("second", "before"), [("b = MatMul(x, W)", ""), ("b = Relu(outer)", "outer = MatMul(x, W)")]
)
def test_weights_that_are_read_unchanged_too_are_not_copied(rewritten, second, before):
    inputs = ", float[32,32] W, float[32] V"
    model = branches("p = MatMul(x, W)  a = Mul(p, V)", second, inputs, before)
    assert weights(rewritten(model, FLAGS)) == [(32, 32)]


def test_equal_weights_of_two_branches_become_one(rewritten):
    model = branches("p = MatMul(x, own)  a = MatMul(p, other)", "b = MatMul(x, own)")
    for attribute in model.graph.node[0].attribute:
        attribute.g.initializer.append(numpy_helper.from_array(normal(32, 32), "own"))
    first = model.graph.node[0].attribute[0].g
    first.initializer.append(numpy_helper.from_array(normal(32, 32).T, "other"))
    after = rewritten(model, FLAGS, "--disable-rule", "merge-layers")
    assert weights(after) == [(32, 32)] * 2 == [tuple(w.dims) for w in after.graph.initializer]


def test_what_only_a_dropped_node_of_a_body_read_is_dropped(rewritten):
    model = branches("unused = Exp(costly)  a = Neg(x)", "b = Abs(x)", before="costly = Sin(x)")
    assert operators(rewritten(model, FLAGS)) == {"If": 1, "Neg": 1, "Abs": 1}


@pytest.mark.parametrize("versions", [{}, {"opset": 8, "ir_version": 3}], ids=["new", "old"])
def test_a_branch_may_become_a_constant_or_an_outer_value(rewritten, versions):
    text = """graph (bool flag, float[2] x) => (float[2] y, float[2] z) {
        copy = Identity(x)
        y, z = If (flag) <
            then_branch = first () => (float[2] y, float[2] z) {
                c = Constant <value = float[2] {1, 2}> ()  y = Add(c, c)  z = Mul(y, x) },
            else_branch = second () => (float[2] a, float[2] b) {
                a = Identity(copy)  b = Identity(x) }> }"""
    model = parse(text, **versions)
    assert operators(rewritten(model, FLAGS)) == {"If": 1, "Identity": 3, "Mul": 1}


def loop(step, state="float[2, 3]"):
    return parse(f"""graph (int64 count, bool flag, float[2, 3] x) => ({state} y) {{
        y = Loop (count, "", x) <body = step (int64 i, bool go, {state} old)
        => (bool on, {state} new) {{
            on = Identity(go)  {step} }}> }}""")


SCALED_BY_ROWS = """
    rows = Shape <end = 1> (old)  factor = Cast <to = 1> (rows)  scaled = Mul(old, factor)"""


def test_a_size_that_every_iteration_keeps_is_folded(rewritten):
    assert "Shape" not in operators(rewritten(loop(SCALED_BY_ROWS + " new = Sin(scaled)"), COUNTS))


def test_a_size_that_grows_is_not_taken_from_the_first_iteration(rewritten):
    columns = "n = Shape <start = 1> (old)  f = Cast <to = 1> (n)  more = Mul(x, f)"
    model = loop(
        f"{SCALED_BY_ROWS} {columns} new = Concat <axis = 0> (scaled, more)", "float[r, 3]"
    )
    assert operators(rewritten(model, COUNTS))["Shape"] == 1


def test_a_size_that_changes_only_in_the_second_iteration(rewritten):
    model = parse("""graph (int64 count, float[2] x) => (float[a] y, float[b] z) {
        y, z = Loop (count, "", x, x) <body = step (int64 i, bool go, float[?] late, float[?] early)
            => (bool on, float[?] next_late, float[?] next_early) {
            on = Identity(go)
            size = Size(late)  factor = Cast <to = 1> (size)
            next_late = Mul(early, factor)
            next_early = Concat <axis = 0> (early, x) }> }""")
    rewritten(model, [{"count": np.array(5, np.int64)}])


def test_a_branch_inside_a_loop(rewritten):
    step = """new = If (flag) <
        then_branch = first () => (float[2, 3] a) { t = Neg(old)  u = Neg(t)  a = Add(u, x) },
        else_branch = second () => (float[2, 3] b) { p = Sin(old)  q = Sin(old)  b = Mul(p, q) }>"""
    after = rewritten(loop(step), [count | flag for count in COUNTS for flag in FLAGS])
    assert operators(after) == {"Loop": 1, "Identity": 1, "If": 1, "Add": 1, "Sin": 1, "Mul": 1}


def test_the_body_of_a_scan(rewritten):
    model = parse("""graph (float[4, 32] start, float[4, n, 32] x, float[32, 32] W, float[32] B)
        => (float[4, 32] last, float[n, 4, 32] y) {
        last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-2],
            body = step (float[4, 32] old, float[4, 32] row)
            => (float[4, 32] new, float[4, 32] out) {
                p = MatMul(old, W)  q = Add(p, B)  new = Tanh(q)  out = Mul(new, row) }> }""")
    assert operators(rewritten(model, [{}])) == {"Scan": 1, "Gemm": 1, "Tanh": 1, "Mul": 1}


def test_a_loop_that_carries_a_sequence(rewritten):
    model = parse("""graph (int64 count, float[2] x) => (float[n] y) {
        first = SequenceConstruct(x)
        all = Loop (count, "", first) <body = step (int64 i, bool go, seq(float[2]) old)
            => (bool on, seq(float[2]) new) {
            on = Identity(go)  t = Neg(x)  u = Neg(t)  new = SequenceInsert(old, u) }>
        y = ConcatFromSequence <axis = 0> (all) }""")
    assert "Neg" not in operators(rewritten(model, COUNTS))


def test_a_branch_that_is_invalid_for_the_sizes_stays_as_it_is(opfuse, tmp_path):
    odd = (
        "odd = Constant <value_ints = [7]> ()  r = Reshape(x, odd)  s = ReduceSum(r)  a = Mul(x, s)"
    )
    model = branches(odd, "t = Neg(x)  u = Neg(t)  b = Sin(u)")
    flags = "-o", tmp_path / "out.onnx", "--dim", "n=3"
    report = opfuse.json("optimize", save(model, tmp_path), *flags)
    assert "Neg" not in report["after"]["operators"]
    assert [remark["rule"] for remark in report["refused"]] == ["rewrite-bodies"]


def test_a_rank_that_only_the_rewritten_branches_tell_is_used(rewritten):
    model = parse("""graph (bool flag, float[2, n] x) => (float[?] picked, float[?] y)
        <bool[3] keep = {0, 1, 1}, int64[1] one = {1}> {
        picked = If (flag) <
            then_branch = first () => (float[?] a) { a = Compress(x, keep) },
            else_branch = second () => (float[?] b) { b = Compress(x, keep) }>
        y = Expand(picked, one) }""")
    assert "Expand" not in operators(rewritten(model, FLAGS))
