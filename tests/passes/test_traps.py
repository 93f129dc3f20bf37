"""Models on which a plausible rewrite is wrong. They are described in tests/data/traps."""

import pytest

from c_api import run
from harness import DATA, assert_same_tensors, optimize_and_check, read_tensors, run_onnxruntime

TRAPS = sorted(path.parent for path in (DATA / "traps").glob("*/model.onnx"))
# ONNX Runtime merges its casts even with optimizations off.
WRONG_IN_ONNXRUNTIME = "cast_through_integer"

pytestmark = pytest.mark.parametrize("trap", TRAPS, ids=lambda path: path.name)


def assert_runs_right(trap, model, **options):
    data = trap / "test_data_set_0"
    outputs = run(model, read_tensors(data, "input"), **options)
    assert_same_tensors(outputs, read_tensors(data, "output"))


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
def test_run(device, trap, fuse):
    assert_runs_right(trap, trap / "model.onnx", device=device, fuse=fuse)


def test_run_after_optimize(opfuse, device, trap, tmp_path):
    opfuse("optimize", trap / "model.onnx", "-o", tmp_path / "out.onnx")
    assert_runs_right(trap, tmp_path / "out.onnx", device=device)


@pytest.mark.parametrize("flags", [["--functions"], []], ids=["functions", "flat"])
def test_optimized_file_is_valid_and_right_in_onnxruntime(opfuse, trap, flags, tmp_path):
    optimized, data = tmp_path / "out.onnx", trap / "test_data_set_0"
    optimize_and_check(opfuse, trap / "model.onnx", optimized, *flags)
    if trap.name != WRONG_IN_ONNXRUNTIME:
        outputs = run_onnxruntime(optimized, read_tensors(data, "input"))
        assert_same_tensors(outputs, read_tensors(data, "output"))
