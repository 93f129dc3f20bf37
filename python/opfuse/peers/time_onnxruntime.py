"""Times ONNX Runtime as opfuse times itself: time_onnxruntime.py REQUEST.json REPLY.json."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
Run = Callable[[], object]
CUDA = "CUDAExecutionProvider"


def open_session(ort: Any, request: Json) -> Any:
    providers: list[object] = ["CPUExecutionProvider"]
    if request["gpu"] is not None and CUDA in ort.get_available_providers():
        # From 1.21 on, it can find the libraries of NVIDIA's wheels.
        if hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        providers.insert(0, (CUDA, {"device_id": request["gpu"], "use_tf32": int(request["tf32"])}))
    return ort.InferenceSession(request["model"], providers=providers)


def bound_on_gpu(ort: Any, session: Any, inputs: dict[str, Any], gpu: int) -> Run:
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda", gpu) for name, x in inputs.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", gpu)

    def run() -> object:
        session.run_with_iobinding(binding)  # It waits for the GPU.
        return values  # The binding does not keep them alive.

    return run


def measure(clients: list[Run], seconds: float, runs: int | None) -> Json:
    warm = time.perf_counter() + (0 if runs else min(seconds / 5, 0.5))
    rounds = 0
    while (rounds := rounds + 1) <= 3 or time.perf_counter() < warm:
        for run in clients:
            run()
    start = time.perf_counter()

    def serve(run: Run) -> tuple[list[float], float]:
        latencies = []
        while True:
            sent = time.perf_counter()
            run()
            now = time.perf_counter()
            latencies.append(1e6 * (now - sent))
            if len(latencies) >= runs if runs else now - start >= seconds:
                return latencies, now - start

    with ThreadPoolExecutor(len(clients)) as pool:
        served = list(pool.map(serve, clients))
    return {
        "contexts": len(clients),
        "seconds": max(end for _, end in served),
        "latencies_us": [us for latencies, _ in served for us in latencies],
    }


def reply_to(request: Json) -> Json:
    import onnxruntime as ort  # Here, so that its absence is reported like any other failure.

    inputs = {name: np.load(path) for name, path in request["inputs"].items()}
    start = time.perf_counter()
    session = open_session(ort, request)
    session.run(None, inputs)
    startup_s = time.perf_counter() - start
    provider = session.get_providers()[0]

    def client(copies: bool | None) -> Run:
        if copies is False:
            return bound_on_gpu(ort, session, inputs, request["gpu"])
        return lambda: session.run(None, inputs)

    modes: list[bool | None] = [False, True] if provider == CUDA else [None]
    return {
        "version": ort.__version__,
        "provider": provider,
        "startup_s": startup_s,
        "measurements": [
            measure([client(copies) for _ in range(count)], request["seconds"], request["runs"])
            | {"copies": copies}
            for count in request["contexts"]
            for copies in modes
        ],
    }


def main() -> None:
    request, reply = map(Path, sys.argv[1:])
    try:
        found = reply_to(json.loads(request.read_bytes()))
    except Exception as error:  # ONNX Runtime's errors have no base of their own.
        found = {"error": str(error)}
    reply.write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main()
