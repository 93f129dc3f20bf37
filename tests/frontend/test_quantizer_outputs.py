"""Files that ONNX Runtime's quantizers write give its results, and survive `optimize`."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from c_api import run
from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, run_onnxruntime

CONVOLUTIONAL = """g (float[2,3,8,8] x) => (float[2,5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w_4_3_3_3, b_4)
    b = LeakyRelu(a)
    gate = Sigmoid(b)
    c = Mul(b, gate)
    d = Add(c, a)
    e = Concat <axis = 1> (d, b)
    f = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (e)
    h = GlobalAveragePool(f)
    i = Flatten(h)
    j = Gemm(i, w_8_5, b_5)
    y = Softmax(j)
}"""
SEQUENTIAL = """g (int32[2,6] x) => (float[2,1,6,4] y) <float[2,6,8] d> {
    a, lengths = com.microsoft.EmbedLayerNormalization(x, "", w_9_32, w_6_32, "", g_32, b_32)
    b = com.microsoft.Attention <num_heads = 2> (a, w_32_96, b_96)
    rows = Gather(v_9_32, x)
    c = Add(b, rows)
    d = MatMul(c, w_32_8)
    y = LSTM <hidden_size = 4> (d, w_1_16_8, w_1_16_4)
}"""


def float_model(text, opset):
    """The name of each weight holds its shape."""
    model, random = parse(text, opset, 10, ', "com.microsoft" : 1'), np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input if "_" in name}):
        values = random.standard_normal(list(map(int, name.split("_")[1:])), np.float32) / 4
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    is_image = len(shape) == 4
    x = random.standard_normal(shape, np.float32) if is_image else random.integers(0, 9, shape, "i")
    return model, {"x": x}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.rest = iter([inputs])

    def get_next(self):
        return next(self.rest, None)


def static(**options):
    def quantize(source, target, inputs):
        quantization.quantize_static(source, target, Samples(inputs), **options)

    return quantize


def dynamic(source, target, _):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, extra_options=extra, reduce_range=True)


TYPES = quantization.QuantType
QLINEAR = "Conv LeakyRelu Sigmoid Mul Add Concat AveragePool GlobalAveragePool Softmax"
# The float model, its opset, the quantizer, and operators that the result must have.
CASES = {
    "operators": (
        CONVOLUTIONAL,
        17,
        static(
            quant_format=quantization.QuantFormat.QOperator,
            activation_type=TYPES.QUInt8,
            per_channel=True,
            reduce_range=True,  # Else ONNX Runtime's sums saturate on some CPUs.
        ),
        ["QGemm", *(f"QLinear{name}" for name in QLINEAR.split())],
    ),
    "4-bit weights": (CONVOLUTIONAL, 21, static(weight_type=TYPES.QInt4), ["DequantizeLinear"]),
    "its own quantizers": (
        CONVOLUTIONAL,
        17,
        static(activation_type=TYPES.QUInt16, extra_options={"UseQDQContribOps": True}),
        ["QuantizeLinear"],
    ),
    "dynamic": (
        SEQUENTIAL,
        17,
        dynamic,
        ["QEmbedLayerNormalization", "QAttention", "MatMulInteger", "DynamicQuantizeLSTM"],
    ),
}


@pytest.fixture(params=CASES)
def quantized(request, tmp_path):
    text, opset, quantize, operators = CASES[request.param]
    (model, inputs), path = float_model(text, opset), tmp_path / "quantized.onnx"
    quantize(save(model, tmp_path), path, inputs)
    assert count_operators(onnx.load(path)).keys() >= set(operators)
    return path, inputs


def test_run(device, quantized):
    path, inputs = quantized
    outputs = run(path, inputs, device=device, tune=False)
    # A value within rounding of a step may move by one, and the last step is 1/255 or less.
    assert_same_tensors(outputs, run_onnxruntime(path, inputs), 0, 1 / 250)


def test_optimize(opfuse, quantized, tmp_path):
    path, inputs = quantized
    target = optimize(opfuse, path, tmp_path)
    assert_same_tensors(run_onnxruntime(target, inputs), run_onnxruntime(path, inputs))
    before, after = (count_operators(onnx.load(file)) for file in (path, target))
    assert all(after[name] == count for name, count in before.items() if "Q" in name)
