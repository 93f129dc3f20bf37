"""Text traffic on bert_base in fp16: requests of changing batch and length, sent twice.

A time is the wall time of one request from Python, on GPU tensors, until its result is ready. It
needs the package `opfuse`, and a GPU to itself for the figures of memory.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

import torch

import opfuse
from results import Json

BATCHES, LENGTHS = (1, 2, 4, 8, 16, 32), range(8, 257)
RANGES = {"batch": (BATCHES[0], 8, BATCHES[-1]), "seq": (LENGTHS[0], 128, LENGTHS[-1])}
LARGEST = BATCHES[-1], LENGTHS[-1]
WIDTH, VOCABULARY = 768, 30522
CHECKED_SHAPES = 5
# Plans may differ in their order of summing, which twelve layers in fp16 carry on.
TOLERANCE = 1e-2

Shape = tuple[int, int]


class Buffers:
    """Every request uses the start of these, so that PyTorch allocates nothing meanwhile."""

    def __init__(self) -> None:
        tokens = LARGEST[0] * LARGEST[1]
        self.ids = torch.randint(VOCABULARY, (tokens,), device="cuda")
        self.mask = torch.ones_like(self.ids)
        self.output = torch.empty(tokens, WIDTH, dtype=torch.float16, device="cuda")

    def serve(self, engine: opfuse.Engine, shape: Shape) -> float:
        """Returns its milliseconds."""
        tokens = shape[0] * shape[1]
        inputs = [self.ids[:tokens].view(shape), self.mask[:tokens].view(shape)]
        output = self.output[:tokens].view(*shape, WIDTH)
        began = time.perf_counter()
        engine.run_into(inputs, output)
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    def result(self, engine: opfuse.Engine, shape: Shape) -> torch.Tensor:
        self.output.fill_(torch.nan)
        self.serve(engine, shape)
        return self.output[: shape[0] * shape[1]].float()


def device_mb() -> float:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def host_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def summary(times: list[float]) -> Json:
    ms = {"mean": statistics.mean(times), "median": statistics.median(times), "worst": max(times)}
    return {f"{name}_ms": round(figure, 3) for name, figure in ms.items()}


def error_against_fixed_plan(
    model: opfuse.Model, engine: opfuse.Engine, buffers: Buffers, shape: Shape
) -> float:
    fixed = opfuse.compile(model, dim={"batch": shape[0], "seq": shape[1]}, tune=False)
    expected = buffers.result(fixed, shape)
    return float((buffers.result(engine, shape) - expected).norm() / expected.norm())


def measure(path: Path, count: int, with_ranges: bool) -> Json:
    choose = random.Random(0)
    requests = [(choose.choice(BATCHES), choose.choice(LENGTHS)) for _ in range(count)]
    model, buffers = opfuse.Model(path), Buffers()
    idle_mb, began = device_mb(), time.perf_counter()
    engine = opfuse.compile(model, device="cuda", dim=RANGES if with_ranges else None)
    compile_s = time.perf_counter() - began
    buffers.serve(engine, LARGEST)
    engine.wait()
    largest_mb, host_before_mb = device_mb() - idle_mb, host_mb()
    passes = [summary([buffers.serve(engine, shape) for shape in requests]) for _ in range(2)]
    engine.wait()
    row = {
        "device": engine.describe()["device"],
        "requests": count,
        "shapes": len(set(requests)),
        "ranges": with_ranges,
        "compile_s": round(compile_s, 1),
        "first_pass": passes[0],
        "second_pass": passes[1],
        "plans": engine.describe()["plans"],
        "loaded_kernels": engine.describe()["loaded_kernels"],
        "device_mb_after_largest_shape": round(largest_mb),
        "device_mb_after_traffic": round(device_mb() - idle_mb),
        "host_mb_of_traffic": round(host_mb() - host_before_mb),
    }
    errors = [
        error_against_fixed_plan(model, engine, buffers, shape)
        for shape in requests[:CHECKED_SHAPES]
    ]
    return row | {"errors": errors, "passed": all(error <= TOLERANCE for error in errors)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the zoo's bert_base, exported in fp16")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--ranges", action="store_true", help="compile with ranges for both sizes")
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    row = measure(args.model, args.requests, args.ranges)
    print(row)
    if args.output:
        args.output.write_text(json.dumps(row, indent=1) + "\n")
    return int(not row["passed"])


if __name__ == "__main__":
    sys.exit(main())
