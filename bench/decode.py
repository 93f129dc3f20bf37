"""One fp16 decode step of a Llama beside PyTorch's, and a cache that grows in place."""

import argparse
import json
import statistics
import sys
import time
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

import benchmark
import in_process
import models
import peers
from locks import Lock
from results import Json

# isort: split
import zoo  # Importing peers puts its folder on the path.

PAST, LONGEST = 512, 1024
GROWN_STEPS = 200


class FlatStep(nn.Module):
    def __init__(self, step: zoo.DecodeStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, ids: Tensor, positions: Tensor, *caches: Tensor) -> list[Tensor]:
        return self.step(ids, positions, list(caches))


def error(results: list[Tensor], references: list[Tensor]) -> float:
    """The largest of the outputs', where a cache counts by its new row."""
    pairs = zip(results, references, strict=True)
    return torch.stack([(a[-1] - b[-1]).norm() / b[-1].norm() for a, b in pairs]).max().item()


@torch.no_grad()
def measure(path: Path, batch: int, with_peer: bool) -> Json:
    module = FlatStep(zoo.build_decode(name=path.stem)).cuda()
    ids, positions, caches = zoo.make_decode_inputs(module.step, batch, LONGEST)
    filled = (ids, positions, *(cache[:PAST] for cache in caches))
    peer_us = peers.measure(module, filled, "fp16")["best_us"] if with_peer else None
    caches = [cache.half() for cache in caches]

    def step(past: int) -> tuple[list[Tensor], list[Tensor]]:
        """Each cache is the start of its one buffer, before and after."""
        inputs = [ids, positions.fill_(past), *(cache[:past] for cache in caches)]
        return inputs, [hidden, *(cache[: past + 1] for cache in caches)]

    hidden = torch.empty(batch, 1, module.step.model.config.hidden_size, device="cuda").half()
    inputs, outputs = step(PAST)
    sizes = [f"past=1:{PAST}:{LONGEST}", f"batch={batch}"]
    with Lock("gpu"), in_process.Engine(path, inputs, dim=sizes) as engine:
        run = engine.runner(inputs, *outputs)
        run()
        time_us = peers.replay_us(run)
        exact = deepcopy(module).double()(ids, positions, *(x.double() for x in inputs[2:]))
        errors = error(outputs, exact), error(deepcopy(module).half()(*inputs), exact)
        described, step_ms = engine.describe(), []
        for past in range(PAST + 1, PAST + 1 + GROWN_STEPS):
            inputs, outputs = step(past)
            began = time.monotonic()
            engine.runner(inputs, *outputs)()
            torch.cuda.synchronize()
            step_ms.append((time.monotonic() - began) * 1e3)
        compiled = engine.describe()["loaded_kernels"] - described["loaded_kernels"]
    weights = sum(p.numel() for p in module.step.model.layers.parameters())
    least_bytes = 2 * weights + sum(cache[:PAST].nbytes for cache in caches)
    return {
        "model": path.stem,
        "device": described["device"],
        "batch": batch,
        "past": PAST,
        "kernels": described["kernels"],
        "time_us": time_us,
        "peer_us": peer_us,
        "tb_per_s": round(least_bytes / time_us / 1e6, 2),
        "floor_us": round(least_bytes / benchmark.BYTES_PER_US, 1),
        "error": errors[0],
        "eager_error": errors[1],
        "passed": errors[0] <= max(2 * errors[1], in_process.TOLERANCES["fp16"]),
        "new_length_ms": round(statistics.median(step_ms), 1),
        "kernels_compiled_while_growing": compiled,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="keeps the export")
    parser.add_argument("--name", choices=zoo.DECODERS, default=zoo.DECODE)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--no-peer", action="store_true", help="do not time PyTorch")
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    row = measure(models.exported(args.name, "fp16", args.models), args.batch, not args.no_peer)
    print(row)
    if args.output:
        args.output.write_text(json.dumps(row, indent=1) + "\n")
    return int(not row["passed"])


if __name__ == "__main__":
    sys.exit(main())
