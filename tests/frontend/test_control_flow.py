"""Branches, loops, sequences, optionals, function bodies, and sizes that depend on data."""

import numpy as np
import onnx
import pytest

from c_api import Model, run
from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, read_tensors, run_onnxruntime, write_tensors

X = np.array([[1.5, -2, 0], [0, 4, -0.5]], np.float32)

BRANCH = """
g (float[2,3] x) => (float[N,3] y) {
  e = Exp(x)
  total = ReduceSum<keepdims=0>(x)
  zero = Constant<value=float{0}>()
  positive = Greater(total, zero)
  r = If(positive) <then_branch = a () => (float[N,3] t) { t = Concat<axis=0>(e, x) },
                    else_branch = b () => (float[N,3] t) { t = Neg(e) }>
  y = Tanh(r)
}"""

SELECTION = """
g (float[2,3] x) => (float[1,N] y) <int64[1] flat = {-1}> {
  row = Reshape(x, flat)
  r = Relu(row)
  found = NonZero(r)
  picked = Gather(r, found)
  y = Sqrt(picked)
}"""


def counted_loop(count):
    return f"""
g (float[2,3] x) => (float[2,3] y, float[N,2,3] all) <int64 n = {{{count}}}, bool yes = {{1}}> {{
  t = Neg(x)
  y, all = Loop(n, yes, t) <body = b (int64 i, bool go, float[2,3] v)
      => (bool on, float[2,3] next, float[2,3] seen) <float half = {{0.5}}> {{
    on = Identity(go)
    step = Cast<to=1>(i)
    scaled = Mul(v, half)
    next = Sum(scaled, step, x)
    seen = Sin(v)
  }}>
}}"""


# What is known before the model runs, with the operators that `optimize` must remove.
FOLDED = {
    "if_on_rank": (
        """
g (float[B,3] x) => (float[B,3] y) <int64 two = {2}> {
  shape = Shape(x)
  rank = Size(shape)
  matrix = Equal(rank, two)
  r = If(matrix) <then_branch = a () => (float[B,3] u) { t = Exp(x)  u = Softmax(t) },
                  else_branch = b () => (float[B,3] u) { u = Neg(x) }>
  s = Sin(x)
  y = Add(r, s)
}""",
        {"If", "Shape", "Neg"},
    ),
    "counted_loop": (counted_loop(3), {"Loop"}),
    "loop_that_never_runs": (counted_loop(0), {"Loop"}),
    "scan": (
        """
g (float[2,3] x) => (float[2] last, float[2,3] y) <float[2] first = {1, 2}> {
  last, y = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
      scan_output_axes=[-1], scan_output_directions=[1],
      body = b (float[2] total, float[2] column) => (float[2] next, float[2] out) {
    next = Add(total, column)
    out = Mul(next, column)
  }>
}""",
        {"Scan"},
    ),
    "sequence": (
        """
g (float[B,3] x) => (float[B,1,3] y, int64 n) <int64 front = {0}, int64 back = {-1}> {
  columns = SplitToSequence<axis=1>(x)
  last = SequenceAt(columns, back)
  shorter = SequenceErase(columns)
  rotated = SequenceInsert(shorter, last, front)
  mapped = SequenceMap(rotated) <body = b (float[B,1] c) => (float[B,1] d) { d = Exp(c) }>
  y = ConcatFromSequence<axis=-1, new_axis=1>(mapped)
  n = SequenceLength(shorter)
}""",
        {"SplitToSequence", "SequenceAt", "SequenceMap", "ConcatFromSequence", "SequenceLength"},
    ),
    "optional": (
        """
g (float[2,3] x) => (float[2,3] y) {
  maybe = Optional(x)
  has = OptionalHasElement(maybe)
  y = If(has) <then_branch = a () => (float[2,3] u) { t = OptionalGetElement(maybe)  u = Exp(t) },
               else_branch = b () => (float[2,3] u) { u = Neg(x) }>
}""",
        {"If", "Optional", "OptionalGetElement"},
    ),
    "compress_by_constant": (
        """
g (float[B,3] x) => (float[B,2] y) <bool[3] keep = {1, 0, 1}> {
  y = Compress<axis=-1>(x, keep)
}""",
        {"Compress"},
    ),
}

# What only the data decides, with the operator that `optimize` must keep.
KEPT = {
    "branch": (BRANCH, "If"),
    "long_loop": (counted_loop(65), "Loop"),
    "while_loop": (
        """
g (float[2,3] x) => (float[2,3] y, float[N] peaks) <bool yes = {1}, float most = {40}> {
  y, peaks = Loop("", yes, x) <body = b (int64 i, bool go, float[2,3] v)
      => (bool on, float[2,3] next, float peak) {
    next = Add(v, v)
    peak = ReduceMax<keepdims=0>(next)
    on = Less(peak, most)
  }>
}""",
        "Loop",
    ),
    "computed_slice": (
        """
g (float[2,3] x) => (float[N] y) <int64[1] zero = {0}, int64[1] flat = {-1}> {
  row = Reshape(x, flat)
  peak = ReduceMax(row)
  end = Cast<to=7>(peak)
  part = Slice(row, zero, end)
  y = Exp(part)
}""",
        "Slice",
    ),
    "nonzero": (SELECTION, "NonZero"),
    "nothing_found": (
        "g (float[2,3] x) => (int64[2,N] y) { nan = IsNaN(x)  y = NonZero(nan) }",
        "NonZero",
    ),
    "compress": (
        """
g (float[2,3] x) => (float[N] y) <int64[1] flat = {-1}, float zero = {0}> {
  row = Reshape(x, flat)
  keep = Less(row, zero)
  y = Compress(x, keep)
}""",
        "Compress",
    ),
    "unique": (
        """
g (float[2,3] x) => (float[N] y, int64[N] first, int64[6] inverse, int64[N] counts) {
  signs = Sign(x)
  y, first, inverse, counts = Unique<sorted=0>(signs)
}""",
        "Unique",
    ),
    "suppression": (
        """
g (float[2,3] x) => (int64[N,3] y)
    <float[1,3,4] boxes = {0,0,1,1, 0,0.1,1,1.1, 5,5,4,4}, int64[1] most = {2},
     float[1] overlap = {0.5}, float[1] least = {-1}, int64[1] front = {0}> {
  scores = Unsqueeze(x, front)
  y = NonMaxSuppression(boxes, scores, most, overlap, least)
}""",
        "NonMaxSuppression",
    ),
}

