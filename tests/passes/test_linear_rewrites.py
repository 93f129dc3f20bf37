"""Linear operations that move through each other in a file, and the near misses."""

import pytest

from graphs import count_operators, parse, save
from rewrites import rewrite, with_weights

NORM = "float[4] G, float[4] H, float[4] M, float[4] V"
CONV = "float[2,4,9,9] x, float[4,4,3,3] W, float[4] B"

# Merged weights of one sign keep an infinity as it is. Others take twice the operations.
POSITIVE_CONV = "float[2,4,9,9] x, float[4,4,3,3] V, float[4] B"

# The rule, the graph, and what is left.
MOVES = {
    "sum of columns": (
        "sum-through-product",
        """(float[n,8] x, float[8,16] V, float[16] B) => (float[n,1] y) <int64[1] a = {1}> {
            p = MatMul(x, V) q = Add(p, B) y = ReduceSum(q, a) }""",
        {"Gemm": 1},
    ),
    "mean of filters": (
        "sum-through-product",
        f"""({POSITIVE_CONV}) => (float[2,1,7,7] y) <int64[1] a = {{1}}> {{
            p = Conv(x, V, B) y = ReduceMean(p, a) }}""",
        {"Conv": 1},
    ),
    "average pooling": (
        "sum-through-product",
        f"""({POSITIVE_CONV}) => (float[2,4,3,3] y) {{ p = Conv(x, V, B)
            y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (p) }}""",
        {"Conv": 1},
    ),
    "norm after": (
        "affine-after-layer",
        f"""({CONV}, {NORM}) => (float[2,4,19,19] y) {{
            p = ConvTranspose <strides = [2, 2]> (x, W, B)
            y = BatchNormalization(p, G, H, M, V) }}""",
        {"ConvTranspose": 1},
    ),
    "norm before": (
        "affine-before-layer",
        f"""({CONV}, {NORM}) => (float[2,4,7,7] y) {{
            p = BatchNormalization(x, G, H, M, V) y = Conv(p, W, B) }}""",
        {"Conv": 1},
    ),
    "scale of columns": (
        "affine-after-layer",
        """(float[5,8] x, float[8,4] W, float[4] B, float[4] V) => (float[5,4] y) {
            p = Gemm(x, W, B) y = Div(p, V) }""",
        {"Gemm": 1},
    ),
    "scale behind a transpose": (
        "scale-through-views",
        """(float[3,5,8] x, float[8,4] W, float[4,1] V) => (float[3,4,5] y) {
            p = MatMul(x, W) t = Transpose <perm = [0, 2, 1]> (p) y = Mul(t, V) }""",
        {"MatMul": 1, "Transpose": 1},
    ),
    "scales of both operands": (
        "merge-operand-scales",
        """(float[3,5,8] a, float[3,8,4] b) => (float[3,5,4] y) <float s = {0.5}> {
            p = Mul(a, s) q = Mul(b, s) y = MatMul(p, q) }""",
        {"Mul": 1, "MatMul": 1},
    ),
    "two matrices": (
        "merge-layers",
        """(float[5,4] x, float[4,16] V, float[16] B, float[16,3] V2) => (float[5,3] y) {
            p = Gemm(x, V, B) y = MatMul(p, V2) }""",
        {"Gemm": 1},
    ),
    "two convolutions": (
        "merge-layers",
        f"""({POSITIVE_CONV}, float[2,4,1,1] V2) => (float[2,2,9,9] y) {{
            p = Conv <pads = [1, 1, 1, 1]> (x, V, B) y = Conv(p, V2) }}""",
        {"Conv": 1},
    ),
    "padding": (
        "pad-into-layer",
        f"""({CONV}) => (float[2,4,8,10] y) <int64[8] pads = {{0,0,1,2,0,0,0,1}}> {{
            p = Pad(x, pads) y = Conv(p, W, B) }}""",
        {"Conv": 1},
    ),
    "axis of size 1": (
        "open-reshape",
        """(float[n,1,4] x) => (float[n,4] y) <int64[1] a = {1}> {
            p = ReduceMax(x, a) y = ReduceMean <keepdims = 0> (p, a) }""",
        {"Squeeze": 1},
    ),
    "falling function": (
        "monotone-after-extreme",
        """(float[5,8] x) => (float[5,1] y) <int64[1] a = {1}, float s = {-2}> {
            p = Mul(x, s) q = Tanh(p) y = ReduceMax(q, a) }""",
        {"ReduceMin": 1, "Mul": 1, "Tanh": 1},
    ),
}

