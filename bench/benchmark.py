"""Runs opfuse and PyTorch side by side on the operator chains. Method: README.md."""

import argparse
import csv
import json
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

import in_process
import peers
import reports
import results
from locks import Lock
from reports import OPFUSE
from results import Json

# isort: split
import chains  # Importing peers puts its folder on the path.
from random_chains import FIRST_ID, random_chain

# What an H100 sustains. fp32 counts as three fp16 matmuls.
FLOPS_PER_US = {"fp32": 800e6 / 3, "tf32": 413e6, "fp16": 800e6}
BYTES_PER_US = 3.0e6
# The reference of one can cancel, and the other overflows fp16.
ILL_CONDITIONED = (23, 65)
REFERENCE_ELEMENTS = 1 << 28
RANDOM_CHAINS = 12
STORED_DEVICE = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Settings:
    precisions: list[str]
    models: Path | None
    output: Path
    run: Json


def roofline_us(chain: chains.Chain, precision: str) -> float:
    work = chains.work(chain)
    least_bytes = work.elements * (2 if precision == "fp16" else 4)
    return max(work.flops / FLOPS_PER_US[precision], least_bytes / BYTES_PER_US)


def stored_rows() -> dict[tuple[str, str], dict[str, str]]:
    """By case and precision."""
    with Path(__file__).with_name("h100.tsv").open() as table:
        return {(r["case"], r["precision"]): r for r in csv.DictReader(table, delimiter="\t")}


def stored_peer(chain: chains.Chain, precision: str) -> Json:
    row = stored_rows()[chain.stem, precision]
    return {name: float(row[name]) for name in ("eager_us", "compile_us", "best_us") if row[name]}


def has_stored_peer(chain: chains.Chain, run: Json) -> bool:
    return run["device"] == STORED_DEVICE and not run["small"] and chain.id < FIRST_ID


def family(chain: chains.Chain) -> str:
    if chain.id >= FIRST_ID:
        return "random"
    return "linear" if any("linear" in step for step in chain.steps) else "conv"


def is_linear_relu_scale(chain: chains.Chain) -> bool:
    return bool(re.fullmatch(r"linear \d+;relu;(mul|div) [\d.]+", ";".join(chain.steps)))


def exported(chain: chains.Chain, dtype: str, folder: Path) -> Path:
    """The chain's file in `folder`, exported unless it is there."""
    path = folder / f"{chain.stem}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            chains.export(chain, Path(draft), dtype)
            # The model comes after its data, so that an interrupted export is never reused.
            for file in sorted(Path(draft).iterdir(), key=lambda file: file.name == path.name):
                file.replace(folder / file.name)
    return path


def flags_for(precision: str) -> list[str]:
    return ["--precision", "tf32"] if precision == "tf32" else []


