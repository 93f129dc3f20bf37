"""Data and constants on which a rewrite would do more than round, in a file and in a plan."""

import numpy as np
import onnx
import pytest

from c_api import run
from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, run_onnxruntime
from rewrites import rewrite, with_weights


def check(opfuse, folder, text, inputs, constants, opset=20, tolerance=1e-5):
    """Asserts that a file and a plan give what the model gives. Returns the file's operators."""
    model = parse(text, opset)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    path = save(model, folder)
    expected = run_onnxruntime(path, inputs)
    optimized = optimize(opfuse, path, folder, "--inline", again=("--inline",))
    for outputs in (run_onnxruntime(optimized, inputs), run(path, inputs, device="cpu")):
        assert_same_tensors(outputs, expected, rtol=tolerance, atol=tolerance)
    return dict(count_operators(onnx.load(optimized)))


def uniform(low, high, *shape):
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)


# Each first layer is exact on data near 1e6, and leaves numbers near 1.
FIRST_LAYERS = {
    "bias": (np.eye(4), -1e6),
    "small weights": (np.eye(4) / 2**20, -1e6 / 2**20),
    "differences": (np.eye(4) - np.roll(np.eye(4), 1, axis=0), 0),
}
AFTER_MATMUL = {
    "layer": "y = MatMul(h, square)",
    "scale": "y = Mul(h, scale)",
    "scales": "y = Mul(h, scales)",
    "scale behind relu": "r = Relu(h) y = Mul(r, scale)",
    "bias": "y = Add(h, scales)",
    "sum": "y = ReduceSum(h, axes)",
}


@pytest.mark.parametrize(
    ("first", "after"),
    [("bias", after) for after in AFTER_MATMUL]
    + [
        (first, after)
        for first in ("small weights", "differences")
        for after in ("layer", "scales")
    ],
)
def test_an_offset_cancels_before_what_follows_a_matmul(opfuse, tmp_path, first, after):
    weights, bias = FIRST_LAYERS[first]
    gain = np.float32(2**20 if first == "small weights" else 1)
    constants = {
        "w": weights.astype(np.float32),
        "b": np.full(4, bias, np.float32),
        "square": uniform(1, 2, 4, 4) * gain,
        "scale": np.float32(0.37),
        "scales": uniform(1, 2, 4) * gain,
        "axes": [1],
    }
    text = f"g (float[5,4] x) => (float[5,?] y) {{ h = Gemm(x, w, b) {AFTER_MATMUL[after]} }}"
    check(opfuse, tmp_path, text, {"x": 1e6 + uniform(-2, 2, 5, 4)}, constants)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Conv(x, identity, b) y = Mul(h, scales)",
        "h = Conv(x, identity, b) y = Conv(h, square)",
        "h = Conv(x, differences) y = Div(h, scales)",
        "c = Conv(x, identity) h = Sub(c, mean) y = Mul(h, scales)",
    ],
)
def test_an_offset_cancels_before_what_follows_a_convolution(opfuse, tmp_path, nodes):
    constants = {
        "identity": np.eye(4, dtype=np.float32)[..., None],
        "differences": np.tile(np.float32([1, -1]), (4, 4, 1)) * np.eye(4, dtype="f")[..., None],
        "b": np.full(4, -1e6, np.float32),
        "mean": np.float32(1e6),
        "square": uniform(1, 2, 4, 4, 1),
        "scales": uniform(1, 2, 4, 1),
    }
    text = f"g (float[2,4,6] x) => (float[2,4,?] y) {{ {nodes} }}"
    check(opfuse, tmp_path, text, {"x": 1e6 + uniform(-2, 2, 2, 4, 6)}, constants)


def test_batch_norm_of_large_activations_still_folds(opfuse, tmp_path):
    constants = {"w": uniform(0, 1, 4, 4, 3), "one": np.ones(4, np.float32)}
    constants |= {"mean": uniform(500, 900, 4), "variance": uniform(1e4, 4e4, 4)}
    text = """g (float[2,4,6] x) => (float[2,4,4] y) {
        h = Conv(x, w) y = BatchNormalization(h, one, one, mean, variance) }"""
    assert check(opfuse, tmp_path, text, {"x": uniform(0, 255, 2, 4, 6)}, constants) == {"Conv": 1}


