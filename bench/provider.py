"""The zoo in fp16 through ONNX Runtime: opfuse's provider, the CUDA provider, and opfuse alone.

A time is the median wall time of one call from Python, on GPU tensors, until its result is ready.
It needs the package `opfuse`, and the GPU build of ONNX Runtime. The CUDA provider also runs the
file that `opfuse.optimize` writes.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

import models
import opfuse
import opfuse.onnxruntime
from results import Json

# isort: split
import zoo  # Importing models puts its folder on the path.

WARM_UP, ROUNDS = 1, 15
TOLERANCE = 2e-2  # Between two runtimes that both round to fp16.
TYPES = {torch.int64: np.int64, torch.float16: np.float16}

Call = Callable[[], object]


def sizes_of(name: str, batch: int) -> dict[str, int]:
    return {"batch": batch} | ({"seq": zoo.SEQ_LEN[name]} if name in zoo.SEQ_LEN else {})


def cuda_session(path: Path) -> onnxruntime.InferenceSession:
    provider = ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})
    return onnxruntime.InferenceSession(path, providers=[provider], enable_fallback=False)


def bound(session: onnxruntime.InferenceSession, inputs: list[Tensor], output: Tensor) -> Call:
    binding = session.io_binding()
    for port, x in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_input(port.name, "cuda", 0, TYPES[x.dtype], x.shape, x.data_ptr())
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cuda", 0, np.float16, output.shape, output.data_ptr())
    return partial(session.run_with_iobinding, binding)


def medians_us(calls: dict[str, Call]) -> Json:
    """The sides take turns, since the host's speed drifts and bounds small batches."""
    times: dict[str, list[float]] = {side: [] for side in calls}
    for _, (side, call) in product(range(ROUNDS), calls.items()):
        for _ in range(WARM_UP):
            call()
        began = time.perf_counter()
        call()
        times[side].append((time.perf_counter() - began) * 1e6)
    return {f"{side}_us": round(statistics.median(each), 1) for side, each in times.items()}


def measure(name: str, batch: int, path: Path, peers: list[onnxruntime.InferenceSession]) -> Json:
    inputs = [
        x.cuda().half() if x.is_floating_point() else x.cuda() for x in zoo.make_inputs(name, batch)
    ]
    engine = opfuse.compile(path, inputs, device="cuda")
    output = torch.empty_like(torch.from_dlpack(next(iter(engine.run(inputs).values()))))
    ours = onnxruntime.InferenceSession(
        path, opfuse.onnxruntime.session_options(device="cuda"), enable_fallback=False
    )

    def alone() -> None:
        engine.run_into(inputs, output)
        engine.wait()

    calls: dict[str, Call] = {
        "cuda_provider": bound(peers[0], inputs, output),
        "cuda_provider_optimized": bound(peers[1], inputs, output),
        "library": alone,
        "provider": bound(ours, inputs, output),
    }
    row: Json = {"model": name, "batch": batch} | medians_us(calls)
    results = []
    for call in calls.values():
        output.fill_(torch.nan)
        torch.cuda.synchronize()
        call()
        results.append(output.float())
    errors = torch.stack([(x - results[0]).norm() / results[0].norm() for x in results])
    return row | {"error": float(errors.max())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the folder of the exports")
    parser.add_argument("--names", nargs="+", choices=zoo.NAMES, default=zoo.NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("provider.json"))
    args = parser.parse_args()
    paths = {name: models.exported(name, "fp16", args.models) for name in args.names}

    def peers_of(name: str) -> list[onnxruntime.InferenceSession]:
        with tempfile.TemporaryDirectory() as folder:
            opfuse.optimize(paths[name], Path(folder, "optimized.onnx"))
            return [cuda_session(paths[name]), cuda_session(Path(folder, "optimized.onnx"))]

    def assemble(case: tuple[str, int]) -> None:
        opfuse.explain(paths[case[0]], dim=sizes_of(*case), assemble=True)

    cases, rows = list(product(args.names, args.batches)), []
    with ThreadPoolExecutor() as pool:
        assembled = pool.map(assemble, cases)
        peers = dict(zip(args.names, pool.map(peers_of, args.names), strict=True))
        list(assembled)
    for name, batch in cases:
        rows.append(measure(name, batch, paths[name], peers[name]))
        print(rows[-1], flush=True)
        run = {"device": torch.cuda.get_device_name(), "onnxruntime": onnxruntime.__version__}
        args.output.write_text(json.dumps(run | {"rows": rows}, indent=1) + "\n")
    return int(not all(row["error"] <= TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
