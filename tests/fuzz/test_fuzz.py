"""A quick run of the fuzzer, and what longer runs have found."""

import pytest

import fuzz

BATCHES = 4
FINDINGS = [
    180,  # A symbolic minimum was written in a form that import did not fold again.
    1883,  # These three spelled out the division that a Reshape's -1 stands for.
    4305,
    8949,
    20975,  # The zero that an old Gemm needs was written beside an equal constant.
    1001320,  # A second run moved that zero among the initializers.
    1002705,  # Two products become one behind an infinity.
]


@pytest.mark.parametrize("seed", FINDINGS)
def test_findings(opfuse, device, tmp_path, seed):
    fuzz.check(opfuse, seed, device, tmp_path)


@pytest.mark.parametrize("first", [0, fuzz.FIRST_ALGEBRA_SEED])
@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(opfuse, device, tmp_path, first, batch):
    for seed in range(first + batch, first + (120 if device == "cpu" else 12), BATCHES):
        folder = tmp_path / f"seed-{seed}"
        folder.mkdir()
        fuzz.check(opfuse, seed, device, folder)
