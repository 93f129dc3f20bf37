"""Profiles the zoo, and holds each kernel's predicted time against its measured one."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import reports
from locks import Lock

Json = dict[str, Any]

ZOO = reports.ROOT / "models" / "zoo"
CASES = ["fp32:1", "fp16:32", "fp16:1", "fp32:32"]
FIXED = ("name", "emitter", "detail", "bytes", "flops", "estimated_us", "predicted_us", "floor_us")
# As in codegen/scalar/roofline.h.
LAUNCH_US = 2


def zoo_flags() -> dict[str, list[str]]:
    sys.path.append(str(ZOO))
    import zoo

    lengths = {name: ["--dim", f"seq={length}"] for name, length in zoo.SEQ_LEN.items()}
    return {name: lengths.get(name, []) for name in zoo.NAMES}


def exported(name: str, args: argparse.Namespace) -> Path:
    """In fp32 and with free sizes, so that one file serves every case."""
    folder: Path = args.models / "fp32" / name
    with Lock(f"{name}-fp32"):
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            flags = ["--names", name, "--dynamic", "--exporter", args.exporter]
            command = [sys.executable, str(ZOO / "zoo.py"), "export", str(draft), *flags]
            subprocess.run(command, check=True, capture_output=True)
            draft.replace(folder)
    return folder / f"{name}.onnx"


def ask(command: str, model: Path, flags: list[str]) -> Json:
    words = [str(reports.OPFUSE), command, str(model), "--json", "--device", "cuda", *flags]
    done = subprocess.run(words, capture_output=True, timeout=reports.TIMEOUT_S, check=True)
    report: Json = json.loads(done.stdout)
    return report


def distinct_kernels(report: Json) -> list[Json]:
    alike = defaultdict(list)
    for kernel in report["kernels"]:
        alike[kernel["like"]].append(kernel)
    return [
        {key: group[0][key] for key in (*FIXED, "bound")}
        | {key: [round(one[key], 2) for one in group] for key in ("time_us", "between_marks_us")}
        | {"beats_datasheet": any(one["beats_datasheet"] for one in group)}
        for group in alike.values()
    ]


def profile(name: str, case: str, sizes: list[str], args: argparse.Namespace) -> None:
    precision, _, batch = case.partition(":")
    model = exported(name, args)
    flags = [*sizes, "--dim", f"batch={batch}", "--precision", precision]
    # Kernels compile into the cache first, so that a case has the GPU to itself only briefly.
    if args.no_tune:
        flags.append("--no-tune")
        with Lock("gpu", shared=True):
            ask("run", model, flags)
    else:
        reports.assemble(model, *flags)
    with Lock("gpu"), args.output.open("a") as output:
        report = ask("profile", model, flags)
        row = {"model": name, "batch": int(batch), "precision": precision}
        row |= {"tuned": not args.no_tune} | {key: report[key] for key in ("device", "time_us")}
        output.write(json.dumps(row | {"kernels": distinct_kernels(report)}) + "\n")


def per_launch(kernels: list[Json], field: str) -> Any:
    return np.concatenate([np.broadcast_to(one[field], len(one["time_us"])) for one in kernels])


def median_error(kernels: list[Json], predicted: Any = None) -> float:
    predicted = per_launch(kernels, "predicted_us") if predicted is None else predicted
    return float(np.median(np.abs(predicted / per_launch(kernels, "time_us") - 1)))


def best_fit(kernels: list[Json]) -> str:
    """The start and the factor with the least relative error."""
    work = per_launch(kernels, "estimated_us") - LAUNCH_US
    terms = np.stack([np.ones_like(work), work], axis=1)
    scaled = terms / per_launch(kernels, "time_us")[:, None]
    fit = np.linalg.lstsq(scaled, np.ones_like(work), rcond=None)[0]
    return f"{fit[0]:.1f} us + {fit[1]:.2f} x would give {median_error(kernels, terms @ fit):.0%}"


def summarize(rows: list[Json]) -> None:
    print(f"{'case':<36} {'kernels':>7} {'measured':>11} {'predicted':>11} {'median error':>13}")
    by_emitter = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["precision"], row["batch"], row["model"])):
        predicted = per_launch(row["kernels"], "predicted_us")
        print(
            f"{row['model']:<22} {row['batch']:>3} {row['precision']:<9} {len(predicted):>7}",
            f"{row['time_us']:>8.0f} us {predicted.sum():>8.0f} us",
            f"{median_error(row['kernels']):>13.0%}",
        )
        for kernel in row["kernels"]:
            by_emitter[kernel["emitter"], row["precision"]].append(kernel)
    print()
    for (emitter, precision), kernels in sorted(by_emitter.items()):
        print(f"{emitter:<10} {precision} {median_error(kernels):>5.0%}; {best_fit(kernels)}")
    kernels = [kernel for row in rows for kernel in row["kernels"]]
    suspects = sum(kernel["beats_datasheet"] for kernel in kernels)
    print(f"\nThe median error is {median_error(kernels):.1%} over {len(rows)} cases.")
    print(f"{suspects} kernels beat the datasheet.")


def measure(args: argparse.Namespace) -> bool:
    """Returns whether every case ran."""
    flags = zoo_flags()
    args.output.write_text("")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        args.models = args.models or Path(scratch)
        cases = product(args.cases, args.names or flags)
        jobs = [pool.submit(profile, name, case, flags[name], args) for case, name in cases]
    errors = [error for job in jobs if (error := job.exception())]
    for error in errors:
        print(error, getattr(error, "stderr", ""), file=sys.stderr)
    return not errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--names", nargs="+", help="of the zoo's models (default: all)")
    add("--cases", nargs="+", default=CASES, metavar="PRECISION:BATCH")
    add("--exporter", choices=["dynamo", "torchscript"], default="dynamo")
    add("--no-tune", action="store_true", help="take the cost model's choices, which is quicker")
    add("--jobs", type=int, default=16, help="cases in progress at once")
    add("--models", type=Path, help="keep the exports here, and reuse them")
    add("--output", type=Path, default=Path(__file__).with_name("forecast.jsonl"))
    add("--print", action="store_true", help="only print the output of an earlier run again")
    args = parser.parse_args()
    is_whole = args.print or measure(args)
    if rows := [json.loads(line) for line in args.output.read_text().splitlines()]:
        summarize(rows)
    return int(not is_whole)


if __name__ == "__main__":
    sys.exit(main())
