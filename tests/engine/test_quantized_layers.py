"""Quantized layers on tensor cores, against the integers that the graph defines."""

import numpy as np
import pytest
from onnx import numpy_helper

import opfuse
from graphs import parse
from harness import run_onnxruntime

RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
# Scales that are powers of two make every float exact, so no value may move by a step.
BLOCK = """g (float[2,{channels},6,8] x) => (float[2,16,3,3] y, float[2,{channels},6,8] sum) {{
    xq = QuantizeLinear(x, fine, zero)  xf = DequantizeLinear(xq, fine, zero)
    wf = DequantizeLinear <axis = 0> (w, scales, zeros)
    c = Conv <pads = [1, 1, 1, 1]> (xf, wf, bias)
    cq = QuantizeLinear(c, coarse, zero)  cf = DequantizeLinear(cq, coarse, zero)
    r = Relu(cf)
    rq = QuantizeLinear(r, coarse, zero)  rf = DequantizeLinear(rq, coarse, zero)
    sum = Add(rf, xf)
    sq = QuantizeLinear(sum, coarse, zero)  sf = DequantizeLinear(sq, coarse, zero)
    p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 0]> (sf)
    pq = QuantizeLinear(p, coarse, zero)  pf = DequantizeLinear(pq, coarse, zero)
    vf = DequantizeLinear(v, fine)
    y = Conv(pf, vf)
}}"""


def with_constants(text, **constants):
    model = parse(text)
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(*RANGES[dtype], shape, dtype, endpoint=True)


def rules_of(model, **options):
    rewrites = opfuse.explain(model, products="generated", **options)["rewrites"]
    return {rewrite["rule"] for rewrite in rewrites}


def run(model, inputs, device):
    return opfuse.compile(model, device=device, products="generated", tune=False).run(inputs)


@pytest.mark.parametrize(
    ("dtype", "zero"), [("int8", 0), ("int8", -7), ("int8", -128), ("uint8", 0), ("uint8", 131)]
)
@pytest.mark.parametrize("channels", [40, 64, 128])
def test_a_block_of_quantizers(device, channels, dtype, zero):
    model = with_constants(
        BLOCK.format(channels=channels),
        fine=np.float32(2**-5),
        coarse=np.float32(2**-3),
        zero=np.array(zero, dtype),
        w=integers("int8", channels, channels, 3, 3) // 4,
        scales=np.exp2(-6 - np.arange(channels) % 3).astype(np.float32),
        zeros=(np.arange(channels) % 5).astype(np.int8),
        bias=np.arange(channels, dtype=np.float32) / 4,
        v=integers("int8", 16, channels, 1, 1),
    )
    assert rules_of(model) >= {"scales-after-product", "same-scale", "quantize-once"}
    x = np.random.default_rng(0).normal(size=(2, channels, 6, 8)).astype(np.float32)
    x[0, 0, 0, :2] = np.inf, -1e30
    outputs, expected = run(model, [x], device), run_onnxruntime(model, {"x": x})
    for name, values in expected.items():
        np.testing.assert_array_equal(outputs[name], values)


def test_a_mean_between_two_steps_rounds_as_the_graph_says(device):
    model = with_constants(
        """g (int8[2,64,8,8] x) => (int8[2,64,4,4] y, float[2,32,8,8] z) {
            xf = DequantizeLinear(x, scale)  wf = DequantizeLinear(w, scale)  z = Conv(xf, wf)
            mean = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (xf)
            y = QuantizeLinear(mean, scale, zero) }""",
        scale=np.float32(0.0371),
        zero=np.int8(0),
        w=integers("int8", 32, 64, 1, 1),
    )
    assert "quantize-by-reciprocal" not in rules_of(model)
    x = integers("int8", 2, 64, 8, 8)
    unfused = opfuse.compile(model, device=device, fuse=False).run([x])["y"]
    strict = opfuse.compile(model, device=device, strict=True).run([x])["y"]
    np.testing.assert_array_equal(strict, unfused)
    # A multiply-add may send an exact tie to its other neighbour, and may move nothing else.
    exact = x.reshape(2, 64, 4, 2, 4, 2).mean(axis=(3, 5))
    assert np.abs(run(model, [x], device)["y"] - exact).max() <= 0.5


@pytest.mark.parametrize(("weight", "is_exact"), [(3, True), (127, False)])
def test_without_int8_tensor_cores_sums_must_fit_fp32(device, weight, is_exact):
    model = with_constants(
        """g (uint8[4,4096] x) => (float[4,16] y) {
            xf = DequantizeLinear(x, scale)  wf = DequantizeLinear <axis = 1> (w, scales)
            y = MatMul(xf, wf) }""",
        scale=np.float32(0.3),
        scales=np.linspace(1, 2, 16, dtype=np.float32),
        w=np.full((4096, 16), weight, np.int8),
    )
    rewrites = opfuse.explain(model, target="t4")["rewrites"]
    assert ("scales-after-product" in {rewrite["rule"] for rewrite in rewrites}) == is_exact
    y = run(model, [np.full((4, 4096), 255, np.uint8)], device)["y"]
    exact = 4096 * 255 * weight * 0.3 * np.linspace(1, 2, 16)
    np.testing.assert_allclose(y, np.tile(exact, (4, 1)), rtol=2e-5)


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (16, 2), (200, 1)])
def test_an_integer_convolution_is_exact(device, channels, groups):
    weights = integers("uint8", 16, channels // groups, 3, 3)
    x = integers("uint8", 2, channels, 5, 6)
    weights[0], x[0] = 255, 255
    model = with_constants(
        f"""g (uint8[2,{channels},5,6] x) => (int32[2,16,5,6] y) {{
            y = ConvInteger <pads = [1, 1, 1, 1], group = {groups}> (x, w, zero) }}""",
        w=weights,
        zero=np.uint8(2),
    )
    assert "integer-product" in rules_of(model)
    np.testing.assert_array_equal(
        run(model, [x], device)["y"], run_onnxruntime(model, {"x": x})["y"]
    )


@pytest.mark.parametrize("dtype", RANGES)
def test_quantized_parts_are_stored_side_by_side(device, dtype):
    model = with_constants(
        """g (float[3,64,9,10] x) => (float[3,16,9,10] y) {
            xq = QuantizeLinear(x, fine, zero)  xf = DequantizeLinear(xq, fine, zero)
            uf = DequantizeLinear(u, fine)  a = Conv(xf, uf)
            wf = DequantizeLinear(w, fine)  b = Conv <pads = [1, 1, 1, 1]> (xf, wf)
            aq = QuantizeLinear(a, coarse, zero)  bq = QuantizeLinear(b, coarse, zero)
            cq = Concat <axis = 1> (aq, bq)  cf = DequantizeLinear(cq, coarse, zero)
            vf = DequantizeLinear(v, fine)  y = Conv(cf, vf)
        }""",
        fine=np.float32(2**-5),
        coarse=np.float32(2**-1),
        zero=np.array(5 if dtype == "int8" else 131, dtype),
        u=integers("int8", 128, 64, 1, 1) // 4,
        w=integers("int8", 64, 64, 3, 3) // 8,
        v=integers("int8", 16, 192, 1, 1),
    )
    inputs = {"x": integers("int8", 3, 64, 9, 10).astype(np.float32) / 32}
    assert "store-into-place" in str(opfuse.explain(model, target="h100", products="generated"))
    np.testing.assert_array_equal(
        run(model, inputs, device)["y"], run_onnxruntime(model, inputs)["y"]
    )
