"""`opfuse optimize` beside onnxsim, onnxslim and onnxscript's optimizer. Method: README.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from reports import OPFUSE, ROOT

sys.path.append(str(ROOT / "models" / "zoo"))
import zoo

type Json = dict[str, Any]
PUBLISHED = "all-MiniLM-L6-v2"
BATCH, SEQUENCE = 2, 16
RUNTIME_ROUNDS = 7
MOST_RUNS, ENOUGH_SECONDS = 3, 4


def with_opfuse(source: Path, target: Path, flags: Sequence[str] = ()) -> None:
    command = [str(OPFUSE), "optimize", str(source), "-o", str(target), *flags]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


# The imports of each, and its work on the paths `source` and `target`.
PEERS = {
    "onnxsim": ("onnx, onnxsim", "onnx.save(onnxsim.simplify(source)[0], target)"),
    "onnxslim": ("onnx, onnxslim", "onnx.save(onnxslim.slim(source), target)"),
    "onnxscript": (
        "onnx_ir, onnxscript.optimizer as optimizer",
        # Without external_data the result would point at the source's weights.
        "model = optimizer.optimize(onnx_ir.load(source))\n"
        "onnx_ir.save(model, target, external_data='onnxscript.onnx.data')",
    ),
}
PEER_PROGRAM = """import sys, time, {}
source, target = sys.argv[1:]
began = time.perf_counter()
{}
print(time.perf_counter() - began)"""


def with_peer(name: str, source: Path, target: Path) -> float:
    """Returns its seconds without starting Python and importing."""
    command = [sys.executable, "-c", PEER_PROGRAM.format(*PEERS[name]), str(source), str(target)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return round(float(done.stdout.split()[-1]), 3)


def operators(graph: onnx.GraphProto) -> Counter[str]:
    """Subgraphs count, and Constant nodes do not."""
    counts = Counter(node.op_type for node in graph.node if node.op_type != "Constant")
    for node in graph.node:
        for attribute in node.attribute:
            counts += operators(attribute.g)
    return counts


def count_nodes(path: Path) -> int:
    return operators(onnx.load(path, load_external_data=False).graph).total()


def file_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def inputs_of(path: Path) -> dict[str, np.ndarray[Any, Any]]:
    rng, inputs = np.random.default_rng(0), {}
    for port in onnx.load(path, load_external_data=False).graph.input:
        tensor = port.type.tensor_type
        free = iter((BATCH, SEQUENCE))
        shape = [dim.dim_value or next(free) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        if "mask" in port.name:
            values[:, 0] = 1
        inputs[port.name] = values.astype(dtype)
    return inputs


def work(path: Path, shapes: list[str]) -> tuple[int, int]:
    """The kernels and bytes moved of running the file node by node."""
    command = [str(OPFUSE), "explain", str(path), "--no-fuse", "--no-tune", "--json", *shapes]
    kernels = json.loads(subprocess.check_output(command))["kernels"]
    return len(kernels), sum(kernel["bytes"] for kernel in kernels)


def in_onnxruntime(paths: list[Path], inputs: Json) -> list[Json]:
    """Each file's time and error against the first's. They take turns, and the best run counts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    outputs = [session.run(None, inputs)[0] for session in sessions]
    best = [math.inf] * len(paths)
    for _, (i, session) in product(range(RUNTIME_ROUNDS), enumerate(sessions)):
        began = time.process_time()
        session.run(None, inputs)
        best[i] = min(best[i], time.process_time() - began)
    scale = np.linalg.norm(outputs[0])
    return [
        {"runtime": round(t / best[0], 3), "error": float(np.linalg.norm(y - outputs[0]) / scale)}
        for t, y in zip(best, outputs, strict=True)
    ]


def timed(optimize: Callable[[Path, Path], float | None], source: Path, target: Path) -> Json:
    """The best of a few runs."""
    runs: list[tuple[float, float]] = []
    while len(runs) < MOST_RUNS and sum(seconds for seconds, _ in runs) < ENOUGH_SECONDS:
        # Replacing a file, or writing behind another, would wait for the disk.
        for old in target.parent.glob(f"{target.name}*"):
            old.unlink()
        os.sync()
        began = time.perf_counter()
        working = optimize(source, target)
        seconds = round(time.perf_counter() - began, 3)
        runs.append((seconds, working or seconds))
    seconds, working = map(min, zip(*runs, strict=True))
    return {"seconds": seconds, "working_seconds": working, "nodes": count_nodes(target)}


