"""Once a model is loaded, nothing that happens to its files changes a result."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opfuse
from harness import assert_same_tensors, normal, save_linear_relu_div

WIDTH = 768  # The weights take a huge page, and the bias does not.
EXTERNAL = {"save_as_external_data": True, "location": "data", "size_threshold": 0}

# In a process of its own, since a mapping of a truncated file would end it.
SCRIPT = """
import os, sys, numpy as np, opfuse
source, weights, damage, device = sys.argv[1:]
x = np.load("x.npy")
model = opfuse.Model(source)
engine = opfuse.compile(model, x[:2], device=device)
size = os.path.getsize(weights)
with open(weights, "r+b") as file:
    file.truncate(0) if damage == "truncated" else file.write(bytes(size))
opfuse.optimize(model, "later.onnx")
engines = [engine, engine.new_context()]
engines += [opfuse.compile(source, device=device) for source in (model, "later.onnx")]
np.save("y.npy", [engine.run(x)["y"] for engine in engines])
"""


@pytest.mark.parametrize("damage", ["rewritten", "truncated"])
@pytest.mark.parametrize(("source", "weights"), [("m.onnx", "data"), ("m.plan", "m.plan")])
def test_a_new_shape_has_the_loaded_weights(device, source, weights, damage, tmp_path):
    expected = save_linear_relu_div(tmp_path / "m.onnx", batch="batch", width=WIDTH, **EXTERNAL)
    x = normal(3, WIDTH)
    np.save(tmp_path / "x.npy", x)
    opfuse.write_plan(tmp_path / "m.onnx", tmp_path / "m.plan", x[:2], device=device, tune=False)
    environment = os.environ | {"PYTHONPATH": str(Path(opfuse.__file__).parents[1])}
    command = [sys.executable, "-c", SCRIPT, source, weights, damage, device]
    subprocess.check_call(command, cwd=tmp_path, env=environment)
    results = np.load(tmp_path / "y.npy")
    assert len(results) == 4
    for y in results:
        assert_same_tensors({"y": y}, expected(x))


def test_tensors_may_share_bytes_and_start_anywhere(tmp_path):
    weight = normal(4)
    (tmp_path / "data").write_bytes(b"odd" + weight.tobytes())
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[4] x) => (float[4] y) { t = Mul(x, a)  y = Add(t, b) }""")
    for name in "ab":
        tensor = numpy_helper.from_array(weight, name)
        onnx.external_data_helper.set_external_data(tensor, "data", offset=3, length=16)
        tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    onnx.save(model, tmp_path / "m.onnx")
    outputs = opfuse.compile(tmp_path / "m.onnx", device="cpu").run(weight)
    assert_same_tensors(outputs, {"y": weight * weight + weight})
