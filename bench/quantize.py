"""Makes the quantized networks that `quantized.py` times, and the fp16 twin of a published one."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import opfuse

Inputs = dict[str, NDArray[np.generic]]
LARGEST: dict[int, int] = {TensorProto.INT8: 127, TensorProto.FLOAT8E4M3FN: 448}


def ranges_of(model: onnx.ModelProto, names: list[str], inputs: Inputs) -> dict[str, float]:
    """The largest magnitude of each value, on one calibration input."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = opfuse.compile(probed, tune=False).run(inputs)
    return {name: float(np.abs(values[name]).max()) for name in names}


def with_static_quantizers(model: onnx.ModelProto, to: int, inputs: Inputs) -> onnx.ModelProto:
    """Quantizes both operands of each linear layer of an fp16 model, symmetrically: the input as a
    whole, and the weights by column. That is the form which GPU quantizers export."""
    model = onnx.version_converter.convert_version(model, 21)
    model.ir_version = 10
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    layers = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    ranges = ranges_of(model, sorted({layer.input[0] for layer in layers}), inputs)
    stored = helper.tensor_dtype_to_np_dtype(to)

    def constant(name: str, values: NDArray[np.generic]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    zero = constant("zero_point", np.zeros((), stored))
    nodes = []
    for node in graph.node:
        if node in layers:
            x, w = node.input
            if x in ranges:
                scale = constant(f"{x}_scale", np.array(ranges.pop(x) / LARGEST[to], np.float16))
                nodes.append(helper.make_node("QuantizeLinear", [x, scale, zero], [f"{x}_q"]))
                nodes.append(helper.make_node("DequantizeLinear", [f"{x}_q", scale], [f"{x}_dq"]))
            real = numpy_helper.to_array(weights[w]).astype(np.float32)
            scales = (np.abs(real).max(0) / LARGEST[to]).astype(np.float16)
            steps = np.clip(real / scales, -LARGEST[to], LARGEST[to])
            codes = (steps.round() if to == TensorProto.INT8 else steps).astype(stored)
            graph.initializer.remove(weights[w])
            parts = [constant(f"{w}_q", codes), constant(f"{w}_scale", scales)]
            nodes.append(helper.make_node("DequantizeLinear", parts, [w], axis=1))
            node.input[0] = f"{x}_dq"
        nodes.append(node)
    graph.ClearField("value_info")
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model


def in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """For a reference, since ONNX Runtime's fp16 quantizer truncates where it should round."""
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for port in graph.output:
        port.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def without_dynamic_quantizers(model: onnx.ModelProto) -> onnx.ModelProto:
    """The fp32 network behind a file with DynamicQuantizeLinear and symmetric weights."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    nodes = []
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            nodes.append(helper.make_node("Identity", node.input, node.output[:1]))
            graph.initializer.append(numpy_helper.from_array(np.array(128, "f"), node.output[1]))
        elif node.op_type == "DequantizeLinear":
            table = constants[producers[node.input[0]].input[0]]
            scale, zero = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            real = (numpy_helper.to_array(table).astype(np.float32) - zero) * scale
            table.CopyFrom(numpy_helper.from_array(real, table.name))
            nodes.append(helper.make_node("Identity", node.input[:1], node.output))
        elif node.op_type == "MatMulInteger":
            # The scale of 128 undoes this, which keeps the sums within fp16.
            weights = numpy_helper.to_array(constants[node.input[1]]) / np.float32(128)
            constants[node.input[1]].CopyFrom(numpy_helper.from_array(weights, node.input[1]))
            nodes.append(helper.make_node("MatMul", node.input[:2], node.output))
        else:
            nodes.append(node)
    graph.ClearField("value_info")
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model
