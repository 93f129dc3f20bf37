"""Faults that users of ONNX tools have reported. They are described in tests/data/reported."""

import onnx
import pytest

from graphs import count_operators
from harness import DATA, assert_same_tensors, optimize_and_check, read_tensors, run_onnxruntime

CASES = sorted(path.parent for path in (DATA / "reported").glob("*/model.onnx"))

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)


def data_of(case, kind):
    return read_tensors(case / "test_data_set_0", kind)


def passes_the_checker(path):
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def test_run(opfuse, device, case):
    outputs = opfuse.run(case / "model.onnx", data_of(case, "input"), "--device", device)
    assert_same_tensors(outputs, data_of(case, "output"))


@pytest.mark.parametrize("flags", [[], ["--opset", 23, "--inline"]], ids=["same", "opset_23"])
def test_optimize(opfuse, case, flags, tmp_path):
    source, target = case / "model.onnx", tmp_path / "out.onnx"
    # A few use what only ONNX Runtime takes, such as its own operators in the standard domain.
    if passes_the_checker(source):
        optimize_and_check(opfuse, source, target, *flags)
    else:
        opfuse("optimize", source, "-o", target, *flags)
    assert_same_tensors(run_onnxruntime(target, data_of(case, "input")), data_of(case, "output"))

    before, after = onnx.load(source), onnx.load(target)
    metadata = {entry.key: entry.value for entry in before.metadata_props}
    for operator in metadata.get("optimize_keeps", "").split():
        assert count_operators(after)[operator] == count_operators(before)[operator]
