"""A quick run of the fuzzer, and what longer runs have found."""

import pytest

import fuzz

BATCHES = 4


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(opfuse, device, tmp_path, batch):
    for seed in range(batch, 120 if device == "cpu" else 12, BATCHES):
        folder = tmp_path / f"seed-{seed}"
        folder.mkdir()
        fuzz.check(opfuse, seed, device, folder)
