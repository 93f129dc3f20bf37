"""Long loops, and those that data ends, compile their bodies once."""

import numpy as np
import pytest
from onnx import helper

import opfuse
from graphs import model_from_nodes, parse
from harness import assert_same_tensors, normal, run_onnxruntime

STEPS = 3000
CONSTANTS = f"""<int64 many = {{{STEPS}}}, int64 some = {{40}}, bool yes = {{1}},
    float half = {{0.5}}, float most = {{100}}, float[3,3] w = {{0,1,0, 0,0,1, 0.5,0.25,0}}>"""
GROWING = """(int64 i, bool go, float[2,3] v) => (bool on, float[2,3] next{more}) {{
    size = Abs(v)  next = Add(v, size)  seen = Neg(v)
    peak = ReduceMax <keepdims = 0> (next)  on = Less(peak, most) }}"""
NESTED = """y, z = Loop({trips}, yes, x) <body = c (int64 j, bool more, float[2,3] u)
    => (bool more, float[2,3] small, float[2,3] large) {{
    large = Loop("", yes, u) <body = b {inner}>
    ratio = Div(large, most)  small = Abs(ratio) }}>"""
LOOPS = {
    "counted": """y, z = Loop(many, yes, x) <body = b (int64 i, bool go, float[2,3] v)
        => (bool go, float[2,3] next, float[3] seen) {
        zero = Constant <value_int = 0> ()
        turned = MatMul(v, w)  step = Cast <to = 1> (i)  wave = Sin(step)
        next = Sum(turned, wave, x)  seen = Gather(v, zero) }>""",
    "swapping": """e = Exp(x)  y, z = Loop(many, "", x, e)
        <body = b (int64 i, bool go, float[2,3] a, float[2,3] c)
        => (bool go, float[2,3] c, float[2,3] next) { next = Cos(a) }>""",
    "while": f"""y = Loop("", yes, x) <body = b {GROWING.format(more="")}>  z = Neg(y)""",
    "while, with a stack": f"""y, z = Loop(some, yes, x)
        <body = b {GROWING.format(more=", float[2,3] seen")}>""",
    "as often as data says": """peak = ReduceMax <keepdims = 0> (x)  trips = Cast <to = 7> (peak)
        y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[2,3] v)
        => (bool go, float[2,3] next) { next = Mul(v, half) }>  z = Neg(y)""",
    "nested": NESTED.format(trips="some", inner=GROWING.format(more="")),
    "nested, and both kept": NESTED.format(trips="many", inner=GROWING.format(more="")),
}


def loop_model(name):
    model = parse(f"g (float[2,3] x) => (float[] y, float[] z) {CONSTANTS} {{ {LOOPS[name]} }}")
    for output in model.graph.output:
        output.ClearField("type")
    return model


@pytest.mark.parametrize("name", LOOPS)
def test_one_plan_runs_a_loop_of_any_length(device, name):
    model = loop_model(name)
    engine = opfuse.compile(model, device=device)
    for scale in (1, 0.01, 7, 300):
        inputs = {"x": np.abs(normal(2, 3)) * np.float32(scale)}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-3)
    assert engine.describe()["plans"] == 1
    assert opfuse.explain(model)["loops"]


def test_a_loop_that_never_starts_keeps_its_state(device):
    x = -np.abs(normal(2, 3))
    outputs = opfuse.compile(loop_model("as often as data says"), device=device).run(x)
    np.testing.assert_array_equal(outputs["y"], x)


def test_a_loop_whose_condition_never_fails_is_an_error(device):
    with pytest.raises(opfuse.Error, match=r"\(Loop\).*more than 1048576 iterations"):
        opfuse.compile(loop_model("while"), device=device).run(np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("backwards", [0, 1])
def test_a_long_scan(device, backwards):
    model = parse(f"""g (float[4,{STEPS}] x, float[4] z) => (float[4] last, float[4,{STEPS}] y) {{
      last, y = Scan(z, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
          scan_input_directions = [{backwards}], scan_output_directions = [{backwards}],
          body = c (float[4] s, float[4] row)
          => (float[4] t, float[4] seen) {{ t = Max(s, row)  seen = Add(t, row) }}>
    }}""")
    inputs = {"x": normal(4, STEPS), "z": normal(4)}
    actual = opfuse.compile(model, device=device).run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs))
    assert [loop["trips"] for loop in opfuse.explain(model)["loops"]] == [STEPS]


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_long_sequence_in_both_directions(device, operator, gates):
    steps = 20000
    inputs = {"x": normal(steps, 2, 4), "lengths": np.array([steps, 700], np.int32)}
    weights = {"w": normal(2, 8 * gates, 4), "r": normal(2, 8 * gates, 8) / 8}
    names = ["x", "w", "r", "", "lengths"]
    node = helper.make_node(operator, names, ["y", "h"], hidden_size=8, direction="bidirectional")
    model = model_from_nodes([node], inputs, weights)
    actual = opfuse.compile(model, device=device).run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs), 1e-4, 1e-4)
    assert len(opfuse.explain(model)["kernels"]) < 20


