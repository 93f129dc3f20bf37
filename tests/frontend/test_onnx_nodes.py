"""ONNX's own node tests. Each case is right, or is refused as unsupported for a listed reason."""

import onnx
import pytest

from c_api import Model
from node_cases import all_cases, must_pass, passes, write_case

FLOOR = 1520
CHUNKS = 8


def assert_each(chunk, check):
    failures = []
    for case in all_cases()[chunk::CHUNKS]:
        try:
            check(case)
        except Exception as error:  # One run reports every case that fails.
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


def test_enough_cases_must_pass():
    assert sum(map(must_pass, all_cases())) >= FLOOR


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_cases_run(chunk, device, tmp_path):
    assert_each(chunk, lambda case: passes(case, write_case(case, tmp_path / case.name), device))


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_cases_survive_optimize(chunk, tmp_path):
    def check(case):
        original = write_case(case, tmp_path / case.name)
        optimized = original.with_name("optimized.onnx")
        with Model(original) as model:
            model.optimize(optimized)
        # onnx 1.21 infers no shape for its own test of MeanVarianceNormalization.
        onnx.checker.check_model(optimized, full_check=case.name != "test_mvn")
        passes(case, optimized, "cpu")

    assert_each(chunk, check)
