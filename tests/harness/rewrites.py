"""Checks that rewriting a small model keeps its results, in a file and in a plan."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from c_api import run
from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, run_onnxruntime

FREE_SIZE = 3


def with_weights(model):
    """Makes constants of the inputs whose names are capitals. Returns values for the others."""
    rng, inputs = np.random.default_rng(0), {}
    for port in list(model.graph.input):
        tensor = port.type.tensor_type
        shape = [dim.dim_value or FREE_SIZE for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        # V is for variances, and for scales that keep their sign.
        values = rng.uniform(1, 2, shape) if port.name[0] == "V" else rng.uniform(-1, 1, shape)
        array = np.asarray(values > -0.5 if dtype.kind == "b" else values, dtype)
        if port.name[0].isupper():
            model.graph.input.remove(port)
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
        else:
            inputs[port.name] = array
    return inputs


@dataclass
class Rewritten:
    model: onnx.ModelProto
    operators: dict
    rules: set
    reasons: str


def rewrite(opfuse, folder, text, *flags, opset=20, ir_version=9, given=None, tolerance=1e-4):
    """`given` replaces random inputs."""
    model = parse(text, opset, ir_version)
    inputs = with_weights(model) | (given or {})
    path = save(model, folder)
    expected = run_onnxruntime(path, inputs)
    optimized = optimize(opfuse, path, folder, "--inline", *flags, again=("--inline", *flags))
    for outputs in (run_onnxruntime(optimized, inputs), run(path, inputs, device="cpu")):
        assert_same_tensors(outputs, expected, rtol=tolerance, atol=tolerance)
    report = opfuse.json("optimize", path, "-o", folder / "reported.onnx", *flags)
    after = onnx.load(optimized)
    return Rewritten(
        after,
        dict(count_operators(after)),
        {remark["rule"] for remark in report["rewrites"]},
        "\n".join(remark["reason"] for remark in report["refused"]),
    )