@pytest.mark.parametrize("name", ["counted", "while"])
def test_a_loop_follows_its_tensors_to_new_addresses(device, name):
    torch = pytest.importorskip("torch")
    model = loop_model(name)
    engine = opfuse.compile(model, device=device)
    inputs = [torch.full((2, 3), 0.5 + i, device=device) for i in range(4)]
    results = [engine.run(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        expected = run_onnxruntime(model, {"x": x.cpu().numpy()})
        actual = {port: torch.from_dlpack(y).cpu().numpy() for port, y in result.items()}
        assert_same_tensors(actual, expected, 1e-4, 1e-3)


BRANCHES = """g (float[4,8] x, int64[2] i) => (float[4,8] y, float z) <float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)  positive = Greater(total, zero)
    y, z = If(positive) <
        then_branch = a () => (float[4,8] s, float n) { s = Softmax(x)  n = Neg(total) },
        else_branch = b () => (float[4,8] e, float least) {
            e = Exp(x)  rows = Gather(x, i)  least = ReduceMin <keepdims = 0> (rows) }> }"""


def test_one_plan_has_both_branches(device):
    model = parse(BRANCHES)
    engine = opfuse.compile(model, device=device)
    for sign, last in [(1, 3), (-1, 2), (1, 99), (-1, 0)]:
        inputs = {"x": sign * np.abs(normal(4, 8)), "i": np.array([1, last])}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs))
    assert engine.describe()["plans"] == 1
    with pytest.raises(opfuse.Error, match="out of range"):
        engine.run(inputs | {"i": np.array([1, 99])})


def test_one_plan_has_both_branches_for_a_bucket_of_sizes(device):
    model = parse(BRANCHES.replace("[4,8]", "[n,m]"))
    engine = opfuse.compile(model, device=device)
    for sign, shape, last in [(1, (8, 8), 3), (-1, (3, 5), 2), (1, (7, 3), 99), (-1, (5, 8), -5)]:
        inputs = {"x": sign * np.abs(normal(*shape)), "i": np.array([1, last])}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs))
    assert (engine.describe()["plans"], engine.describe()["bucket"]) == (1, "m=2..8 n=2..8")
    with pytest.raises(opfuse.Error, match="out of range for an axis of size 5"):
        engine.run(inputs | {"i": np.array([1, 6])})


def test_a_branch_that_is_not_taken_need_not_fit_the_sizes(device):
    model = parse("""g (float[n] x, bool in_pairs) => (float[n] y) <int64[2] pairs = {-1, 2}> {
        y = If(in_pairs) <else_branch = b () => (float[n] e) { e = Exp(x) },
            then_branch = a () => (float[n] flat) {
                rows = Reshape(x, pairs)  s = Softmax(rows)  all = Shape(x)  flat = Reshape(s, all)
            }> }""")
    engine = opfuse.compile(model, device=device)
    for size, in_pairs in [(6, True), (6, False), (5, False), (4, True)]:
        inputs = {"x": normal(size), "in_pairs": np.array(in_pairs)}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs))
    with pytest.raises(opfuse.Error, match="cannot reshape"):
        engine.run({"x": normal(5), "in_pairs": np.array(True)})


def test_branches_on_a_count_share_a_plan(device):
    model = parse("""g (float[9] x, bool[9] keep) => (float[k] y) <int64 few = {4}> {
        kept = Compress(x, keep)  count = Size(kept)  has_few = Less(count, few)
        y = If(has_few) <then_branch = a () => (float[k] e) { e = Exp(kept) },
            else_branch = b () => (float[k] s) { s = Softmax(kept) }> }""")
    engine = opfuse.compile(model, device=device)
    for count in (9, 3, 5, 0, 1):
        inputs = {"x": normal(9), "keep": np.arange(9) < count}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs))
    assert engine.describe()["plans"] == 1


@pytest.mark.parametrize(
    "name", ["swapping", "while", "as often as data says", "nested, and both kept"]
)
def test_a_kept_loop_runs_in_a_bucket(device, name):
    body = LOOPS[name].replace("[2,3]", "[n,3]")
    model = parse(f"g (float[n,3] x) => (float[] y, float[] z) {CONSTANTS} {{ {body} }}")
    for output in model.graph.output:
        output.ClearField("type")
    engine = opfuse.compile(model, device=device)
    for rows, scale in [(8, 7), (3, 0.01), (5, 2)]:
        inputs = {"x": np.abs(normal(rows, 3)) * np.float32(scale)}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-3)
        assert engine.describe()["bucket"] is not None


def test_each_iteration_draws_its_own_numbers(device):
    model = parse(f"""g (float[2] x) => (float[2] y, float[{STEPS},2] all) {CONSTANTS} {{
      y, all = Loop(many, yes, x) <body = b (int64 i, bool go, float[2] v)
          => (bool go, float[2] v, float[2] drawn) {{ drawn = RandomUniformLike(v) }}>
    }}""")
    drawn = opfuse.compile(model, device=device).run(normal(2))["all"]
    assert len(np.unique(drawn)) > 1.99 * STEPS
    assert abs(drawn.mean() - 0.5) < 0.02


def test_reports_name_the_nodes_of_a_body(device):
    model = loop_model("counted")
    report = opfuse.explain(model, node="turned")
    assert {kernel["repeats"] for kernel in report["kernels"]} == {STEPS}
    assert all({"y", "turned"} <= set(kernel["nodes"]) for kernel in report["kernels"])
    assert any(
        "turned" in kernel["nodes"] for kernel in opfuse.profile(model, device=device)["kernels"]
    )
    assert opfuse.compare(model, device=device)["passed"]
