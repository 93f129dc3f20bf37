"""ONNX Runtime's quantizer and its optimizer for BERT work before and after `optimize`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static
from onnxruntime.transformers.optimizer import optimize_model

from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, run_onnxruntime
from rewrites import with_weights

NETWORK = """graph (float[n, 3, 8, 8] x, float[8, 3, 3, 3] W, float[8] V, float[8] B,
                   float[288, 16] U, float[16] C, float[16, 4] D) => (float[n, 4] y) {
    c = Conv(x, W)  normed = BatchNormalization(c, V, B, B, V)  r = Relu(normed)  flat = Flatten(r)
    p = MatMul(flat, U)  q = Add(p, C)  s = Relu(q)  y = MatMul(s, D) }"""


class Calibration(CalibrationDataReader):
    def __init__(self, inputs):
        self.samples = iter([inputs])

    def get_next(self):
        return next(self.samples, None)


def quantize(method, source, target, inputs):
    if method == "static":
        quantize_static(source, target, Calibration(inputs))
    else:
        quantize_dynamic(source, target, op_types_to_quantize=["MatMul"])
    return target


def integer_weights(path):
    tensors = onnx.load(path).graph.initializer
    return sum(t.data_type == onnx.TensorProto.INT8 and len(t.dims) > 1 for t in tensors)


@pytest.fixture
def network(tmp_path):
    model = parse(NETWORK)
    inputs = with_weights(model)
    return save(model, tmp_path), inputs


@pytest.mark.parametrize(("method", "layers"), [("static", 3), ("dynamic", 2)])
def test_an_optimized_file_can_be_quantized(opfuse, network, method, layers, tmp_path):
    source, inputs = network
    quantized = quantize(method, optimize(opfuse, source, tmp_path), tmp_path / "q.onnx", inputs)
    assert integer_weights(quantized) == layers
    actual, expected = (run_onnxruntime(path, inputs)["y"] for path in (quantized, source))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("method", ["static", "dynamic"])
def test_a_quantized_file_can_be_optimized_but_not_converted(opfuse, network, method, tmp_path):
    source, inputs = network
    quantized = quantize(method, source, tmp_path / "q.onnx", inputs)
    optimized = optimize(opfuse, quantized, tmp_path)
    before, after = (count_operators(onnx.load(path)) for path in (quantized, optimized))
    for op_type in ("QuantizeLinear", "DequantizeLinear", "MatMulInteger"):
        assert after[op_type] == before[op_type]
    assert_same_tensors(run_onnxruntime(optimized, inputs), run_onnxruntime(quantized, inputs))
    done = opfuse("optimize", quantized, "-o", optimized, "--precision", "fp16", status=2)
    assert "convert the fp32 original" in done.stderr


def layer_norm(x, y, opset):
    if opset >= 17:
        return f"{y} = LayerNormalization({x}, V{y}, B{y})"
    return f"""{y}_mean = ReduceMean <axes = [-1]> ({x})  {y}_centred = Sub({x}, {y}_mean)
        {y}_squares = Pow({y}_centred, two)  {y}_variance = ReduceMean <axes = [-1]> ({y}_squares)
        {y}_padded = Add({y}_variance, epsilon)  {y}_root = Sqrt({y}_padded)
        {y}_unit = Div({y}_centred, {y}_root)  {y}_scaled = Mul({y}_unit, V{y})
        {y} = Add({y}_scaled, B{y})"""


def linear(x, y):
    return f"{y}_product = MatMul({x}, W{y})  {y} = Add(B{y}, {y}_product)"


def heads(y, order):
    return f"""{linear("e", y)}  {y}_split = Reshape({y}, split)
        {y}_heads = Transpose <perm = {order}> ({y}_split)"""


def unsqueeze(x, y, axis, opset):
    if opset < 13:
        return f"{y} = Unsqueeze <axes = [{axis}]> ({x})"
    return f"{y}_axes = Constant <value = int64[1] {{{axis}}}> ()  {y} = Unsqueeze({x}, {y}_axes)"


def bert(opset):
    """One layer, as PyTorch exports it."""
    weights = [f"float[16, 16] W{name}, float[16] B{name}" for name in "qkvofg"]
    weights += [f"float[16] V{name}, float[16] B{name}" for name in "eay"]
    text = f"""graph (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids,
        float[9, 16] Words, float[2, 16] Types, float[8, 16] Places, {", ".join(weights)})
        => (float[b, s, 16] y)
        <float one = {{1}}, float two = {{2}}, float half = {{0.5}}, float root = {{1.4142135}},
         float epsilon = {{1e-12}}, float lowest = {{-10000}}, float scale = {{2.828427}},
         int64[4] split = {{0, 0, 2, 8}}, int64[3] joined = {{0, 0, 16}}, int64 second = {{1}},
         int64[1] start = {{0}}, int64[1] axis = {{1}},
         int64[1, 8] all = {{0, 1, 2, 3, 4, 5, 6, 7}}> {{
        {unsqueeze("attention_mask", "m1", 1, opset)}  {unsqueeze("m1", "m2", 2, opset)}
        open = Cast <to = 1> (m2)  closed = Sub(one, open)  mask = Mul(closed, lowest)
        shape = Shape(input_ids)  length = Gather(shape, second)
        {unsqueeze("length", "end", 0, opset)}
        positions = Slice(all, start, end, axis, axis)
        words = Gather(Words, input_ids)  types = Gather(Types, token_type_ids)
        typed = Add(words, types)
        places = Gather(Places, positions)  placed = Add(typed, places)
        {layer_norm("placed", "e", opset)}
        {heads("q", [0, 2, 1, 3])}  {heads("k", [0, 2, 3, 1])}  {heads("v", [0, 2, 1, 3])}
        scores = MatMul(q_heads, k_heads)  scaled = Div(scores, scale)  logits = Add(scaled, mask)
        shares = Softmax <axis = 3> (logits)  mixed = MatMul(shares, v_heads)
        rows = Transpose <perm = [0, 2, 1, 3]> (mixed)  merged = Reshape(rows, joined)
        {linear("merged", "o")}  attended = Add(o, e)  {layer_norm("attended", "a", opset)}
        {linear("a", "f")}  ratio = Div(f, root)  curve = Erf(ratio)  gate = Add(curve, one)
        gated = Mul(f, gate)  gelu = Mul(gated, half)
        {linear("gelu", "g")}  fed = Add(g, a)  {layer_norm("fed", "y", opset)} }}"""
    return parse(text, opset)


def bert_fusions(path):
    counts = optimize_model(str(path), "bert", opt_level=0).get_fused_operator_statistics()
    return {op_type: count for op_type, count in counts.items() if count}


@pytest.mark.parametrize("opset", [11, 14, 17])
def test_the_bert_optimizer_finds_every_fusion(opfuse, opset, tmp_path):
    model = bert(opset)
    with_weights(model)
    for number, node in enumerate(model.graph.node):
        node.name = f"node_{number}"
    source = save(model, tmp_path)
    expected = {"EmbedLayerNormalization": 1, "Attention": 1, "BiasGelu": 1}
    assert bert_fusions(source) == expected | {"SkipLayerNormalization": 2}
    assert bert_fusions(optimize(opfuse, source, tmp_path)) == bert_fusions(source)


def runtime_fusions(path, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "session.onnx")
    onnxruntime.InferenceSession(path, options)
    return count_operators(onnx.load(options.optimized_model_filepath))


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("sizes", ["b, s", "2, 5"])
def test_a_session_still_fuses_residuals_into_norms(opfuse, opset, sizes, tmp_path):
    inputs = ["x", *(f"n{layer}" for layer in range(7))]
    outputs = [*inputs[1:], "y"]
    weights = [
        f"float[16, 16] W{y}_l, float[16] B{y}_l, float[16] V{y}, float[16] B{y}" for y in outputs
    ]
    layers = [
        f"{linear(x, f'{y}_l')}  {y}_sum = Add({y}_l, {x})  {layer_norm(f'{y}_sum', y, opset)}"
        for x, y in zip(inputs, outputs, strict=True)
    ]
    model = parse(
        f"""graph (float[{sizes}, 16] x, {", ".join(weights)}) => (float[{sizes}, 16] y)
        <float two = {{2}}, float epsilon = {{1e-12}}> {{ {"  ".join(layers)} }}""",
        opset,
    )
    with_weights(model)
    source = save(model, tmp_path)
    for path in (source, optimize(opfuse, source, tmp_path)):
        assert runtime_fusions(path, tmp_path)["SkipLayerNormalization"] == len(layers)


def test_a_session_still_fuses_biases_into_gelus(opfuse, tmp_path):
    weights = ", ".join(f"float[16, 16] W{name}, float[16] B{name}" for name in "acy")
    text = f"""graph (float[n, 5, 16] x, {weights}) => (float[n, 5, 16] y) {{
        {linear("x", "a")}  b = Gelu(a)  {linear("b", "c")}  d = Gelu(c)  {linear("d", "y")} }}"""
    model = parse(text, 20)
    with_weights(model)
    source = save(model, tmp_path)
    for path in (source, optimize(opfuse, source, tmp_path)):
        assert runtime_fusions(path, tmp_path)["BiasGelu"] == 2
