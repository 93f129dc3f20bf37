"""Turns the named sizes of a model's inputs into counts that data decides."""

import numpy as np
import onnx
from onnx import helper


def counted(model):
    """Each named axis is compressed by a new input, `keep_NAME`."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    graph = changed.graph
    defaults = {tensor.name for tensor in graph.initializer}
    nodes, names = [], {}
    for port in graph.input:
        dims = port.type.tensor_type.shape.dim
        named = [(axis, dim.dim_param) for axis, dim in enumerate(dims) if dim.dim_param]
        if not named or port.name in defaults:
            continue
        chain = [f"{port.name}_with_{axis}" for axis, _ in named] + [port.name]
        port.name = chain[0]
        for (axis, name), before, after in zip(named, chain, chain[1:], strict=False):
            names[name] = dims[axis].dim_param = f"all_{name}"
            nodes.append(helper.make_node("Compress", [before, f"keep_{name}"], [after], axis=axis))
    for name, length in names.items():
        graph.input.append(
            helper.make_tensor_value_info(f"keep_{name}", onnx.TensorProto.BOOL, [length])
        )
    nodes.extend(graph.node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return changed


def counted_inputs(model, inputs, length):
    """Inputs for `counted(model)` that leave `inputs`. An axis of n elements has `length(n)`."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    given = {}
    for port in model.graph.input:
        if port.name not in inputs:
            continue
        name, array = port.name, inputs[port.name]
        for axis, dim in reversed(list(enumerate(port.type.tensor_type.shape.dim))):
            if not dim.dim_param or port.name in defaults:
                continue
            size = array.shape[axis]
            keep = np.random.default_rng(size).permutation(length(size)) < size
            junk = np.nan if array.dtype.kind == "f" else 99
            wide = np.full((*array.shape[:axis], len(keep), *array.shape[axis + 1 :]), junk)
            wide = wide.astype(array.dtype)
            wide[(slice(None),) * axis + (keep,)] = array
            name, array = f"{port.name}_with_{axis}", wide
            given[f"keep_{dim.dim_param}"] = keep
        given[name] = array
    return given
