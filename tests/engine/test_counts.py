"""Sizes that data decides share plans."""

import numpy as np
import pytest

import opfuse
from graphs import parse
from harness import assert_same_tensors, run_onnxruntime

RANDOM = np.random.default_rng(0)
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] few = {5},
    int64[2] front = {0, 1}, int64 nought = {0}, int64 step = {1}, float level = {0},
    float[1] overlap = {0.3}, int64[1] all = {9223372036854775807}>"""


def model_of(inputs, outputs, body):
    model = parse(f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}")
    for output in model.graph.output:
        output.ClearField("type")
    return model


def count_plans(model, requests, device, **options):
    engine = opfuse.compile(model, device=device, **options)
    for inputs in requests:
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-4)
    return engine.describe()["plans"]


def normal(*shape, mean=0.0):
    return RANDOM.normal(mean, size=shape).astype(np.float32)


def detector(classes):
    """As torchvision exports it: the best boxes of each class, and then one suppression."""
    each = "".join(
        f"""c{i} = Constant <value_int = {i}> ()  s{i} = Gather <axis = 1> (scores, c{i})
        m{i} = Greater(s{i}, level)  z{i} = NonZero(m{i})  at{i} = Transpose(z{i})
        k{i} = GatherND(s{i}, at{i})  kb{i} = GatherND(boxes, at{i})
        n{i} = Shape(k{i})  most{i} = Min(n{i}, few)
        best{i}, i{i} = TopK(k{i}, most{i})  b{i} = Gather(kb{i}, i{i})
        """
        for i in range(classes)
    )
    return model_of(
        f"float[40,4] boxes, float[40,{classes}] scores",
        "float[] found, float[] certainty",
        f"""{each}
        b = Concat <axis = 0> ({", ".join(f"b{i}" for i in range(classes))})
        s = Concat <axis = 0> ({", ".join(f"best{i}" for i in range(classes))})
        n = Size(s)  none = Equal(n, nought)
        kept = If(none) <then_branch = a () => (int64[?] t) {{ t = Range(nought, nought, step) }},
          else_branch = c () => (int64[?] t) {{
            bb = Unsqueeze(b, zero)  ss = Unsqueeze(s, front)
            rows = NonMaxSuppression(bb, ss, all, overlap)
            column = Gather <axis = 1> (rows, two)  t = Squeeze(column, one) }}>
        found = Gather(b, kept)  certainty = Gather(s, kept)""",
    )


@pytest.mark.parametrize("classes", [2, 90])
def test_a_detector_has_few_plans(device, classes):
    means = [3, -9, *np.linspace(-3, 0, 20)]
    requests = [{"boxes": normal(40, 4), "scores": normal(40, classes, mean=at)} for at in means]
    assert count_plans(detector(classes), requests, device) <= 5


def test_regions_of_any_number_share_a_plan(device):
    model = model_of(
        "float[2,3,8,8] image, float[6,4] boxes, int64[6] owners, bool[6] keep",
        "float[] y",
        """b = Compress <axis = 0> (boxes, keep)  o = Compress <axis = 0> (owners, keep)
        y = RoiAlign <output_height = 2, output_width = 2> (image, b, o)""",
    )
    corners = RANDOM.uniform(0, 4, (6, 2))
    boxes = np.hstack([corners, corners + 3]).astype(np.float32)
    requests = []
    for count in (6, 1, 0, 4):
        keep = RANDOM.permutation(6) < count
        owners = np.where(keep, np.arange(6) % 2, 99)
        requests.append(
            {"image": normal(2, 3, 8, 8), "boxes": boxes, "owners": owners, "keep": keep}
        )
    assert count_plans(model, requests, device) == 1


def test_a_length_with_no_bound_is_read_and_then_has_buckets(device):
    model = model_of(
        "int64[n] durations",
        "float[] y",
        """total = ReduceSum <keepdims = 0> (durations)  frames = Range(nought, total, step)
        size = Size(frames)  limit = Cast <to = 1> (size)  unit = Cast <to = 1> (step)
        times = Range(level, limit, unit)
        ends = CumSum(durations, nought)  column = Unsqueeze(ends, one)
        before = Less(frames, column)  weights = Cast <to = 1> (before)
        y = MatMul(weights, times)""",
    )
    requests = [{"durations": RANDOM.integers(2, 5, size=RANDOM.integers(5, 9))} for _ in range(30)]
    assert count_plans(model, requests, device) == 2


def test_a_count_is_read_where_its_bound_would_cost_much(device):
    model = model_of(
        "float[4096,256] x, bool[4096] keep",
        "float[] y",
        "few_rows = Compress <axis = 0> (x, keep)  t = Transpose(few_rows)"
        " pairs = MatMul(few_rows, t)  again = MatMul(pairs, pairs)  y = MatMul(again, few_rows)",
    )
    engine = opfuse.compile(model, device=device)
    for count in (5, 7, 0, 3):
        inputs = {"x": normal(4096, 256) / 16, "keep": RANDOM.permutation(4096) < count}
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-4)
    assert engine.describe()["bucket"] == "@0.0=2..8"


def test_a_count_that_breaks_a_guard_gets_its_error(device):
    model = model_of(
        "float[8] x, bool[8] keep", "float[] y", "c = Compress(x, keep) y, i = TopK(c, few)"
    )
    engine = opfuse.compile(model, device=device)
    for count in (6, 4, 5):
        inputs = {"x": normal(8), "keep": np.arange(8) < count}
        if count < 5:
            with pytest.raises(opfuse.Error, match="cannot take 5 of 4 elements"):
                engine.run(inputs)
        else:
            assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs))


def test_an_index_beyond_a_count_is_an_error(device):
    model = model_of(
        "float[8] x, bool[8] keep, int64[2] i",
        "float[] y",
        "c = Compress(x, keep) y = Gather(c, i)",
    )
    engine = opfuse.compile(model, device=device)
    inputs = {"x": normal(8), "keep": np.arange(8) < 3}
    with pytest.raises(opfuse.Error, match=r"out of range for an axis of size 3$"):
        engine.run(inputs | {"i": np.array([0, 3])})
    np.testing.assert_array_equal(
        engine.run(inputs | {"i": np.array([-1, 0])})["y"], inputs["x"][[2, 0]]
    )


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((50,), None), ((30, 3), 0), ((2, 25, 3), 1)])
def test_unique_runs_in_one_plan(device, shape, axis, order):
    along = "" if axis is None else f", axis = {axis}"
    model = model_of(
        f"float[{','.join(map(str, shape))}] x",
        "float[] y, int64[] first, int64[] inverse, int64[] counts",
        f"y, first, inverse, counts = Unique <sorted = {order}{along}> (x)",
    )
    requests = [{"x": RANDOM.integers(most, size=shape).astype(np.float32)} for most in (2, 1, 9)]
    assert count_plans(model, requests, device) == 1
    assert not opfuse.explain(model)["host_steps"]


def test_exact_shapes_plans_each_count(device):
    model = model_of("float[9] x", "int64[] y", "y = NonZero(x)")
    requests = [{"x": (np.arange(9) < count).astype(np.float32)} for count in (2, 3, 4)]
    assert count_plans(model, requests, device, exact_shapes=True) == 3


def test_the_same_inputs_give_the_same_bits_whatever_came_before(device):
    model = model_of(
        "float[n] x", "float[] y", "m = Greater(x, level) c = Compress(x, m) y = Softmax(c)"
    )
    requests = [normal(size) for size in (100, 1, 90, 20)]
    first, second = (opfuse.compile(model, device=device) for _ in range(2))
    forward = [first.run(x)["y"].tobytes() for x in requests]
    assert forward == [second.run(x)["y"].tobytes() for x in requests[::-1]][::-1]