def check_with_pytorch(chain: chains.Chain, model: Path, precision: str) -> Json:
    reports.assemble(model, *flags_for(precision))
    module = chains.build(chain)
    # fp64 takes much memory, so the reference takes a few samples at a time where a chain lets it.
    step = chain.inputs[0][0]
    if family(chain) != "linear" and "reshape_as a" not in chain.steps:
        step = max(REFERENCE_ELEMENTS * step // chains.work(chain).largest, 1)
    with Lock("gpu"):
        inputs = chains.make_inputs(chain, device="cuda")
        row = in_process.measure(model, module.cuda(), inputs, precision, step)
        del module, inputs
        torch.cuda.empty_cache()
    return row


def compare(model: Path, precision: str) -> Json:
    report = reports.compare(model, *flags_for(precision))
    row = {"verdict": report["verdict"]}
    if reasons := [output["reason"] for output in report["outputs"] if output["reason"]]:
        row["reason"] = "; ".join(reasons)
    fused, unfused = report["fused"], report["unfused"]
    return row | {
        "kernels": fused["kernels"],
        "time_us": fused["time_us"] and round(fused["time_us"], 1),
        "error": fused["error"],
        "unfused_kernels": unfused["kernels"],
        "unfused_us": unfused["time_us"] and round(unfused["time_us"], 1),
        "unfused_error": unfused["error"],
        "compile_s": round(report["compile_s"], 2),
    }


def run_opfuse(chain: chains.Chain, precision: str, models: Path, run: Json) -> Json:
    dtype = "fp16" if precision == "fp16" else "fp32"
    row = {
        "chain": chain.stem,
        "family": family(chain),
        "class": chain.cls,
        "precision": precision,
        "may_be_inconclusive": chain.cls == "degenerate" or chain.id in ILL_CONDITIONED,
        "floor_us": round(roofline_us(chain, precision), 3),
    }
    try:
        model = exported(chain, dtype, models / (f"{dtype}-small" if run["small"] else dtype))
        if run["check"] == "pytorch":
            return row | check_with_pytorch(chain, model, precision)
        return row | compare(model, precision)
    except Exception as error:  # One failing case must not end the sweep.
        return row | {"verdict": "error", "reason": str(error)[:400]}


def peer_fields(times: Json) -> Json:
    bare = {"bias_relu_us": times.pop("bias_relu_us")} if "bias_relu_us" in times else {}
    return {"peer_us": times.pop("best_us"), **bare, "peer": times}


def run_chain(chain: chains.Chain, settings: Settings) -> list[Json]:
    """PyTorch goes first. It keeps the first cuDNN algorithm that it picks for a shape, which
    must be the one that it has timed, not the one that a check of opfuse makes do with."""
    run, rows = settings.run, []
    on_gpu = None
    with tempfile.TemporaryDirectory() as scratch:
        for precision in settings.precisions:
            row: Json = {}
            try:
                if run["peer"] == "stored":
                    row |= peer_fields(stored_peer(chain, precision))
                elif run["peer"] == "measured":
                    on_gpu = on_gpu or peers.upload(chains.build(chain), chains.make_inputs(chain))
                    times = peers.measure(*on_gpu, precision, is_linear_relu_scale(chain))
                    row |= peer_fields(times)
                    peers.release_memory()
                    if has_stored_peer(chain, run):
                        row["stored_peer_us"] = stored_peer(chain, precision)["best_us"]
            except Exception as error:  # As above.
                row["peer_failure"] = repr(error)[:400]
            row = run_opfuse(chain, precision, settings.models or Path(scratch), run) | row
            rows.append(results.report(settings.output, run, row))
    del on_gpu
    peers.release_memory()
    return rows


def start_worker(run: Json) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(2)
    if run["peer"] == "measured" or run["check"] == "pytorch":
        peers.warm_up()


def describe_run(small: bool, use_stored_peer: bool, check: str) -> Json:
    def ask(*flags: str) -> str:
        return subprocess.check_output([str(OPFUSE), *flags], text=True)

    device = json.loads(ask("devices", "--json"))["devices"][0]
    on_cpu = device["device"] == "cpu"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": "cpu" if on_cpu else device["name"],
        "small": small,
        "check": check,
        "peer": "stored" if use_stored_peer else "none" if on_cpu else "measured",
        "versions": {
            "opfuse": ask("--version").split()[-1],
            "torch": str(torch.__version__),
            "torch_cuda": torch.version.cuda,
            "onnx": version("onnx"),
            "onnxscript": version("onnxscript"),
        },
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if "TF32" in name or name.startswith("CUBLAS")
        },
    }


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ids", nargs="+", default=["linear"], help="as 63,9, or linear, conv or random")
    add("--check", choices=["compare", "pytorch"], default="compare", help="see README.md")
    add(
        "--precisions", nargs="+", default=peers.PRECISIONS, help="of fp32,tf32,fp16 (default: all)"
    )
    add("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 1), help="processes")
    add("--models", type=Path, metavar="DIR", help="keep the exports here, and reuse them")
    add("--output", type=Path, default=results.DEFAULT_PATH, help="the results file to merge into")
    sizes = parser.add_mutually_exclusive_group().add_argument
    sizes("--stored-peer", action="store_true", help="read h100.tsv instead of running PyTorch")
    sizes("--small", action="store_true", help="small sizes, to try the benchmark itself")
    return parser


def choose(words: list[str], known: list[str], what: str) -> list[str]:
    chosen = list(dict.fromkeys(re.findall(r"[^,\s]+", ",".join(words))))
    if not chosen or not set(chosen) <= set(known):
        raise ValueError(f"{' '.join(words)!r} is not a list of {what}")
    return chosen


def prepare(args: argparse.Namespace) -> tuple[list[chains.Chain], Settings]:
    known = chains.load() + [random_chain(seed) for seed in range(RANDOM_CHAINS)]
    table = {str(chain.id): [chain] for chain in known}
    for chain in known:
        table.setdefault(family(chain), []).append(chain)
    names = choose(args.ids, list(table), "chain ids from 1 to 100, linear, conv or random")
    chosen = list(dict.fromkeys(chain for name in names for chain in table[name]))
    precisions = choose(args.precisions, list(peers.PRECISIONS), "fp32, tf32 and fp16")
    if args.jobs < 1:
        raise ValueError("--jobs is at least 1")
    if not OPFUSE.exists():
        raise ValueError(f"{OPFUSE} is missing: run ./dev build, or set OPFUSE_BIN")
    run = describe_run(args.small, args.stored_peer, args.check)
    for old in results.load(args.output)["runs"].values():
        if (old["device"], old["small"]) != (run["device"], run["small"]):
            raise ValueError(f"{args.output} is of another device or size: choose an --output")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    chosen = [chains.small(chain) if args.small else chain for chain in chosen]
    # The largest take longest to export, so they start while the others keep the GPU busy.
    chosen.sort(key=lambda chain: -chains.work(chain).elements)
    return chosen, Settings(precisions, args.models, args.output, run)


def main() -> int:
    began = time.monotonic()
    parser = make_parser()
    args = parser.parse_args()
    try:
        chosen, settings = prepare(args)
    except ValueError as error:
        parser.error(str(error))
    print(f"{settings.run['device']}, PyTorch: {settings.run['peer']}", results.header(), sep="\n")
    sys.stdout.flush()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, start_worker, (settings.run,)) as pool:
        jobs = [pool.submit(run_chain, chain, settings) for chain in chosen]
        rows = [row for job in as_completed(jobs) for row in job.result()]
    failures = [f"{row['chain']} {row['precision']}" for row in rows if results.is_failure(row)]
    print("", results.summary(rows), "", sep="\n")
    print(f"{len(rows)} cases in {time.monotonic() - began:.0f} s, written to {args.output}")
    if failures:
        print("Failed:", ", ".join(sorted(failures)))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