def measure(source: Path, folder: Path) -> Json:
    row: Json = {"nodes": count_nodes(source), "peers": {}}
    for name in PEERS:
        try:
            row["peers"][name] = timed(partial(with_peer, name), source, folder / f"{name}.onnx")
        except subprocess.CalledProcessError as error:  # It is no rival on this model.
            print(f"{name} failed on {source.name}: {error.stderr[-200:]}", file=sys.stderr)
    inputs = inputs_of(source)
    shapes = [f"--shape={name}={','.join(map(str, x.shape))}" for name, x in inputs.items()]
    kernels, moved = work(source, shapes)
    variants = {"same_opset": (), "opset_23": ("--opset", "23")}
    targets = [folder / f"{name}.onnx" for name in variants]
    for (name, flags), target in zip(variants.items(), targets, strict=True):
        row[name] = timed(partial(with_opfuse, flags=flags), source, target)
        again = folder / "again" / target.name
        again.parent.mkdir(exist_ok=True)
        with_opfuse(target, again, flags)
        own_kernels, own_moved = work(target, shapes)
        row[name] |= {
            "is_final": again.read_bytes() == target.read_bytes(),
            "size": round(file_bytes(target) / file_bytes(source), 4),
            "kernels": round(own_kernels / kernels, 3),
            "bytes_moved": round(own_moved / moved, 3),
        }
    for name, result in zip(variants, in_onnxruntime([source, *targets], inputs)[1:], strict=True):
        row[name] |= result
    return row


def exported(name: str, exporter: str, dynamic: bool, tiny: bool, models: Path) -> Path:
    folder = models / f"{exporter}-{'dynamic' if dynamic else 'static'}"
    if not (folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        zoo.export(name, folder, BATCH, dynamic, exporter=exporter, tiny=tiny)
    return folder / f"{name}.onnx"


def best(row: Json, key: str) -> float:
    return float(min(peer[key] for peer in row["peers"].values()))


def means(rows: dict[str, Json]) -> dict[str, float]:
    return {
        f"{name} {key}": round(
            statistics.geometric_mean(row[name][key] / best(row, key) for row in rows.values()), 3
        )
        for name, key in product(
            ("same_opset", "opset_23"), ("nodes", "seconds", "working_seconds")
        )
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="keeps the exports")
    parser.add_argument("--names", nargs="+", default=[*zoo.NAMES, PUBLISHED])
    parser.add_argument("--exporters", nargs="+", default=["dynamo", "torchscript"])
    parser.add_argument("--shapes", nargs="+", default=["static", "dynamic"])
    parser.add_argument("--tiny", action="store_true", help="the zoo's small versions")
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    sources: dict[str, Callable[[], Path]] = {}
    for name, exporter, shapes in product(args.names, args.exporters, args.shapes):
        if name == PUBLISHED:
            sources[name] = lambda: Path(hf_hub_download(f"Xenova/{PUBLISHED}", "onnx/model.onnx"))
        else:
            export = partial(exported, name, exporter, shapes == "dynamic", args.tiny, args.models)
            sources[f"{name} {exporter} {shapes}"] = export
    rows = {}
    versions = {name: version(name) for name in (*PEERS, "onnxruntime")}
    for label, source in sources.items():
        with tempfile.TemporaryDirectory() as folder:
            row = rows[label] = measure(source(), Path(folder))
        print(label, row["nodes"], row["peers"])
        print(f"  {row['same_opset']}\n  {row['opset_23']}", flush=True)
        if args.output:
            report = {"tiny": args.tiny, "versions": versions, "means": means(rows), "rows": rows}
            args.output.write_text(json.dumps(report, indent=1) + "\n")
    print("Against the best other tool, in geometric mean:", means(rows))


if __name__ == "__main__":
    main()