# A free size counts as 64, so these save enough to be worth more nodes.
LARGE = "float[a,b,c,64] x, float[64,256] W, float[256,64] U"


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [("merge-layers", "y = MatMul(h, U)"), ("sum-through-product", "y = ReduceSum(h, last)")],
)
def test_merged_weights_of_both_signs_keep_nan(opfuse, tmp_path, rule, nodes):
    x = uniform(-1, 1, 3, 3, 3, 64)
    x[0, 1, 2, 3] = np.inf
    text = f"""g ({LARGE}) => (float[a,b,c,?] y) <int64[1] last = {{-1}}> {{
        h = MatMul(x, W) {nodes} }}"""
    assert rule in rewrite(opfuse, tmp_path, text, given={"x": x}).rules


@pytest.mark.parametrize("nodes", ["y = MatMul(h, u)", "y = ReduceSum(h, last)"])
@pytest.mark.parametrize("negatives", [0, 1])
def test_an_infinity_stays_one_where_signs_agree(opfuse, tmp_path, nodes, negatives):
    x = uniform(-1, 1, 3, 4)
    x[0, 0] = np.inf
    constants = {"w": uniform(1, 2, 4, 1500), "u": uniform(1, 2, 1500, 2), "last": [-1]}
    constants["w"][0, 1 : 1 + negatives] *= -1  # A sample of the weights would miss it.
    text = f"g (float[3,4] x) => (float[3,?] y) {{ h = MatMul(x, w) {nodes} }}"
    operators = check(opfuse, tmp_path, text, {"x": x}, constants, tolerance=1e-4)
    assert sum(operators.values()) == 1 + negatives


@pytest.mark.parametrize(
    ("image", "weights", "nodes"),
    [
        (
            [8, 32, 128, 128],
            [64, 32, 3, 3],
            "h = Conv(x, w) y = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (h)",
        ),
        ([1, 1, 512, 512], [512, 4096], "h = MatMul(x, w) y = ReduceSum(h, last)"),
    ],
)
def test_a_moved_sum_tells_infinity_from_nan(opfuse, tmp_path, image, weights, nodes):
    x, w = uniform(-1, 1, *image), uniform(-1, 1, *weights)
    w[0] = np.abs(w[0])
    x[0, 0, 0, 0], x[0, 0, 21, 22] = np.inf, -np.inf
    text = f"g (float{image} x) => (float[?,?,?,?] y) {{ {nodes} }}"
    operators = check(opfuse, tmp_path, text, {"x": x}, {"w": w, "last": [-1]}, tolerance=1e-4)
    assert not {"AveragePool", "ReduceSum"} & set(operators)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = MatMul(x, w) s = Div(h, zero) y = ReduceSum(s, last)",
        "h = MatMul(x, w) s = Mul(h, infinity) y = ReduceSum(s, last)",
    ],
)
def test_a_sum_does_not_pass_an_infinite_factor(opfuse, tmp_path, nodes):
    constants = {"w": uniform(1, 2, 4, 8), "last": [1]}
    constants["w"][1, ::2] *= 9
    constants |= {"zero": np.float32(0), "infinity": np.float32(np.inf)}
    text = f"g (float[1,4] x) => (float[1,1] y) {{ {nodes} }}"
    check(opfuse, tmp_path, text, {"x": np.float32([[3, -1, 0, 0]])}, constants)


ROW_MEANS = (
    "g (float[a,b,64,64] x) => (float[a,b,1,?] y) { h = MatMul(x, w) y = ReduceMean(h, rows) }"
)


def test_a_sum_does_not_pass_an_infinite_weight(opfuse, tmp_path):
    constants = {"w": uniform(-1, 1, 64, 256), "rows": [2]}
    constants["w"][0, 0] = np.inf
    check(opfuse, tmp_path, ROW_MEANS, {"x": uniform(-1, 1, 1, 1, 64, 64)}, constants)


