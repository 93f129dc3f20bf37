"""Runs opfuse and the PyTorch peer side by side on the zoo's models. Method: README.md."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from pathlib import Path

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


def run_case(name: str, batch: int, settings: benchmark.Settings, models: Path) -> list[Json]:
    case, run = f"{name}:{batch}", settings.run
    paths, rows = {}, {}
    # The two batches of a model export one type each.
    for precision in settings.precisions[:: 1 if batch == 1 else -1]:
        paths[precision] = exported(name, "fp16" if precision == "fp16" else "fp32", models)
        flags = [*benchmark.flags_for(precision), *size_flags(name, batch)]
        plan = json.loads(reports.assemble(paths[precision], "--json", *flags))
        rows[precision] = {
            "chain": case,
            "family": "model",
            "class": f"batch {batch}",
            "precision": precision,
            "may_be_inconclusive": False,
            "arena_to_alive": round(plan["arena_bytes"] / plan["most_alive_bytes"], 3),
        }
    module, inputs = peers.upload(zoo.build(name), zoo.make_inputs(name, batch))
    for precision, row in rows.items():
        is_stored_device = run["device"] == benchmark.STORED_DEVICE
        stored = benchmark.stored_rows().get((case, precision), {}) if is_stored_device else {}
        if stored:
            row["floor_us"] = float(stored["floor_us"])
            row["stored_peer_us"] = float(stored["best_us"])
        try:
            if run["peer"] == "measured":
                row |= benchmark.peer_fields(peers.measure(module, inputs, precision))
                peers.release_memory()
            else:
                row["peer_us"] = float(stored["best_us"])
        except Exception as error:  # One failing case must not end the sweep.
            row["peer_failure"] = repr(error)[:400]
    # As for chains, the peer has picked cuDNN's algorithms before any check does.
    for precision, row in rows.items():
        try:
            with Lock("gpu"):
                path = paths[precision]
                row |= in_process.measure(path, module, inputs, precision, REFERENCE_SAMPLES)
                peers.release_memory()
        except Exception as error:  # As above.
            row |= {"verdict": "error", "reason": str(error)[:400]}
        results.record(settings.output, run, row)
        print(results.line(row), flush=True)
    return [results.with_ratios(row) for row in rows.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--names", nargs="+", choices=zoo.NAMES, default=zoo.NAMES)
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--precisions", nargs="+", choices=peers.PRECISIONS, default=list(peers.PRECISIONS))
    add("--jobs", type=int, default=multiprocessing.cpu_count(), help="cases in progress at once")
    add("--models", type=Path, help="keep the exports here, and reuse them")
    add("--output", type=Path, default=Path(__file__).with_name("models.json"))
    add("--stored-peer", action="store_true", help="take the peer's times from h100.tsv")
    args = parser.parse_args()
    run = benchmark.describe_run(small=False, use_stored_peer=args.stored_peer, check="pytorch")
    settings = benchmark.Settings(args.precisions, args.models, args.output, run)
    print(results.header(), flush=True)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, benchmark.start_worker, (run,)) as pool,
    ):
        jobs = [
            pool.submit(run_case, name, batch, settings, args.models or Path(scratch))
            for name, batch in product(args.names, args.batches)
        ]
        rows = [row for job in as_completed(jobs) for row in job.result()]
    print("", results.summary(rows), sep="\n")
    return int(any(map(results.is_failure, rows)))


if __name__ == "__main__":
    sys.exit(main())