MODELS = {name: text for name, (text, _) in (FOLDED | KEPT).items()}


@pytest.mark.parametrize("name", MODELS)
def test_run_matches_onnxruntime(device, tmp_path, name):
    path = save(parse(MODELS[name]), tmp_path)
    for x in [X, -X] if name in KEPT else [X]:
        actual = run(path, {"x": x}, device=device, tune=False)
        assert_same_tensors(actual, run_onnxruntime(path, {"x": x}))


@pytest.mark.parametrize("name", MODELS)
def test_optimize_folds_what_is_known_and_keeps_the_rest(opfuse, tmp_path, name):
    path = save(parse(MODELS[name]), tmp_path)
    optimized = optimize(opfuse, path, tmp_path)
    operators = count_operators(onnx.load(optimized))
    if name in FOLDED:
        assert not FOLDED[name][1] & set(operators)
    else:
        assert operators[KEPT[name][1]] == 1
    for inputs in [{"x": X}, {"x": -X}]:
        assert_same_tensors(run_onnxruntime(optimized, inputs), run_onnxruntime(path, inputs))


@pytest.mark.parametrize("name", ["branch", "while_loop", "nonzero"])
def test_compare_and_explain_follow_random_inputs(opfuse, device, tmp_path, name):
    path = save(parse(MODELS[name]), tmp_path)
    assert opfuse.json("compare", path, "--device", device, "--no-tune")["passed"]
    assert opfuse.json("explain", path)["kernels"]


def test_a_branch_that_is_not_taken_may_be_unsupported(opfuse, tmp_path):
    text = BRANCH.replace("t = Neg(e)", "t = custom.Mystery(e)")
    path = save(parse(text, domains=', "custom" : 1'), tmp_path)
    assert opfuse.run(path, {"x": X}, "--device", "cpu")["y"].shape == (4, 3)
    np.save(tmp_path / "x.npy", -X)
    error = opfuse("run", path, "--input", f"x={tmp_path / 'x.npy'}", status=2).stderr
    assert "(If)" in error
    assert "'Mystery'" in error


def test_an_endless_loop_is_an_error(opfuse, tmp_path):
    text = """
g (float[2] x) => (float[2] y) <bool yes = {1}> {
  y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] v) => (bool go, float[2] v) {}>
}"""
    error = opfuse("run", save(parse(text), tmp_path), status=2).stderr
    assert "more than 10000 iterations" in error


def test_an_input_that_decides_a_shape_is_not_made_up(opfuse, tmp_path):
    text = "g (float[2,3] x, int64[2] target) => (float[A,B] y) { y = Reshape(x, target) }"
    path = save(parse(text), tmp_path)
    assert "'target' decides a shape" in opfuse("run", path, status=2).stderr
    outputs = opfuse.run(path, {"x": X, "target": np.array([-1, 2])})
    assert_same_tensors(outputs, {"y": X.reshape(3, 2)})


def test_a_sequence_output_survives_optimize_and_is_refused_by_run(opfuse, tmp_path):
    text = """
g (float[2,3] x) => (seq(float[2,3]) all, float[2,3] y) <int64 one = {1}> {
  e = Exp(x)
  all = SequenceConstruct(x, e)
  y = SequenceAt(all, one)
}"""
    path = save(parse(text), tmp_path)
    outputs = run_onnxruntime(optimize(opfuse, path, tmp_path), {"x": X})
    np.testing.assert_allclose([*outputs["all"], outputs["y"]], [X, np.exp(X), np.exp(X)], 1e-6)
    assert "a sequence" in opfuse("run", path, status=2).stderr


def test_a_function_body_runs_and_stays_one_node(opfuse, device, tmp_path):
    text = """
g (float[2,3] x, int64[2] label) => (float loss) <float[3] weight = {1, 2, 3}> {
  loss = SoftmaxCrossEntropyLoss(x, label, weight)
}"""
    path = save(parse(text), tmp_path)
    inputs = {"x": X, "label": np.array([2, 0])}
    assert_same_tensors(opfuse.run(path, inputs, "--device", device), run_onnxruntime(path, inputs))
    optimized = onnx.load(optimize(opfuse, path, tmp_path))
    assert count_operators(optimized) == {"SoftmaxCrossEntropyLoss": 1}


@pytest.mark.parametrize("name", ["branch", "nonzero", "computed_slice"])
def test_one_engine_serves_data_that_takes_different_paths(device, tmp_path, name):
    path = save(parse(MODELS[name]), tmp_path)
    # The last inputs decide more slices than an engine keeps plans for.
    inputs = [*np.random.default_rng(0).normal(size=(12, 2, 3)), *(X + i for i in range(20)), X]
    with Model(path, device=device) as model:
        for x in np.array(inputs, np.float32):
            write_tensors(tmp_path, {"x": x})
            model.run(tmp_path, tmp_path)
            assert_same_tensors(read_tensors(tmp_path, "output"), run_onnxruntime(path, {"x": x}))
