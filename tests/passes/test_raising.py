"""Spelled-out formulas that become one operator, their near misses, and `--opset`."""

import numpy as np
import onnx
import pytest

from graphs import count_operators, optimize, parse, save
from rewrites import rewrite

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float six = {6}, float zero = {0}, float root = {1.4142135}, float inverse = {0.70710678},
    float k = {0.7978846}, float c = {0.044715}, float tiny = {0.001}, float near = {0.71},
    int64[1] last = {-1}, int64[1] middle = {1}>"""
MEAN = "m = ReduceMean(x, last) d = Sub(x, m)"
SQUARES = "s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, tiny) r = Sqrt(e)"

FORMULAS = [
    ("Gelu", "a = Div(x, root) b = Erf(a) d = Add(b, one) e = Mul(x, d) y = Mul(e, half)"),
    ("Gelu", "a = Mul(inverse, x) b = Erf(a) h = Mul(half, x) d = Mul(h, b) y = Add(h, d)"),
    (
        "Gelu",
        """a = Mul(x, x) b = Mul(a, c) d = Add(one, b) e = Mul(x, k) f = Mul(e, d) t = Tanh(f)
           u = Add(t, one) v = Mul(u, half) y = Mul(v, x)""",
    ),
    ("HardSwish", "a = Add(x, three) b = Clip(a, zero, six) d = Mul(x, b) y = Div(d, six)"),
    ("HardSwish", "a = HardSigmoid <alpha = 0.16666667> (x) y = Mul(a, x)"),
    ("Mish", "a = Softplus(x) b = Tanh(a) y = Mul(x, b)"),
    ("Mish", "e = Exp(x) f = Add(one, e) a = Log(f) b = Tanh(a) y = Mul(b, x)"),
    (
        "Softmax",
        """m = ReduceMax(x, middle) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, middle)
           y = Div(e, s)""",
    ),
    (
        "Softmax",
        """m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last)
           r = Reciprocal(s) y = Mul(r, e)""",
    ),
    ("LayerNormalization", f"{MEAN} {SQUARES} n = Div(d, r) g = Mul(n, G) y = Add(g, B)"),
    ("LayerNormalization", f"{MEAN} {SQUARES} g = Div(G, r) y = Mul(d, g)"),
    (
        "RMSNormalization",
        """s = Mul(x, x) v = ReduceMean(s, last) e = Add(tiny, v) r = Sqrt(e) i = Reciprocal(r)
           n = Mul(x, i) y = Mul(G, n)""",
    ),
]
NEAR_MISSES = [
    "a = Mul(x, near) b = Erf(a) d = Add(b, one) e = Mul(x, d) y = Mul(e, half)",
    "a = HardSigmoid(x) y = Mul(a, x)",
    "e = Exp(x) s = ReduceSum(e, middle) y = Div(e, s)",
    "n = Neg(x) a = Softplus(n) b = Tanh(a) y = Mul(x, b)",
    "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) f = Exp(x) s = ReduceSum(f) y = Div(e, s)",
    f"{MEAN} s = Pow(d, two) v = ReduceMean(s, last) r = Sqrt(v) e = Add(r, tiny) y = Div(d, e)",
    "s = Mul(x, x) v = ReduceMean(s, middle) e = Add(v, tiny) r = Sqrt(e) y = Div(x, r)",
]
RAISED = {"raise-formula", "raise-attention", "raise-rotary"}
GUARDED = "u = Softmax(l) b = IsNaN(u) w = Where(b, zero, u)"


def formula(nodes):
    ports = "(float[n,4,8] x, float[8] G, float[8] B) => (float[n,4,8] y)"
    return f"g {ports} {CONSTANTS} {{ {nodes} }}"


@pytest.mark.parametrize(("operator", "nodes"), FORMULAS)
def test_formulas(opfuse, tmp_path, operator, nodes):
    assert rewrite(opfuse, tmp_path, formula(nodes), "--opset", 23).operators == {operator: 1}
    assert not rewrite(opfuse, tmp_path, formula(nodes), "--opset", 23, "--strict").rules & RAISED


@pytest.mark.parametrize("nodes", NEAR_MISSES)
def test_near_misses(opfuse, tmp_path, nodes):
    assert not rewrite(opfuse, tmp_path, formula(nodes), "--opset", 23).rules & RAISED


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)",
        "a = Add(x, three) b = Clip(a, zero, six) d = Mul(x, b) y = Div(d, six)",
        "e = Exp(x) f = Add(one, e) a = Log(f) b = Tanh(a) y = Mul(b, x)",
    ],
)
def test_fp64_activations_stay_in_a_form_that_loads(opfuse, tmp_path, nodes):
    text = formula(nodes).replace("float", "double")
    assert not rewrite(opfuse, tmp_path, text, "--opset", 23).rules & RAISED


@pytest.mark.parametrize(("opset", "raised"), [(21, False), (22, True)])
def test_a_bf16_activation_waits_for_the_opset_that_has_its_type(opfuse, tmp_path, opset, raised):
    text = """g (bfloat16[8] x) => (bfloat16[8] y)
        <bfloat16 three = {16448}, bfloat16 six = {16576}, bfloat16 zero = {0}>  # As bits.
        { a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six) }"""
    optimized = optimize(opfuse, save(parse(text, opset, 10), tmp_path), tmp_path)
    assert ("HardSigmoid" in count_operators(onnx.load(optimized))) == raised


def test_an_old_opset_is_given_as_the_reason(opfuse, tmp_path):
    rewritten = rewrite(opfuse, tmp_path, formula(FORMULAS[0][1]), opset=18)
    assert "Gelu" not in rewritten.operators
    assert "needs --opset 20" in rewritten.reasons


def attention(logits, mask="float[n,1,5,6]", weights="w = Softmax(l)"):
    return f"""g (float[n,2,5,8] q, float[n,2,6,8] k, float[n,2,6,4] v, {mask} mask)
        => (float[n,2,5,4] y) <float scale = {{0.25}}, float hidden = {{-inf}}, float zero = {{0}}>
        {{ t = Transpose <perm = [0, 1, 3, 2]> (k) p = MatMul(q, t) {logits} {weights}
           y = MatMul(w, v) }}"""


@pytest.mark.parametrize(
    ("logits", "mask"),
    [
        ("l = Mul(p, scale)", "float[6]"),
        ("s = Div(p, scale) l = Add(mask, s)", "float[n,1,1,6]"),
        ("a = Where(mask, zero, hidden) l = Add(p, a)", "bool[5,6]"),
        ("a = Where(mask, hidden, zero) l = Add(p, a)", "bool[n,2,5,6]"),
    ],
)
def test_attention(opfuse, tmp_path, logits, mask):
    operators = rewrite(opfuse, tmp_path, attention(logits, mask), "--opset", 23).operators
    assert operators["Attention"] == 1
    assert "Softmax" not in operators


@pytest.mark.parametrize("weights", ["w = Softmax(l)", GUARDED])
def test_a_row_that_sees_no_key_keeps_its_result(opfuse, tmp_path, weights):
    mask = np.zeros((3, 1, 5, 6), np.float32)
    mask[1, 0, 2] = -np.inf
    text = attention("l = Add(p, mask)", weights=weights)
    assert rewrite(opfuse, tmp_path, text, "--opset", 23, given={"mask": mask}).operators[
        "Attention"
    ]


def spoiled(shape, *places):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    for place, number in places:
        array[place] = number
    return array


def test_the_nan_guard_survives_masks_that_overflow(opfuse, tmp_path):
    mask = np.zeros((3, 1, 5, 6), np.float32)
    mask[1, 0, 2] = np.finfo(np.float32).min
    text = attention("twice = Add(mask, mask) l = Add(p, twice)", weights=GUARDED)
    assert (
        "Attention"
        in rewrite(opfuse, tmp_path, text, "--opset", 23, given={"mask": mask}).operators
    )


@pytest.mark.parametrize("merged", [False, True])
def test_the_nan_guard_zeroes_weights_but_not_values(opfuse, tmp_path, merged):
    """With two heads of keys and values for four of queries."""
    order = "0, 2, 1, 3" if merged else "0, 1, 2, 3"
    queries, keys = ("2,5,4,3", "2,6,2,3") if merged else ("2,4,5,3", "2,2,6,3")
    repeated = " ".join(
        f"""{x}1 = Transpose <perm = [{order}]> ({x}) {x}2 = Unsqueeze({x}1, axis)
            {x}3 = Expand({x}2, spread) {x}4 = Reshape({x}3, joined)"""
        for x in "kv"
    )
    text = f"""g (float[{queries}] q, float[{keys}] k, float[{keys}] v) => (float[2,4,5,3] y)
        <float zero = {{0}}, int64[1] axis = {{2}}, int64[5] spread = {{2,2,2,6,3}},
         int64[4] joined = {{2,4,6,3}}> {{ q1 = Transpose <perm = [{order}]> (q) {repeated}
        t = Transpose <perm = [0, 1, 3, 2]> (k4) l = MatMul(q1, t) {GUARDED} y = MatMul(w, v4) }}"""
    query_shape, key_shape = ([int(size) for size in s.split(",")] for s in (queries, keys))
    given = {
        "q": spoiled(query_shape, ((0, 2, 2, 0), np.nan), ((0, 1, 1, 1), np.nan)),
        "k": spoiled(key_shape, ((1, 0, 0, 0), np.nan)),
        "v": spoiled(key_shape, ((0, 1, 1, 2), np.nan), ((1, 0, 0, 1), np.inf)),
    }
    rewritten = rewrite(opfuse, tmp_path, text, "--opset", 23, given=given)
    (node,) = (node for node in rewritten.model.graph.node if node.op_type == "Attention")
    assert any(attribute.name == "kv_num_heads" for attribute in node.attribute) == merged
    assert "Expand" not in rewritten.operators


def test_a_score_that_where_hides_stays_hidden(opfuse, tmp_path):
    given = {"k": spoiled((3, 2, 6, 8), ((0, 0, 5, 0), np.nan)), "mask": np.arange(6) < 5}
    text = attention("l = Where(mask, p, hidden)", "bool[6]")
    assert "hidden score" in rewrite(opfuse, tmp_path, text, "--opset", 23, given=given).reasons


def test_queries_without_keys_give_zeros(opfuse, tmp_path):
    text = attention("l = Add(p, mask)").replace(",6", ",t")
    shapes = {"k": (3, 2, 0, 8), "v": (3, 2, 0, 4), "mask": (3, 1, 5, 0)}
    given = {name: spoiled(shape) for name, shape in shapes.items()}
    assert "no keys" in rewrite(opfuse, tmp_path, text, "--opset", 23, given=given).reasons


@pytest.mark.parametrize(
    ("logits", "weights"),
    [("l = Mul(p, mask)", "w = Softmax(l)"), ("l = Add(p, mask)", "w = Softmax <axis = 2> (l)")],
)
def test_what_is_nearly_attention(opfuse, tmp_path, logits, weights):
    text = attention(logits, weights=weights)
    assert not rewrite(opfuse, tmp_path, text, "--opset", 23).rules & RAISED


@pytest.mark.parametrize(("second_half", "raised"), [("angles", True), ("other", False)])
def test_rotary_embedding(opfuse, tmp_path, second_half, raised):
    text = f"""g (float[n,2,5,8] x, float[5,4] angles, float[5,4] other) => (float[n,2,5,8] y) {{
        both = Concat <axis = 1> (angles, {second_half}) cos = Cos(both) sin = Sin(both)
        low, high = Split <axis = 3, num_outputs = 2> (x) negated = Neg(high)
        turned = Concat <axis = -1> (negated, low) a = Mul(sin, turned) b = Mul(x, cos)
        y = Add(a, b) }}"""
    assert ("RotaryEmbedding" in rewrite(opfuse, tmp_path, text, "--opset", 23).operators) == raised


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Upsample(x, twice)"),
        (9, 'y = Upsample <mode = "linear"> (x, twice)'),
        (10, "y = Resize(x, twice)"),
        (10, "y = Resize(x, less)"),
        (9, "a = Slice <starts = [1], ends = [3], axes = [2]> (x) y = Clip <min = 0.0> (a)"),
        (10, "a = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 2.0> (x) y = Dropout(a)"),
        (11, "a = Softmax(x) y = LogSoftmax <axis = -2> (a)"),
        (11, "a = Unsqueeze <axes = [0]> (x) y = ReduceSum <axes = [1], keepdims = 0> (a)"),
        (13, "a, b = Split <axis = 1> (x) c = Sub(a, b) y = ReduceMean <axes = [2]> (c)"),
    ],
)
def test_upgrading_keeps_the_results(opfuse, tmp_path, opset, nodes):
    text = f"""g (float[n,2,5,7] x) => (float[?,?,?,?] y)
        <float[4] twice = {{1, 1, 2, 3}}, float[4] less = {{1, 1, 0.6, 0.75}}> {{ {nodes} }}"""
    model = rewrite(opfuse, tmp_path, text, "--opset", 23, opset=opset, ir_version=6).model
    assert (model.opset_import[0].version, model.ir_version) == (23, 11)


def test_upgrading_keeps_metadata_and_unknown_operators(opfuse, tmp_path):
    model = parse(
        "g (float[2] x) => (float[2] y) { [own] a = my.Op <n = 3> (x) [top] y = Relu(a) }",
        13,
        domains=', "my": 2',
    )
    model.doc_string = "kept"
    model.metadata_props.add(key="author", value="test")
    model.graph.node[1].metadata_props.add(key="layer", value="1")
    opfuse("optimize", save(model, tmp_path), "-o", tmp_path / "new.onnx", "--opset", 21)
    upgraded = onnx.load(tmp_path / "new.onnx")
    model.opset_import[0].version, model.ir_version = 21, 10
    assert onnx.printer.to_text(upgraded) == onnx.printer.to_text(model)
    assert upgraded.graph.node[1].metadata_props == model.graph.node[1].metadata_props


@pytest.mark.parametrize("opset", [17, 999])
def test_an_opset_out_of_range(opfuse, tmp_path, opset):
    path = save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path)
    done = opfuse("optimize", path, "-o", tmp_path / "new.onnx", "--opset", opset, status=2)
    assert "the model has opset 18" in done.stderr
    assert not (tmp_path / "new.onnx").exists()


def test_an_identity_on_sizes_that_the_data_decides_is_dropped(opfuse, tmp_path):
    text = """g (float[6] x) => (float[1, n] y) {
        found = NonZero(x)  same = Identity(found)  y = Cast <to = 1> (same) }"""
    assert rewrite(opfuse, tmp_path, text).operators == {"NonZero": 1, "Cast": 1}
