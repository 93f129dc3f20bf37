"""A seeded part of the comparisons with aot_eager. Their programs run any number."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch_programs import check_program

MODULES = (
    "nn.AdaptiveAvgPool2d nn.AvgPool2d nn.BatchNorm2d nn.Conv2d nn.ConvTranspose2d nn.ELU "
    "nn.Embedding nn.GroupNorm nn.InstanceNorm1d nn.LayerNorm nn.Linear nn.MaxPool2d nn.RMSNorm "
    "nn.ReflectionPad2d nn.TransformerEncoderLayer"
)
OPERATORS = (
    "addmm any arange argmax cat clamp constant_pad_nd cumsum flip gather index_select max pow "
    "remainder repeat select_scatter slice_scatter tril var_mean __getitem__"
)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed, device):
    usage = check_program(seed, device)
    assert usage.runs
    left = {name for message in usage.fallbacks for name in re.findall(r"aten\.(\w+)", message)}
    assert left <= {"sort", "diagonal_scatter", "as_strided_scatter"}


@pytest.mark.parametrize(
    ("kind", "names"),
    [("modules", MODULES), ("operators", OPERATORS)],
    ids=["modules", "operators"],
)
def test_pytorchs_samples(kind, names, device):
    program = Path(__file__).with_name("torch_samples.py")
    done = subprocess.run(
        [sys.executable, program, kind, *names.split(), "--samples", "2", "--device", device],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [report for report in reports if "failed" in report] == []
    assert done.returncode == 0, done.stderr
    assert {report["name"] for report in reports if report["runs"]} == set(names.split())
