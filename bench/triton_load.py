"""Sends texts of mixed lengths to bert_base in Triton, from 64 clients over loopback.

It compares the texts per second with those of the library, which runs batches of the same sizes
and lengths from host memory. It needs the packages of tests/integrations/triton-packages.txt.
"""

import argparse
import importlib.util
import json
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray

import opfuse

LENGTHS, MOST_BATCH, INSTANCES = (32, 64, 128), 32, 2
PROCESSES, THREADS, SECONDS = 8, 8, 4
CONFIG = f"""backend: "opfuse" max_batch_size: {MOST_BATCH}
instance_group {{ kind: KIND_GPU count: {INSTANCES} }}"""


def texts(batch: int, length: int) -> dict[str, NDArray[np.int64]]:
    ids = np.tile(np.arange(length, dtype=np.int64) * 37, (batch, 1))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def connect(port: int) -> triton.InferenceServerClient:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return triton.InferenceServerClient(f"127.0.0.1:{port}", channel_args=options)


def ask(client: triton.InferenceServerClient, length: int) -> triton.InferResult:
    inputs = [
        triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x)
        for name, x in texts(1, length).items()
    ]
    return client.infer("bert", inputs)


def send(port: int, seed: int) -> None:
    """One process's clients."""

    def client(number: int) -> None:
        choose, own = random.Random(seed * THREADS + number), connect(port)
        until = time.monotonic() + SECONDS
        while time.monotonic() < until:
            ask(own, choose.choice(LENGTHS))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(client, range(THREADS)))


def batches_served(port: int) -> dict[int, int]:
    (model,) = connect(port).get_inference_statistics("bert").model_stats
    return {entry.batch_size: entry.compute_infer.count for entry in model.batch_stats}


def in_triton(repository: Path, engine: opfuse.Engine) -> list[int]:
    """The sizes of the batches that it served in the timed round."""
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        sys.exit("nvidia-pytriton is not installed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        str(Path(package.origin).parent / "tritonserver" / "bin" / "tritonserver"),
        f"--backend-directory={Path(opfuse.__file__).parent / 'backends'}",
        f"--model-repository={repository}",
        *("--allow-http=false", "--allow-metrics=false"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("Started GRPC" in line for line in server.stderr or ()):
                sys.exit("the server did not start")
            for length in LENGTHS:
                expected = engine.run(texts(1, length))["output"]
                np.testing.assert_array_equal(
                    ask(connect(port), length).as_numpy("output"), expected
                )
            with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
                list(pool.map(partial(send, port), range(PROCESSES)))
                before = batches_served(port)
                list(pool.map(partial(send, port), range(PROCESSES)))
            after = batches_served(port)
        finally:
            server.kill()
    return [size for size, count in after.items() for _ in range(count - before.get(size, 0))]


def seconds_in_library(engine: opfuse.Engine, sizes: list[int]) -> float:
    choose = random.Random(0)
    batches = [texts(size, choose.choice(LENGTHS)) for size in sizes]
    contexts = [engine.new_context() for _ in range(INSTANCES)]

    def serve(number: int) -> None:
        for batch in batches[number::INSTANCES]:
            contexts[number].run(batch, stream=2)  # CUDA's handle of each thread's own stream.

    with ThreadPoolExecutor(INSTANCES) as pool:
        list(pool.map(serve, range(INSTANCES)))
        began = time.perf_counter()
        list(pool.map(serve, range(INSTANCES)))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the zoo's bert_base, exported in fp16")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("triton.json"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "bert", "1", "model.plan")
        plan.parent.mkdir(parents=True)
        Path(folder, "bert", "config.pbtxt").write_text(CONFIG)
        ranges = {"batch": (1, 8, MOST_BATCH), "seq": LENGTHS}
        opfuse.write_plan(args.model, plan, device="cuda", dim=ranges)
        engine = opfuse.compile(plan, device="cuda")
        sizes = in_triton(Path(folder), engine)
    row = {
        "device": engine.describe()["device"],
        "clients": PROCESSES * THREADS,
        "mean_batch": round(sum(sizes) / len(sizes), 1),
        "triton_texts_per_s": round(sum(sizes) / SECONDS),
        "library_texts_per_s": round(sum(sizes) / seconds_in_library(engine, sizes)),
    }
    print(row)
    args.output.write_text(json.dumps(row, indent=1) + "\n")


if __name__ == "__main__":
    main()
