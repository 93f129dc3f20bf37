"""Layers on the int8 and fp8 tensor cores. Scales are powers of two, so that no value may move."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import opfuse
from graphs import parse
from harness import run_onnxruntime

E4M3 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
BACKENDS = {
    "wgmma": {"products": "generated"},
    "mma.sync": {"products": "generated", "mma_sync": True},
    "library": {"products": "library"},
}


def model_of(text, **constants):
    model = parse(text, opset=21, ir_version=10)
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)


def powers(count, largest):
    return np.exp2(largest - np.arange(count) % 3).astype(np.float32)


def details(model, **options):
    kernels = opfuse.explain(model, target="h100", **options)["kernels"]
    return [kernel["detail"] for kernel in kernels]


def count_of(form, model, **options):
    return sum(detail.startswith(form) for detail in details(model, **options))


def assert_exact(model, inputs, device, reference=None, **options):
    outputs = opfuse.compile(model, device=device, **options).run(inputs)
    for name, expected in run_onnxruntime(*reference or (model, inputs)).items():
        np.testing.assert_array_equal(outputs[name], expected)


# Input and output channels, the input's height and width, taps, stride, dilation and padding.
CONVOLUTIONS = {
    "wide": (128, 144, 7, 5, 3, 1, 1, 1),
    "strided": (256, 128, 9, 9, 3, 2, 1, 1),
    "folded": (64, 64, 5, 12, 3, 1, 1, 1),
    "folded and strided": (64, 128, 8, 12, 3, 2, 1, 1),
    "folded and dilated": (64, 24, 6, 10, 3, 1, 2, 2),
    "folded, five taps": (64, 64, 6, 8, 5, 1, 1, 2),
    "folded without padding": (64, 64, 6, 8, 3, 1, 1, 0),
    "pointwise": (144, 256, 5, 7, 1, 1, 1, 0),
    "pointwise and folded": (16, 96, 6, 8, 1, 1, 1, 0),
    "pointwise and strided": (64, 256, 6, 8, 1, 2, 1, 0),
}


def convolution(name, zero, batch=3):
    """With a residual, and with its channels last at both ends."""
    channels, filters, height, width, taps, stride, dilation, pad = CONVOLUTIONS[name]
    sides = [(side + 2 * pad - (taps - 1) * dilation - 1) // stride + 1 for side in (height, width)]
    image, result = [height, width, channels], [*sides, filters]
    dtype = zero.dtype.name

    def port(shape):
        return f"{dtype}[{batch},{','.join(map(str, shape))}]"

    model = model_of(
        f"""g ({port(image)} x, {port(result)} r) => ({port(result)} y) {{
            xt = Transpose <perm = [0, 3, 1, 2]> (x)  xf = DequantizeLinear(xt, fine, zero)
            rt = Transpose <perm = [0, 3, 1, 2]> (r)  rf = DequantizeLinear(rt, coarse, zero)
            wf = DequantizeLinear <axis = 0> (w, scales)
            c = Conv <pads = {[pad] * 4}, strides = {[stride] * 2}, dilations = {[dilation] * 2}>
                (xf, wf, bias)
            cq = QuantizeLinear(c, coarse, zero)  cf = DequantizeLinear(cq, coarse, zero)
            sum = Add(cf, rf)  positive = Relu(sum)  q = QuantizeLinear(positive, coarse, zero)
            y = Transpose <perm = [0, 2, 3, 1]> (q) }}""",
        fine=np.float32(2**-5),
        coarse=np.float32(2**-3),
        zero=zero,
        w=integers(np.int8, filters, channels, taps, taps) // 4,
        scales=powers(filters, -7),
        bias=np.arange(filters, dtype=np.float32) % 7 / 4,
    )
    return model, lambda n: {"x": integers(dtype, n, *image), "r": integers(dtype, n, *result)}


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(0), np.uint8(121)], ids=repr)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_with_its_residual_and_quantizers(device, name, zero):
    model, inputs = convolution(name, zero)
    pads_with_zero_point = zero == 121 and CONVOLUTIONS[name][-1] > 0
    assert count_of("int8", model) == (0 if pads_with_zero_point else 1)
    if zero == 0:
        assert len(details(model)) == 1
    assert_exact(model, inputs(3), device, products="generated", tune=False)


@pytest.mark.parametrize("name", ["folded", "pointwise"])
def test_a_convolution_of_any_batch(device, name):
    model, inputs = convolution(name, np.int8(0), batch="batch")
    engine = opfuse.compile(model, device=device)
    for batch in (2, 7, 300) if device == "cuda" else (2, 7):
        np.testing.assert_array_equal(
            engine.run(inputs(batch))["y"], run_onnxruntime(model, inputs(batch))["y"]
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 48, 32), (300, 384, 272), (64, 32, 4096)])
@pytest.mark.parametrize(("a_type", "b_type"), [("int8", "int8"), ("uint8", "uint8")])
def test_zero_points_of_both_operands(device, backend, m, n, k, a_type, b_type):
    model = model_of(
        f"""g ({a_type}[{m},{k}] a, {a_type} a_zero) => (int32[{m},{n}] y) {{
            y = MatMulInteger(a, b, a_zero, b_zeros) }}""",
        b=integers(b_type, k, n),
        b_zeros=integers(b_type, n),
    )
    form = "cuBLASLt i8" if backend == "library" else f"int8, {backend}"
    assert count_of(form, model, **BACKENDS[backend]) == 1
    inputs = {"a": integers(a_type, m, k), "a_zero": np.array(77, a_type)}
    b, b_zeros = (numpy_helper.to_array(x).astype(np.int64) for x in model.graph.initializer)
    y = opfuse.compile(model, device=device, **BACKENDS[backend]).run(inputs)["y"]
    np.testing.assert_array_equal(y, (inputs["a"].astype(np.int64) - 77) @ (b - b_zeros))


@pytest.mark.parametrize("weight_type", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("image", "taps", "attributes"),
    [
        ((2, 128, 9, 7), (3, 3), "pads = [1, 1, 1, 1]"),
        ((1, 256, 10, 11), (3, 2), "pads = [0, 2, 1, 0], strides = [2, 3]"),
        ((2, 128, 50), (7,), "pads = [9, 9], dilations = [3]"),
        ((3, 48, 5, 5), (1, 1), "group = 1"),
    ],
)
def test_a_convolution_whose_zero_points_are_data(device, image, taps, attributes, weight_type):
    """As dynamic quantization writes it."""
    model = model_of(
        f"""g (uint8{list(image)} x, uint8 zero) => (int32[{",".join("?" * len(image))}] y) {{
            y = ConvInteger <{attributes}> (x, w, zero, middle) }}""",
        w=integers(weight_type, 40, image[1], *taps),
        middle=weight_type(113),
    )
    assert count_of("int8", model) == 1
    inputs = {"x": integers(np.uint8, *image), "zero": np.array(77, np.uint8)}
    assert_exact(model, inputs, device, products="generated")


def projections(stored, real, rows=130, depth=256, width=128):
    """Three siblings, each with its own scales and output quantizer, which only views follow."""
    dtype = {np.float32: "float", np.float16: "float16"}[real]
    layers = "".join(
        f"""w{i}f = DequantizeLinear(w{i}, scales{i})  p{i} = MatMul(xf, w{i}f)
            b{i} = Add(p{i}, bias{i})  q{i} = QuantizeLinear(b{i}, out{i}, zero)
            f{i} = DequantizeLinear(q{i}, out{i}, zero)  h{i} = Reshape(f{i}, heads)
            y{i} = Transpose <perm = [1, 0, 2]> (h{i}) """
        for i in range(3)
    )
    outputs = ", ".join(f"{dtype}[4,{rows},{width // 4}] y{i}" for i in range(3))
    constants = {"unit": real(2**-2), "zero": np.zeros((), stored), "heads": [rows, 4, -1]}
    for i in range(3):
        constants[f"w{i}"] = np.random.default_rng(i).integers(-3, 4, (depth, width)).astype(stored)
        constants[f"scales{i}"] = powers(width, -2 - i).astype(real)
        constants[f"bias{i}"] = (np.arange(width) % 5 - i).astype(real)
        constants[f"out{i}"] = real(2.0 ** (i - 3))
    model = model_of(
        f"""g ({dtype}[{rows},{depth}] x) => ({outputs}) {{
            xq = QuantizeLinear(x, unit, zero)  xf = DequantizeLinear(xq, unit, zero)
            {layers} }}""",
        **constants,
    )
    x = np.random.default_rng(0).integers(-4, 5, (rows, depth)) / 4
    return model, {"x": x.astype(real)}


@pytest.mark.parametrize("backend", ["wgmma", "library"])
@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize(("form", "stored"), [("int8", np.int8), ("fp8", E4M3)])
def test_siblings_share_one_gemm(device, form, stored, real, backend):
    model, inputs = projections(stored, real)
    assert count_of(form, model) == 1
    # In fp16, ONNX Runtime truncates where it should round.
    assert_exact(model, inputs, device, projections(stored, np.float32), **BACKENDS[backend])


def test_siblings_of_a_constant_state(device):
    """As in the first step of two quantized recurrent layers."""
    random = np.random.default_rng(0)
    model = model_of(
        """g (float[1,64] x) => (float[8,8] y, float[8,8] z) <int64[2] sides = {8, 8}> {
            p = MatMulInteger(h, v)  pf = Cast <to = 1> (p)  ps = Mul(pf, s)  a = Reshape(ps, sides)
            q = MatMulInteger(h, w)  qf = Cast <to = 1> (q)  qs = Mul(qf, s)  b = Reshape(qs, sides)
            u = Reshape(x, sides)  y = Add(a, u)  z = Mul(b, u) }""",
        h=random.integers(-9, 9, (1, 2048), np.int8),
        v=random.integers(-9, 9, (2048, 64), np.int8),
        w=random.integers(-9, 9, (2048, 64), np.int8),
        s=np.float32(0.5),
    )
    assert_exact(model, {"x": np.ones((1, 64), np.float32)}, device, products="generated")


@pytest.mark.parametrize("depth", [48, 8192])
def test_fp8_sums_keep_their_accuracy_along_k(device, depth):
    random = np.random.default_rng(0)
    w = random.uniform(0, 400, (depth, 200)).astype(E4M3)
    x = random.uniform(0, 400, (150, depth)).astype(E4M3).astype(np.float32)
    model = model_of(
        f"""g (float[150,{depth}] x) => (float[150,200] y) {{
            xq = QuantizeLinear(x, one, zero)  xf = DequantizeLinear(xq, one, zero)
            wf = DequantizeLinear(w, one)  y = MatMul(xf, wf) }}""",
        one=np.float32(1),
        zero=np.zeros((), E4M3),
        w=w,
    )
    assert count_of("fp8", model) == 1
    y = opfuse.compile(model, device=device).run([x])["y"]
    np.testing.assert_allclose(y, x.astype(np.float64) @ w.astype(np.float64), rtol=1e-3)


@pytest.mark.parametrize("shape", [(3, 50, 96), (2049, 64), (7, 33)])
def test_a_dynamic_quantizer_finishes_its_own_range(device, shape):
    sizes = ",".join(map(str, shape))
    model = model_of(
        f"""g (float[{sizes}] x) => (uint8[{sizes}] q, float scale, uint8 zero) {{
            q, scale, zero = DynamicQuantizeLinear(x) }}"""
    )
    if shape == (3, 50, 96):
        assert len(details(model)) <= 4
    x = np.random.default_rng(0).uniform(-1, 2, shape).astype(np.float32)
    x.flat[-1], x.flat[70] = -65 / 16, 190 / 16
    assert_exact(model, {"x": x}, device)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_layer_finds_the_range_of_its_result(device, backend):
    """Tiles reach beyond its rows and columns, where the bias alone would be the largest value."""
    model = model_of(
        """g (uint8[333,64] x) => (uint8[333,404] q, float scale, uint8 zero) {
            p = MatMulInteger(x, w)  f = Cast <to = 1> (p)  y = Add(f, bias)
            q, scale, zero = DynamicQuantizeLinear(y) }""",
        w=-(integers(np.int8, 64, 404) & 3) - 1,
        bias=np.float32(4096),
    )
    report = opfuse.explain(model, target="h100", products="generated")
    assert "DynamicQuantizeLinear" in report["kernels"][0]["operators"]
    assert_exact(model, {"x": integers(np.uint8, 333, 64) | 64}, device, **BACKENDS[backend])
