"""Networks beyond the zoo in fp16, against the fastest of PyTorch and ONNX Runtime."""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from copy import deepcopy
from pathlib import Path

import torch

import benchmark
import in_process
import ort_peer
import peers
import reports
import results
from locks import Lock
from results import Json

# isort: split
import networks  # Importing peers puts its folder on the path.
from unseen import UNSEEN

NETWORKS = networks.NETWORKS | UNSEEN
STORED = Path(__file__).with_name("field.json")


def exported(name: str, module: torch.nn.Module, models: Path) -> Path:
    folder = models / "field" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        networks.export(deepcopy(module), NETWORKS[name][1], torch.float16, draft / f"{name}.onnx")
        draft.replace(folder)
    return folder / f"{name}.onnx"


def time_peers(
    path: Path, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], provider: str | None
) -> Json:
    times = peers.measure(module, inputs, "fp16")
    peers.release_memory()
    if provider:
        with Lock("gpu"):
            halves = [x.half() if x.is_floating_point() else x for x in inputs]
            times[provider] = ort_peer.best_us(path, provider, halves, peers.replay_us)
        times["best_us"] = min(times["best_us"], times[provider])
    return benchmark.peer_fields(times)


def stored_peers(name: str) -> Json:
    (row,) = (row for row in results.load(STORED)["rows"] if row["chain"] == name)
    return {key: row[key] for key in ("peer_us", "peer")}


def run_case(name: str, models: Path, provider: str | None, run: Json) -> Json:
    row: Json = {"chain": name, "family": "field", "precision": "fp16"}
    row |= {"class": "unseen" if name in UNSEEN else "plain", "may_be_inconclusive": False}
    try:
        module = networks.build(NETWORKS[name])
        path = exported(name, module, models)
        reports.assemble(path)
        module, inputs = peers.upload(
            module, networks.make_inputs(NETWORKS[name][1], torch.float32)
        )
        is_stored = run["peer"] == "stored"
        row |= stored_peers(name) if is_stored else time_peers(path, module, inputs, provider)
        with Lock("gpu"):
            # The samples of some are not independent, so the reference takes all at once.
            row |= in_process.measure(path, module, inputs, "fp16", sys.maxsize)
        # The exporter folds BatchNorm in fp16, so such a file is not quite the module.
        folds_norms = any(isinstance(part, networks.BatchNorm) for part in module.modules())
        if folds_norms and row["verdict"] != "passed":
            row |= reports.verdict_fields(path)
    except Exception as error:  # One failing case must not end the sweep.
        row |= {"verdict": "error", "reason": repr(error)[:400]}
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--names", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--provider", default=ort_peer.CUDA, help="any of ONNX Runtime's, or '' for none")
    add("--jobs", type=int, default=multiprocessing.cpu_count(), help="cases in progress at once")
    add("--models", type=Path, help="keep the exports here, and reuse them")
    add("--output", type=Path, default=STORED)
    add("--stored-peer", action="store_true", help="take the peers' times from field.json")
    args = parser.parse_args()
    run = benchmark.describe_run(small=False, use_stored_peer=args.stored_peer, check="pytorch")
    print(results.header(), flush=True)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, benchmark.start_worker, (run,)) as pool,
    ):
        models = args.models or Path(scratch)
        jobs = [pool.submit(run_case, name, models, args.provider, run) for name in args.names]
        rows = [results.report(args.output, run, job.result()) for job in as_completed(jobs)]
    print("", results.summary(rows), sep="\n")
    return int(any(map(results.is_failure, rows)))


if __name__ == "__main__":
    sys.exit(main())
