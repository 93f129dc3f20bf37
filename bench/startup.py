"""How long a model or a ranged plan takes to its first result, and an engine to a new length."""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from itertools import product
from pathlib import Path

import torch

import in_process
import models
from locks import Lock
from reports import OPFUSE
from results import Json

# isort: split
import zoo  # Importing peers puts its folder on the path.

LONGEST = 512


def first_result(name: str, dtype: str, batch: int, folder: Path) -> Json:
    """Seconds of a whole `opfuse run`, with empty caches and then with what that left."""
    path = models.exported(name, dtype, folder)
    command = [str(OPFUSE), "run", str(path), *models.size_flags(name, batch)]
    row: Json = {"model": name, "dtype": dtype, "batch": batch}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OPFUSE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for key in ("cold_s", "warm_s"):
            began = time.monotonic()
            subprocess.run(command, env=environment, capture_output=True, check=True)
            row[key] = round(time.monotonic() - began, 2)
    return row


def from_ranged_plan(folder: Path) -> Json:
    """Seconds of a whole `opfuse run` with an empty cache: the median of three."""
    with tempfile.TemporaryDirectory() as scratch:
        plan, ranges = f"{scratch}/bert.plan", ("--dim=batch=1:8:32", "--dim=seq=8:128:256")
        path = models.exported("bert_base", "fp16", folder)
        subprocess.run([OPFUSE, "compile", path, "-o", plan, *ranges], check=True)
        command = [str(OPFUSE), "run", plan, "--shape=input_ids=5,100"]
        environment = os.environ | {"OPFUSE_CACHE_DIR": f"{scratch}/cache"}
        times = []
        for _ in range(3):
            began = time.monotonic()
            subprocess.run(command, env=environment, capture_output=True, check=True)
            times.append(time.monotonic() - began)
    return {"first_result_s": round(statistics.median(times), 2)}


@torch.no_grad()
def new_lengths(folder: Path, **options: list[str]) -> Json:
    """From the call to the checked result, for each length once, in a random order."""
    path = models.exported("bert_base", "fp16", folder)
    module = zoo.build("bert_base").cuda()
    torch.manual_seed(0)

    def inputs_of(length: int) -> list[torch.Tensor]:
        ids = torch.randint(30000, (1, length), device="cuda")
        return [ids, (torch.arange(length, device="cuda")[None] <= length * 3 // 4).long()]

    lengths = [n for n in range(1, LONGEST + 1) if n != zoo.SEQ_LEN["bert_base"]]
    random.Random(0).shuffle(lengths)
    times_ms, errors, compiling = [], [], 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OPFUSE_CACHE_DIR"] = cache
        began = time.monotonic()
        with in_process.Engine(path, inputs_of(zoo.SEQ_LEN["bert_base"]), **options) as engine:
            compile_s = time.monotonic() - began
            for length in lengths:
                inputs, kernels = inputs_of(length), engine.describe()["loaded_kernels"]
                expected = module(*inputs)
                result = torch.full_like(expected, torch.nan, dtype=torch.float16)
                torch.cuda.synchronize()
                began = time.monotonic()
                engine.runner(inputs, result)()
                torch.cuda.synchronize()
                times_ms.append((time.monotonic() - began) * 1e3)
                errors.append((result - expected).norm() / expected.norm())
                compiling += engine.describe()["loaded_kernels"] > kernels
    return {
        "compile_s": round(compile_s, 1),
        "median_ms": round(statistics.median(times_ms), 1),
        "ninth_decile_ms": round(statistics.quantiles(times_ms, n=10)[-1], 1),
        "worst_ms": round(max(times_ms), 1),
        "lengths_that_compiled": compiling,
        "largest_error": torch.stack(errors).max().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="keeps the exports")
    parser.add_argument("--names", nargs="*", choices=zoo.NAMES, default=zoo.NAMES)
    parser.add_argument("--dtypes", nargs="+", choices=zoo.DTYPES, default=list(zoo.DTYPES))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    report: Json = {"first_result": []}
    with Lock("gpu"):
        report["ranged_plan"] = from_ranged_plan(args.models)
        print(report["ranged_plan"], flush=True)
        report["new_lengths"] = new_lengths(args.models)
        report["in_range"] = new_lengths(args.models, dim=[f"seq=1:128:{LONGEST}", "batch=1"])
        print(report["new_lengths"], report["in_range"], sep="\n", flush=True)
        for dtype, name in product(args.dtypes, args.names):
            report["first_result"].append(first_result(name, dtype, args.batch, args.models))
            print(report["first_result"][-1], flush=True)
    if args.output:
        args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
