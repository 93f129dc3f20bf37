"""Runs opfuse and PyTorch side by side on the zoo's models. Method: README.md."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from pathlib import Path

import torch

import benchmark
import in_process
import peers
import reports
import results
from locks import Lock
from results import Json

# isort: split
import zoo  # Importing peers puts its folder on the path.

REFERENCE_SAMPLES = 4


def exported(name: str, dtype: str, models: Path) -> Path:
    """With free sizes, so that one file serves every batch."""
    folder = models / dtype / name
    with Lock(f"{name}-{dtype}"):
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            zoo.export(name, draft, dynamic=True, dtype=dtype)
            draft.replace(folder)
    return folder / f"{name}.onnx"


def size_flags(name: str, batch: int) -> list[str]:
    sequence = ["--dim", f"seq={zoo.SEQ_LEN[name]}"] if name in zoo.SEQ_LEN else []
    return ["--dim", f"batch={batch}", *sequence]


def run_case(name: str, batch: int, precision: str, models: Path, run: Json) -> Json:
    case = f"{name}:{batch}"
    row: Json = {"chain": case, "family": "model", "class": f"batch {batch}"}
    row |= {"precision": precision, "may_be_inconclusive": False}
    stored = benchmark.stored_rows().get((case, precision))
    if stored and run["device"] == benchmark.STORED_DEVICE:
        row |= {"floor_us": float(stored["floor_us"]), "stored_peer_us": float(stored["best_us"])}
    try:
        path = exported(name, "fp16" if precision == "fp16" else "fp32", models)
        flags = [*benchmark.flags_for(precision), *size_flags(name, batch)]
        plan = json.loads(reports.assemble(path, "--json", *flags))
        row["arena_to_alive"] = round(plan["arena_bytes"] / plan["most_alive_bytes"], 3)
        module, inputs = peers.upload(zoo.build(name), zoo.make_inputs(name, batch))
        # As for chains, PyTorch picks cuDNN's algorithms before any check does.
        if run["peer"] == "measured":
            row |= benchmark.peer_fields(peers.measure(module, inputs, precision))
            peers.release_memory()
        else:
            row["peer_us"] = row["stored_peer_us"]
        folds_norms = any(isinstance(part, torch.nn.BatchNorm2d) for part in module.modules())
        with Lock("gpu"):
            row |= in_process.measure(path, module, inputs, precision, REFERENCE_SAMPLES)
            del module, inputs
            torch.cuda.empty_cache()
        # The exporter folds BatchNorm in fp16, so such a file is not quite the module.
        if precision == "fp16" and folds_norms and row["verdict"] != "passed":
            row |= reports.verdict_fields(path, *flags)
    except Exception as error:  # One failing case must not end the sweep.
        row |= {"verdict": "error", "reason": repr(error)[:400]}
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--names", nargs="+", choices=zoo.NAMES, default=zoo.NAMES)
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--precisions", nargs="+", choices=peers.PRECISIONS, default=["fp32", "fp16", "tf32"])
    add("--jobs", type=int, default=multiprocessing.cpu_count(), help="cases in progress at once")
    add("--models", type=Path, help="keep the exports here, and reuse them")
    add("--output", type=Path, default=Path(__file__).with_name("models.json"))
    add("--stored-peer", action="store_true", help="take PyTorch's times from h100.tsv")
    args = parser.parse_args()
    run = benchmark.describe_run(small=False, use_stored_peer=args.stored_peer, check="pytorch")
    print(results.header(), flush=True)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, benchmark.start_worker, (run,)) as pool,
    ):
        # The first cases make all the exports, and the slowest to compile come last in the zoo.
        order = product(args.batches, args.precisions, args.names[::-1])
        jobs = [
            pool.submit(run_case, name, batch, precision, args.models or Path(scratch), run)
            for batch, precision, name in order
        ]
        rows = [results.report(args.output, run, job.result()) for job in as_completed(jobs)]
    print("", results.summary(rows), sep="\n")
    return int(any(map(results.is_failure, rows)))


if __name__ == "__main__":
    sys.exit(main())
