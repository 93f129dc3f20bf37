"""One plan serves a bucket of sizes, and its padding reaches no result."""

import itertools
import re

import numpy as np
import pytest

import opfuse
from counted import counted, counted_inputs
from exports import tiny_model
from graphs import parse
from harness import assert_same_tensors, run_onnxruntime

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1},
    int64[1] end = {9223372036854775807}, int64[1] back = {-3}, int64[2] pairs = {-1, 2},
    int64[2] rows = {2, -1}, int64[4] pads = {1, 2, 2, 1}, float fill = {7},
    int64[1] far = {-999}, int64 down = {0}, int64[2] image = {1, 1},
    float[2,1,3,3] kernel = {1,2,3,4,5,6,7,8,9,-1,2,-3,4,-5,6,-7,8,-9},
    float[1,1,2,2] tile = {1,2,3,4}, int64[2] first_two = {0, 1}>"""
IMAGE = "i = Unsqueeze(x, first_two)"
BODIES = {
    "sum": "e = Exp(x) y = ReduceSum(e)",
    "mean": "e = Cos(x) y = ReduceMean(e, one)",
    "extremes": "e = Exp(x) a = ReduceMin(e, zero) g = Neg(e) b = ReduceMax(g) y = Add(a, b)",
    "product": "y = ReduceProd(x, one)",
    "arg max": "e = Exp(x) g = Neg(e) y = ArgMax <axis = 1> (g)",
    "softmax": "y = Softmax <axis = 0> (x)",
    "log softmax": "y = LogSoftmax(x)",
    "contraction": "r = Reciprocal(x) t = Transpose(r) y = MatMul(r, t)",
    "weights of a softmax": "p = Softmax(x) r = Reciprocal(x) t = Transpose(r) y = MatMul(p, t)",
    "flattened": "y = Reshape(x, last)",
    "flattened and summed": "f = Reshape(x, last) e = Exp(f) y = ReduceSum(e)",
    "flattened and sliced": "f = Reshape(x, last) y = Slice(f, one, back, zero)",
    "regrouped": "c = Concat <axis = 1> (x, x) y = Reshape(c, rows)",
    "in pairs": "c = Concat <axis = 0> (x, x) y = Reshape(c, pairs)",
    "the last rows": "y = Slice(x, last, end, zero)",
    "reversed": "y = Slice(x, last, far, one, last)",
    "the last column": "y = Gather <axis = 1> (x, last)",
    "joined": "e = Exp(x) s = ReduceSum(e, zero) y = Concat <axis = 0> (s, e, s, x)",
    "padded": "y = Pad(x, pads, fill)",
    "reflected": 'y = Pad <mode = "edge"> (x, pads)',
    "tiled": "s = Shape(x) f = Cast <to = 1> (s) m = ReduceSum(f) y = Mul(x, m)",
    "triangle": "y = Trilu(x)",
    "convolved": f"{IMAGE} e = Exp(i) y = Conv <pads = [1, 0, 2, 2], strides = [2, 1]> (e, kernel)",
    "transposed": f"{IMAGE} e = Exp(i) y = ConvTranspose <strides = [2, 1]> (e, tile)",
    "max pool": f"{IMAGE} y = MaxPool <kernel_shape = [3, 2], pads = [1, 1, 1, 1]> (i)",
    "running sum": "y = CumSum(x, down)",
    "best of each column": "y, i = TopK <axis = 0> (x, one)",
    "sorted": "s = Shape <start = 1> (x) y, i = TopK <largest = 0> (x, s)",
    "scattered": "i = ArgMax <axis = 0> (x) u = ReduceSum(x, zero) y = ScatterElements(x, i, u)",
    "rows added": "i = ArgMax <axis = 1> (x) z = Mul(i, zero)"
    ' y = ScatterND <reduction = "add"> (x, z, x)',
    "many joined": "e = Exp(x) y = Concat <axis = 1> (x, e, x, e, e, x)",
    "average pool": f"{IMAGE} e = Exp(i)"
    " y = AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1]> (e)",
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def model_of(body, inputs="float[n,m] x"):
    model = parse(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {body} }}")
    model.graph.output[0].ClearField("type")
    return model


def assert_as_onnxruntime(engine, model, inputs):
    assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 1e-4)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_padding_reaches_no_result(device, body):
    model = model_of(body)
    engine = opfuse.compile(model, device=device)
    # A large run first leaves its elements where the padding of the others is.
    for shape in [(8, 8), (3, 5), (7, 3), (8, 4)]:
        assert_as_onnxruntime(engine, model, {"x": normal(*shape)})
        assert engine.describe()["bucket"] is not None
    assert engine.describe()["plans"] < 4


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_padding_of_counts_reaches_no_result(device, body):
    model = model_of(body)
    padded, exact = (
        opfuse.compile(counted(model), device=device, exact_shapes=on) for on in (False, True)
    )
    for shape in [(8, 8), (3, 5), (7, 3), (8, 4), (1, 4), (4, 1), (1, 1), (0, 4), (4, 0), (0, 0)]:
        inputs = counted_inputs(model, {"x": normal(*shape)}, lambda _: 8)
        try:
            expected = exact.run(inputs)
        except opfuse.Error as error:
            assert min(shape) < 2
            with pytest.raises(opfuse.Error, match=re.escape(str(error))):
                padded.run(inputs)
            continue
        assert_same_tensors(padded.run(inputs), expected, 1e-4, 1e-4)
        assert min(shape) < 2 or padded.describe()["plans"] == 1


def test_an_output_that_begins_with_an_input_overwrites_no_other(device):
    model = parse("""g (float[2,n] x) => (float[4,n] y, float[2,n] z) {
        e = Exp(x)  y = Concat <axis = 0> (x, e)  z = Neg(x) }""")
    assert_as_onnxruntime(opfuse.compile(model, device=device), model, {"x": normal(2, 30)})


def test_sizes_of_0_and_1_are_no_symbols(device):
    model = model_of("t = Transpose(z) y = Add(x, t)", "float[n,m] x, float[k,n] z")
    engine = opfuse.compile(model, device=device)
    for n, m, k in [(3, 5, 5), (3, 5, 1), (3, 1, 4), (0, 5, 5), (1, 6, 6), (4, 4, 4), (2, 7, 7)]:
        assert_as_onnxruntime(engine, model, {"x": normal(n, m), "z": normal(k, n)})
    assert engine.describe()["bucket"] is not None
    with pytest.raises(opfuse.Error, match="do not broadcast"):
        engine.run({"x": normal(3, 5), "z": normal(6, 3)})


def test_a_size_that_fails_a_guard_gets_its_error(device):
    model = model_of("y = Reshape(x, pairs)", "float[n] x")
    engine = opfuse.compile(model, device=device)
    assert_as_onnxruntime(engine, model, {"x": normal(6)})
    assert engine.describe()["bucket"] == "n=2..8"
    with pytest.raises(opfuse.Error, match=r"cannot reshape f32\[5\]"):
        engine.run({"x": normal(5)})


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "tf_half_pixel_for_nn"])
def test_a_resize_copies_an_axis_that_keeps_its_size(device, mode):
    model = parse(
        f"""g (float[1,1,n,m] x, float[1,1,k,4] like) => (float[1,1,?,4] y)
        <float[0] no = {{}}, int64[1] first = {{1}}, int64[1] end = {{99}}, int64[1] h = {{2}}> {{
        fewer = Slice(like, first, end, h)  sizes = Shape(fewer)
        y = Resize <mode = "linear", coordinate_transformation_mode = "{mode}"> (x, no, no, sizes)
        }}""",
        opset=11,
    )
    padded, exact = (opfuse.compile(model, device=device, exact_shapes=on) for on in (False, True))
    for n, m, k in [(3, 4, 4), (3, 5, 2), (5, 4, 7), (3, 5, 7)]:
        inputs = {"x": normal(1, 1, n, m), "like": normal(1, 1, k, 4)}
        assert_same_tensors(padded.run(inputs), exact.run(inputs))
    assert padded.describe()["bucket"] is not None


def test_an_index_into_the_padding_is_an_error(device):
    model = model_of("y = Gather(x, i)", "float[n] x, int64[k] i")
    engine = opfuse.compile(model, device=device)
    assert_as_onnxruntime(engine, model, {"x": normal(5), "i": np.array([4, -5, -1])})
    for index in (5, -6):
        with pytest.raises(opfuse.Error, match=r"out of range for an axis of size 5$"):
            engine.run({"x": normal(5), "i": np.array([0, index, 1])})


def test_the_same_inputs_give_the_same_bits_whatever_came_before(device):
    model = model_of(BODIES["weights of a softmax"])
    shapes = [(20, 30), (31, 9), (3, 100)]
    results = []
    for order in itertools.permutations(shapes):
        engine = opfuse.compile(model, device=device)
        results.append({shape: engine.run(normal(*shape))["y"].tobytes() for shape in order})
    assert all(result == results[0] for result in results)


def test_the_compiled_shape_and_exact_shapes_are_not_padded(device):
    model = model_of(BODIES["softmax"])
    engine = opfuse.compile(model, normal(3, 5), device=device)
    for shape, bucket in [((3, 6), "m=2..8 n=2..8"), ((3, 5), None)]:
        engine.run(normal(*shape))
        assert engine.describe()["bucket"] == bucket
    engine = opfuse.compile(model, device=device, exact_shapes=True)
    engine.run(normal(3, 6))
    assert engine.describe()["bucket"] is None


def test_a_range_caps_its_buckets(device):
    engine = opfuse.compile(
        model_of(BODIES["softmax"]), device=device, dim={"n": (3, 4, 6), "m": 2}
    )
    engine.run(normal(5, 2))
    assert engine.describe()["bucket"] == "n=3..6"
    with pytest.raises(opfuse.Error, match="outside its range"):
        engine.run(normal(7, 2))


def test_explain_lists_buckets_that_cover_the_ranges():
    report = opfuse.explain(model_of("y = Reshape(x, pairs)", "float[n] x"), dim={"n": (2, 8, 40)})
    assert report["ranges"] == {"n": [2, 8, 40]}
    assert [bucket["sizes"] for bucket in report["buckets"]] == ["n=2..8", "n=9..32", "n=33..40"]
    assert all("n == 2*div(n,2)" in bucket["guards"] for bucket in report["buckets"])


@pytest.mark.gpu
def test_no_run_within_the_ranges_plans_or_compiles():
    model = model_of(BODIES["weights of a softmax"])
    engine = opfuse.compile(model, device="cuda", dim={"n": (2, 4, 40), "m": (2, 4, 40)})
    before = engine.describe()
    for shape in [(2, 40), (33, 33), (9, 8), (40, 3)]:
        assert_as_onnxruntime(engine, model, {"x": normal(*shape)})
    after = engine.describe()
    assert (after["plans"], after["loaded_kernels"]) == (before["plans"], before["loaded_kernels"])


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["bert_base", "gpt2", "llama_135m"])
def test_a_transformer_is_padded_and_keeps_its_kernels(device, name, exporter):
    path = tiny_model(name, exporter, dynamic=True)
    rng = np.random.default_rng(0)
    inputs = {"input_ids": rng.integers(1000, size=(3, 27))}
    if name == "bert_base":
        inputs["attention_mask"] = (np.arange(27) < np.array([[27], [20], [1]])).astype(np.int64)
    kernels = []
    for exact in (False, True):
        engine = opfuse.compile(path, device=device, exact_shapes=exact)
        assert_as_onnxruntime(engine, path, inputs)
        assert (engine.describe()["bucket"] is None) == exact
        kernels.append(engine.describe()["kernels"])
    assert kernels[0] <= kernels[1] + 3


@pytest.mark.gpu
def test_without_a_warm_up_a_bucket_loads_when_it_first_runs(tmp_path):
    model = parse("g (float[n,64] x) => (float[n,64] y) { y = Softmax(x) }")
    opfuse.write_plan(model, tmp_path / "plan", device="cuda", dim={"n": (1, 8, 4096)})
    warm, cold = (opfuse.compile(tmp_path / "plan", warm_up=on) for on in (True, False))
    assert cold.describe()["plans"] == 1 < warm.describe()["plans"]
    x = normal(777, 64)
    np.testing.assert_array_equal(cold.run(x)["y"], warm.run(x)["y"])
    assert not cold.describe()["plan"]["rebuilt"]
