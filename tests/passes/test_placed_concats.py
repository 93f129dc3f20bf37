"""Layers store their results side by side, so that a Concat of them needs no kernel."""

import numpy as np
import pytest
from onnx import numpy_helper

import opfuse
from graphs import parse
from harness import assert_same_tensors, normal, run_onnxruntime

WEIGHTS = {"s": (32, 3, 3, 3), "u": (32, 32, 1, 1), "v": (16, 32, 3, 3), "w": (16, 48, 1, 1)}


def fire(batch):
    model = parse(f"""g (float[{batch},3,12,12] x) => (float[{batch},16,1,1] y) {{
        stem = Conv <pads = [1, 1, 1, 1]> (x, s)
        p = Conv(stem, u)  a = Relu(p)  q = Conv <pads = [1, 1, 1, 1]> (stem, v)  b = Relu(q)
        c = Concat <axis = 1> (a, b)  r = Conv(c, w)  y = GlobalMaxPool(r)
    }}""")
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(normal(*shape) / 8, name))
    return model


def test_no_kernel_joins_the_channels():
    report = opfuse.explain(fire(3), target="h100", products="generated", assemble=True)
    assert "store-into-place" in str(report)
    assert not [kernel for kernel in report["kernels"] if "concat" in kernel["name"]]


@pytest.mark.parametrize("batch", [3, "n"])
def test_the_parts_meet(device, batch, tmp_path):
    model, inputs = fire(batch), {"x": normal(3, 3, 12, 12)}
    ranges = {"n": (2, 2, 4)} if batch == "n" else {}
    opfuse.write_plan(model, tmp_path / "plan", device=device, products="generated", dim=ranges)
    actual = opfuse.compile(tmp_path / "plan", device=device).run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs), 1e-4, 1e-4)
    assert np.ptp(actual["y"]) > 1
