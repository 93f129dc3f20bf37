"""Runs `opfuse compare` for the benchmarks, with the GPU to itself."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from locks import Lock

ROOT = Path(__file__).resolve().parent.parent
OPFUSE = Path(os.environ.get("OPFUSE_BIN", ROOT / "build" / "bin" / "opfuse"))
TIMEOUT_S = 120


def compare(model: Path, *flags: str, is_timed: bool = True) -> dict[str, Any]:
    """The report, whatever its verdict."""
    command = [str(OPFUSE), "compare", str(model), "--json", *flags]
    with Lock("gpu", shared=not is_timed):
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT_S, check=False)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"exit {done.returncode}: {done.stdout.decode().strip()}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def verdict_fields(model: Path, *flags: str) -> dict[str, Any]:
    """For a row of results: the file against its own fp64 result."""
    report = compare(model, *flags, is_timed=False)
    return {"verdict": report["verdict"], "error": report["fused"]["error"]}


def assemble(model: Path, *flags: str) -> str:
    """Explains the model, and compiles its kernels into the cache. That needs no GPU."""
    command = [str(OPFUSE), "explain", str(model), "--assemble", "--target", "h100", *flags]
    return subprocess.check_output(command, text=True, timeout=2 * TIMEOUT_S)