def test_a_moved_sum_of_huge_inputs_does_not_overflow(opfuse, tmp_path):
    constants = {"w": uniform(1, 2, 64, 256) / 2**16, "rows": [2]}
    x = uniform(1e37, 1e38, 1, 1, 64, 64)
    assert "ReduceMean" not in check(opfuse, tmp_path, ROW_MEANS, {"x": x}, constants)


def test_the_weights_of_a_large_fp16_feature_do_not_underflow(opfuse, tmp_path):
    text = "g (float16[5,2] x) => (float16[5,3] y) { h = Mul(x, scales) y = MatMul(h, w) }"
    constants = {"scales": np.float16([1, 1e-4]), "w": uniform(1e-3, 2e-3, 2, 3).astype(np.float16)}
    x = (uniform(1, 2, 5, 2) * [1, 3e4]).astype(np.float16)
    assert "Mul" in check(opfuse, tmp_path, text, {"x": x}, constants, tolerance=2e-5)


@pytest.mark.parametrize("nodes", ["y = Reciprocal(s)", "t = Tanh(s) y = Div(one, t)"])
def test_adding_zero_stays_before_a_division(opfuse, tmp_path, nodes):
    text = f"g (float[2] x) => (float[2] y) {{ s = Add(x, zero) {nodes} }}"
    constants = {"zero": np.float32(0), "one": np.float32(1)}
    assert "Add" in check(opfuse, tmp_path, text, {"x": np.float32([-0.0, 2])}, constants)


def test_padding_stays_where_an_empty_image_has_a_result(opfuse, tmp_path):
    text = "g (float[1,2,n] x) => (float[1,3,?] y) { p = Pad(x, pads) y = Conv(p, w) }"
    constants = {"pads": [0, 0, 1, 0, 0, 1], "w": uniform(-1, 1, 3, 2, 2)}
    assert "Pad" in check(opfuse, tmp_path, text, {"x": uniform(0, 1, 1, 2, 0)}, constants)


@pytest.mark.parametrize(("opset", "flattens"), [(13, False), (14, True)])
def test_rows_are_flattened_only_if_empty_ones_come_back(opfuse, tmp_path, opset, flattens):
    layers = " ".join(
        f"r{i} = Reshape(x{i}, rows) a{i} = Gemm(r{i}, w, b) s{i} = Reshape(a{i}, whole) "
        f"x{i + 1} = Add(s{i}, x{i})"
        for i in range(7)
    )
    text = f"""g (float[n,s,4] x0) => (float[n,s,4] x7) <int64[2] rows = {{-1, 4}}> {{
        whole = Shape(x0) {layers} }}"""
    constants = {"w": uniform(-1, 1, 4, 4), "b": uniform(-1, 1, 4)}
    operators = check(opfuse, tmp_path, text, {"x0": uniform(0, 1, 0, 2, 4)}, constants, opset)
    assert (operators["Reshape"] <= 2) == flattens


@pytest.mark.parametrize("width", [4, 40])
def test_every_quantizer_stays(opfuse, tmp_path, width):
    """Those on weights, large or small, and the copy that each reader of a value has."""
    model = parse(f"""g (float[2,{width}] x, float[{width},{width}] W) => (float[2,{width}] y)
        <float s = {{0.125}}, int8 z = {{0}}> {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(q, s, z)
        u = QuantizeLinear(W, s, z) w = DequantizeLinear(u, s, z)
        p = MatMul(a, w) y = Add(p, b) }}""")
    inputs = with_weights(model)
    path = save(model, tmp_path)
    optimized = optimize(opfuse, path, tmp_path)
    operators = count_operators(onnx.load(optimized))
    assert (operators["QuantizeLinear"], operators["DequantizeLinear"]) == (2, 3)
    assert_same_tensors(run_onnxruntime(optimized, inputs), run_onnxruntime(path, inputs))