# The graph, which must stay as it is, and the reason that is given, if any.
MISSES = {
    "sum of a result that is kept": (
        """(float[5,8] x, float[8,16] W) => (float[5,1] y, float[5,16] p) <int64[1] a = {1}> {
            p = MatMul(x, W) y = ReduceSum(p, a) }""",
        "",
    ),
    "pooling that skips nothing": (
        f"""({CONV}) => (float[2,4,5,5] y) {{ p = Conv(x, W, B)
            y = AveragePool <kernel_shape = [3, 3]> (p) }}""",
        "",
    ),
    "norm before padding": (
        f"""({CONV}, {NORM}) => (float[2,4,9,9] y) {{
            p = BatchNormalization(x, G, H, M, V) y = Conv <pads = [1, 1, 1, 1]> (p, W, B) }}""",
        "the padding would not be shifted",
    ),
    "scale along the width": (
        f"({CONV}, float[7] S) => (float[2,4,7,7] y) {{ p = Conv(x, W, B) y = Mul(p, S) }}",
        "",
    ),
    "scale of shared weights": (
        f"""({CONV}, float[4,1,1] S) => (float[2,4,5,5] y) {{
            p = Conv(x, W, B) q = Mul(p, S) r = Relu(q) y = Conv(r, W) }}""",
        "the weights are read elsewhere",
    ),
    "softmax over two axes": (
        """(float[n,4,6] x) => (float[n,4,6] y) <int64[3] s = {-1, 4, 6}> {
            p = Flatten(x) q = Softmax(p) y = Reshape(q, s) }""",
        "",
    ),
    "scale of rows behind a transpose": (
        """(float[3,5,8] x, float[8,4] W, float[5] V) => (float[3,4,5] y) {
            p = MatMul(x, W) t = Transpose <perm = [0, 2, 1]> (p) y = Mul(t, V) }""",
        "",
    ),
    "scales that could overflow together": (
        """(float[3,5,8] a, float[3,8,4] b) => (float[3,5,4] y) <float s = {4}> {
            p = Mul(a, s) q = Mul(b, s) y = MatMul(p, q) }""",
        "",
    ),
    "reduction of size 1 that computes": (
        """(float[n,1,4] x) => (float[n,4] y) <int64[1] a = {1}> {
            y = ReduceL1 <keepdims = 0> (x, a) }""",
        "",
    ),
    "bottleneck": (
        """(float[5,16] x, float[16,2] W, float[2,16] U) => (float[5,16] y) {
            p = MatMul(x, W) y = MatMul(p, U) }""",
        "",
    ),
    "padding with ones": (
        f"""({CONV}) => (float[2,4,8,10] y) <int64[8] pads = {{0,0,1,2,0,0,0,1}}, float v = {{1}}>
            {{ p = Pad(x, pads, v) y = Conv(p, W, B) }}""",
        "",
    ),
    "function that does not rise": (
        """(float[5,8] x) => (float[5,1] y) <int64[1] a = {1}> {
            p = Gelu(x) y = ReduceMax(p, a) }""",
        "",
    ),
    "falling function before max pooling": (
        """(float[1,2,8] x) => (float[1,2,4] y) { p = Neg(x)
            y = MaxPool <kernel_shape = [2], strides = [2]> (p) }""",
        "no pooling by the minimum",
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(opfuse, tmp_path, name):
    rule, graph, operators = MOVES[name]
    rewritten = rewrite(opfuse, tmp_path, f"g {graph}")
    assert rewritten.operators == operators
    assert rule in rewritten.rules
    is_exact = rule in ("pad-into-layer", "open-reshape")
    assert (rule in rewrite(opfuse, tmp_path, f"g {graph}", "--strict").rules) == is_exact


@pytest.mark.parametrize("name", MISSES)
def test_near_misses(opfuse, tmp_path, name):
    graph, reason = MISSES[name]
    rewritten = rewrite(opfuse, tmp_path, f"g {graph}")
    assert not rewritten.rules
    assert reason in rewritten.reasons


def test_weights_stay_in_the_range_of_fp16(opfuse, tmp_path):
    graph = """g (float16[5,8] x, float16[8,4] W) => (float16[5,4] y)
        <float16[4] s = {1, 1, 1, 2}> { p = MatMul(x, W) y = Mul(p, s) }"""  # Bits: about 1e-7.
    assert "leave the range" in rewrite(opfuse, tmp_path, graph, tolerance=1e-3).reasons


@pytest.mark.parametrize(("size", "moves"), [(8, False), (256, True)])
def test_a_plan_sums_first_only_where_that_pays(opfuse, tmp_path, size, moves):
    model = parse(f"""g (float[8,32,{size},{size}] x, float[32,32,3,3] W) => (float[8,32,1,1] y) {{
        p = Conv(x, W) y = GlobalAveragePool(p) }}""")
    with_weights(model)
    report = opfuse.json("explain", save(model, tmp_path), "--target", "h100")
    assert ("sum-through-product" in {remark["rule"] for remark in report["rewrites"]}) == moves


@pytest.mark.parametrize(("source", "target", "moves"), [(10, 1, True), (1, 10, False)])
def test_a_sum_passes_only_a_cast_that_does_not_round(opfuse, tmp_path, source, target, moves):
    names = {1: "float", 10: "float16"}
    model = parse(f"""g ({names[source]}[64,64] x, {names[source]}[64,64] W)
        => ({names[target]}[64,1] y) <int64[1] a = {{1}}> {{
        p = MatMul(x, W) c = Cast <to = {target}> (p) y = ReduceSum(c, a) }}""")
    with_weights(model)
    report = opfuse.json("explain", save(model, tmp_path), "--target", "h100")
    assert ("sum-through-product" in {remark["rule"] for remark in report["rewrites"]}) == moves


VIEWS = {
    "merge-views": (
        """(float[n,4,6] x) => (float[n,6,4] y) <int64[4] a = {0,4,2,3}, int64[3] b = {0,6,4}> {
            p = Reshape(x, a) q = Transpose <perm = [0, 2, 3, 1]> (p) y = Reshape(q, b) }""",
        {"Transpose": 1},
    ),
    "slices-as-split": (
        """(float[n,6] x) => (float[n,2] y, float[n,4] z)
            <int64[1] a = {0}, int64[1] b = {2}, int64[1] c = {6}, int64[1] axis = {1}> {
            z = Slice(x, b, c, axis) y = Slice(x, a, b, axis) }""",
        {"Split": 1},
    ),
    "drop-kept-axes": (
        """(float[n,4,6] x) => (float[n,6] y) <int64[1] a = {1}> {
            p = ReduceMax(x, a) y = Squeeze(p, a) }""",
        {"ReduceMax": 1},
    ),
    "unflatten-softmax": (
        """(float[n,4,6] x) => (float[n,4,6] y) <int64[3] s = {-1, 4, 6}, int64[2] t = {-1, 6}> {
            p = Reshape(x, t) q = Softmax(p) y = Reshape(q, s) }""",
        {"Softmax": 1},
    ),
    "flatten-rows": (
        """(float[3,4,6] x, float[6,6] W, float[6] B) => (float[3,4,6] y) {
            a = MatMul(x, W) b = Add(a, B) c = Relu(b) d = MatMul(c, W) e = Add(d, B)
            f = Relu(e) h = MatMul(f, W) y = Add(h, B) }""",
        {"Reshape": 2, "Gemm": 3, "Relu": 2},
    ),
}


@pytest.mark.parametrize("rule", VIEWS)
def test_views_and_their_switch(opfuse, tmp_path, rule):
    graph, operators = VIEWS[rule]
    assert rewrite(opfuse, tmp_path, f"g {graph}").operators == operators
    kept = rewrite(opfuse, tmp_path, f"g {graph}", "--disable-rule", rule).operators
    assert kept == count_operators(parse(f"g {graph}"))
