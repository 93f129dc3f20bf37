"""Spelled-out formulas that become one operator, their near misses, and `--opset`."""

import numpy as np
import onnx
import pytest

from graphs import parse, save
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
    ("Softmax", "e = Exp(x) s = ReduceSum(e, middle) y = Div(e, s)"),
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
    "n = Neg(x) a = Softplus(n) b = Tanh(a) y = Mul(x, b)",
    "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) f = Exp(x) s = ReduceSum(f) y = Div(e, s)",
    f"{MEAN} s = Pow(d, two) v = ReduceMean(s, last) r = Sqrt(v) e = Add(r, tiny) y = Div(d, e)",
    "s = Mul(x, x) v = ReduceMean(s, middle) e = Add(v, tiny) r = Sqrt(e) y = Div(x, r)",
]
RAISED = {"raise-formula", "raise-attention", "raise-rotary"}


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
        ("l = Where(mask, p, hidden)", "bool[5,6]"),
        ("l = Where(mask, hidden, p)", "bool[n,2,5,6]"),
    ],
)
def test_attention(opfuse, tmp_path, logits, mask):
    operators = rewrite(opfuse, tmp_path, attention(logits, mask), "--opset", 23).operators
    assert operators["Attention"] == 1
    assert "Softmax" not in operators


@pytest.mark.parametrize(
    "weights", ["w = Softmax(l)", "u = Softmax(l) b = IsNaN(u) w = Where(b, zero, u)"]
)
def test_a_row_that_sees_no_key_keeps_its_result(opfuse, tmp_path, weights):
    mask = np.zeros((3, 1, 5, 6), np.float32)
    mask[1, 0, 2] = -np.inf
    text = attention("l = Add(p, mask)", weights=weights)
    assert rewrite(opfuse, tmp_path, text, "--opset", 23, given={"mask": mask}).operators[
        "Attention"
    ]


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
