"""`optimize --opset` on each operator whose form or meaning has changed."""

import numpy as np
import onnx
import pytest

from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime

X = normal(2, 4, 5, 6)
CONSTANTS = """
    float[4] mixed = {1, 1, 0.6, 1.5}, float[4] twice = {1, 1, 2, 2}, float[0] none = {},
    float[2] pair = {2, -3}, int64[4] sizes = {2, 4, 7, 4}, int64[1] first = {0},
    int64[2] index = {1, 0}, int64[4] column = {2, 1, 1, 1}, int64[4] grid = {2, 10, 6, 2},
    float[2,4] boxes = {0, 1, 3, 4, 1, 0, 5, 3}, int64[4] signal = {30, 4, 2, 1},
    int64[1] six = {6}, float[4] barely = {1, 1, 0.6, 1.05}"""
SCAN_BODY = "b (float[5,6] s, float[5,6] v) => (float[5,6] t, float[5,6] o)"

# The model's opset, the first opset that changes it, the rank of y, and the nodes.
CASES = {
    "batch_norm_per_position": (
        7,
        9,
        4,
        """m = ReduceMax <axes = [0], keepdims = 0> (x)  v = Exp(m)
        y = BatchNormalization <spatial = 0> (x, m, v, m, v)""",
    ),
    "scan_batches": (
        8,
        9,
        4,
        f"""s0 = ReduceMax <axes = [1], keepdims = 0> (x)
        last, y = Scan <num_scan_inputs = 1, directions = [1], body = {SCAN_BODY}
            {{ t = Add(s, v)  o = Softmax <axis = 0> (t) }}> ("", s0, x)""",
    ),
    "upsample": (7, 9, 4, "y = Upsample <scales = [1.0, 1.0, 1.5, 2.0]> (x)"),
    "upsample_linear": (9, 11, 4, 'y = Upsample <mode = "linear"> (x, twice)'),
    "top_k": (9, 10, 4, "y, i = TopK <k = 2, axis = 1> (x)"),
    "slice": (9, 10, 4, "y = Slice <starts = [1, 0], ends = [2, -1]> (x)"),
    "dropout": (9, 12, 4, "y, mask = Dropout <ratio = 0.3> (x)"),
    "resize_both_ways": (10, 11, 4, "y = Resize(x, mixed)"),
    "resize_computed": (10, 11, 4, "k = Abs(mixed)  y = Resize(x, k)"),
    "resize_to_sizes": (11, 13, 4, "y = Resize(x, none, none, sizes)"),
    "resize_tensorflow": (
        11,
        13,
        4,
        """y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn",
            nearest_mode = "floor"> (x, none, none, sizes)""",
    ),
    "scatter": (
        10,
        11,
        4,
        "i = Reshape(index, column)  u = Reshape(pair, column) y = Scatter(x, i, u)",
    ),
    "clip_half": (
        10,
        11,
        4,
        "h = Cast <to = 10> (x)  c = Clip <max = 0.5> (h)  y = Cast <to = 1> (c)",
    ),
    "pad_edge": (10, 11, 4, 'y = Pad <mode = "edge", pads = [0, 0, 1, 0, 0, 0, 0, 2]> (x)'),
    "hardmax": (11, 13, 4, "y = Hardmax <axis = -2> (x)"),
    "softmax_of_unit_axes": (11, 13, 4, "p = GlobalMaxPool(x)  y = Softmax(p)"),
    "squeeze": (11, 13, 2, "p = GlobalMaxPool(x)  y = Squeeze <axes = [2, 3]> (p)"),
    "split": (11, 13, 4, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
    "split_evenly": (13, 18, 4, "a, y = Split <axis = 1> (x)"),
    "reduce_all": (13, 18, 4, "y = ReduceL2(x)"),
    "roi_align": (
        10,
        16,
        4,
        "y = RoiAlign <output_height = 2, output_width = 2, sampling_ratio = 2> (x, boxes, index)",
    ),
    "dft": (17, 20, 4, "s = Reshape(x, signal)  y = DFT(s)"),
    "grid_sample": (16, 20, 4, 'g = Reshape(x, grid)  y = GridSample <mode = "bicubic"> (x, g)'),
    "group_norm": (18, 21, 4, "y = GroupNormalization <num_groups = 2> (x, pair, pair)"),
    "early_layer_norm": (
        14,
        17,
        4,
        "s = Gather(twice, first) w = Expand(s, six)  y = LayerNormalization(x, w)",
    ),
    "in_a_branch": (
        11,
        13,
        4,
        """m = ReduceMax <keepdims = 0> (x)  c = Cast <to = 9> (m)
        y = If(c) <then_branch = t () => (float[?,?,?,?] a) { a = LogSoftmax <axis = 2> (x) },
                   else_branch = e () => (float[?,?,?,?] b) { b = Neg(x) }>""",
    ),
}


def model_of(opset, rank, nodes):
    output = ",".join("?" * rank)
    return parse(f"g (float[n,4,5,6] x) => (float[{output}] y) <{CONSTANTS}> {{ {nodes} }}", opset)


@pytest.mark.parametrize("is_far", [False, True], ids=["one_step", "opset_21"])
@pytest.mark.parametrize("name", CASES)
def test_results_stay(opfuse, tmp_path, name, is_far):
    opset, changed, rank, nodes = CASES[name]
    path = save(model_of(opset, rank, nodes), tmp_path)
    expected = run_onnxruntime(path, {"x": X})
    upgraded = optimize(opfuse, path, tmp_path, "--opset", 21 if is_far else changed)
    assert_same_tensors(run_onnxruntime(upgraded, {"x": X}), expected)
    assert_same_tensors(opfuse.run(upgraded, {"x": X}, "--device", "cpu"), expected)


def test_an_opset_that_does_not_run(opfuse, tmp_path):
    text = """g (float[2,4,5,6] x) => (float[2,4,5,6] y) <float[6] b = {1, 1, 2, 2, 0, 3}> {
        a = Add <broadcast = 1> (x, b)  y = Clip <min = 1.0> (a) }"""
    upgraded = optimize(opfuse, save(parse(text, 6), tmp_path), tmp_path, "--opset", 18)
    expected = np.maximum(X + np.float32([1, 1, 2, 2, 0, 3]), 1)
    assert_same_tensors(run_onnxruntime(upgraded, {"x": X}), {"y": expected})


@pytest.mark.parametrize(
    ("opset", "nodes", "operators"),
    [
        (10, "k = Abs(twice)  y = Resize(x, k)", {"Resize": 1}),
        (18, "y = GroupNormalization <num_groups = 2> (x, pair, pair)", {"GroupNormalization": 1}),
        (11, "y = Softmax <axis = 3> (x)", {"Softmax": 1}),
    ],
)
def test_no_scaffolding_is_left(opfuse, tmp_path, opset, nodes, operators):
    upgraded = optimize(opfuse, save(model_of(opset, 4, nodes), tmp_path), tmp_path, "--opset", 23)
    assert count_operators(onnx.load(upgraded)) == operators


@pytest.mark.parametrize(
    ("opset", "nodes", "cause"),
    [
        (9, "y, m, v, a, b = BatchNormalization(x, twice, twice, twice, twice)", "training"),
        (9, "i = Cast <to = 6> (x)  e = Erf(i)  y = Cast <to = 1> (e)", "no longer takes i32"),
        (10, "y = Resize(x, barely)", "too near 1"),
        (9, "y = ImageScaler(x)", "has no operator 'ImageScaler'"),
    ],
)
def test_what_has_no_newer_form_is_named(opfuse, tmp_path, opset, nodes, cause):
    path = save(model_of(opset, 4, nodes), tmp_path)
    done = opfuse("optimize", path, "-o", tmp_path / "new.onnx", "--opset", 23, status=2)
    assert "cannot be upgraded to opset 23" in done.stderr
    assert cause in done.stderr
