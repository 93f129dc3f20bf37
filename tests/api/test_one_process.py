"""The library shares a process with onnx, ONNX Runtime and PyTorch, which each bring a Protobuf."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import assert_same_tensors, normal, run_onnxruntime, save_linear_relu_div


# The first runs again at the end, in case loading the second has disturbed it.
@pytest.mark.parametrize("order", ["opfuse others opfuse", "others opfuse others"])
def test_all_run_in_either_order(opfuse, device, order, tmp_path):
    x = normal(5, 24)
    expected = save_linear_relu_div(tmp_path / "model.onnx", divisor=np.linspace(-3, 2, 24))(x)
    np.save(tmp_path / "x.npy", x)
    library = opfuse.path.parents[1] / "lib" / "libopfuse.so.0"
    script = Path(__file__).with_name("one_process.py")
    command = [sys.executable, script, library, device, tmp_path, *order.split()]
    assert "absent.onnx" in subprocess.check_output(command, text=True, timeout=300)
    for name in ("opfuse", "onnxruntime", "torch"):
        assert_same_tensors({"y": np.load(tmp_path / f"{name}.npy")}, expected)
    assert_same_tensors(run_onnxruntime(tmp_path / "optimized.onnx", {"x": x}), expected)
