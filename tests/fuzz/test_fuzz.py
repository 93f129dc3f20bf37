"""A quick run of the fuzzer, and what longer runs have found."""

import pytest

from fuzz import Campaign, report, run_campaign
from generators import GENERATORS

FINDINGS = {
    "chains": [
        180,  # A symbolic minimum was written in a form that import did not fold again.
        1883,  # These three spelled out the division that a Reshape's -1 stands for.
        4305,
        8949,
        20975,  # The zero that an old Gemm needs was written beside an equal constant.
    ],
    "layers": [
        1001320,  # A second run moved that zero among the initializers.
        1002705,  # Two products become one behind an infinity.
    ],
}


def assert_pass(campaign, seeds):
    outcomes = run_campaign(campaign, seeds, jobs=1)
    assert not any(outcome.faults for outcome in outcomes), report(outcomes)
    assert sum(outcome.skipped is None for outcome in outcomes) >= 0.97 * len(seeds)


@pytest.mark.parametrize("kind", FINDINGS)
def test_long_graphs(device, kind):
    assert_pass(Campaign(kind, device), [*FINDINGS[kind], *range(100 if device == "cpu" else 12)])


@pytest.mark.parametrize("part", range(4))
def test_every_operator(device, part):
    rounds = 4 if device == "cpu" else 1
    assert_pass(Campaign("operators", device), range(part, rounds * len(GENERATORS), 4))
