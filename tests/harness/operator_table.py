"""Runs ONNX's node tests on the CPU device, and rewrites the end of docs/operators.md."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from harness import ROOT
from node_cases import (
    CORRECTED,
    NOISY,
    OUTVOTED,
    all_cases,
    is_drawn,
    name_of,
    passes,
    why_refused,
    write_case,
)

PAGE = ROOT / "docs" / "operators.md"
MARK = "<!-- The rest of this page is written by tests/harness/operator_table.py. -->"


def measure(case):
    with tempfile.TemporaryDirectory() as folder:
        return passes(case, write_case(case, Path(folder) / "case"), "cpu")


def table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def summary(results):
    passed = sum(results.values())
    failed = [case for case in all_cases() if not results[case.name]]
    refused = Counter(filter(None, map(why_refused, failed)))
    noisy = [f"`{name_of(case)}`" for case in failed if name_of(case) in NOISY]
    rows = [(count, f"Refused: {why}") for why, count in refused.most_common()]
    for verdict, groups in [
        ("ONNX has since corrected them", CORRECTED),
        ("PyTorch and ONNX Runtime agree on another result", OUTVOTED),
    ]:
        for why, names in groups.items():
            listed = ", ".join(f"`{name}`" for name in names)
            rows.append((len(names), f"{verdict}: {why} ({listed})"))
    rows.append((sum(map(is_drawn, failed)), "They expect the random numbers of NumPy's generator"))
    why = "Their expected values hold more rounding error than their tolerance allows"
    rows.append((len(noisy), f"{why} ({', '.join(noisy)})"))
    return (
        f"Of the {len(results):,} node tests of onnx {onnx.__version__}, **{passed:,} pass** on "
        "the CPU device. The others:\n\n" + table(("Tests", "Why they do not pass"), *rows)
    )


def operators(results):
    by_operator = defaultdict(list)
    for case in all_cases():
        nodes = case.model.graph.node
        if len(nodes) == 1 and not nodes[0].domain and "_expanded" not in case.name:
            by_operator[nodes[0].op_type].append(results[case.name])
    rows = []
    for name, outcomes in sorted(by_operator.items()):
        rows.append((name, f"{sum(outcomes)} of {len(outcomes)}"))
    return "These are the tests that hold one node of the standard domain.\n\n" + table(
        ("Operator", "Tests that pass"), *rows
    )


def main():
    results = {case.name: measure(case) for case in all_cases()}
    start = PAGE.read_text().partition(MARK)[0]
    parts = [MARK, "## Node tests", summary(results), "## By operator", operators(results)]
    PAGE.write_text(start + "\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
