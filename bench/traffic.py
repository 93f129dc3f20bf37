"""Requests of changing sizes in fp16, sent twice: text on bert_base, or pictures on resnet50.

A time is the wall time of one request from Python, on GPU tensors, until its result is ready. It
needs the package `opfuse`, and a GPU to itself for the figures of memory. The kind `shapes` is text
with every batch to 32 and every length to 512.
"""

import argparse
import gc
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

import opfuse
from results import Json

CHECKED_SHAPES, TIMED_RUNS = 12, 15
# Plans may differ in their order of summing, which many layers in fp16 carry on.
TOLERANCE = 1e-2

Sizes = tuple[int, int]


class Text:
    """Every request uses the start of its tensors, so that PyTorch allocates nothing meanwhile."""

    names, typical = ("batch", "seq"), (8, 128)
    choices: tuple[tuple[int, ...], ...] = ((1, 2, 4, 8, 16, 32), tuple(range(8, 257)))
    width, vocabulary = 768, 30522

    def __init__(self, path: Path) -> None:
        tokens = self.choices[0][-1] * self.choices[1][-1]
        self.source: Path | bytes = path
        self.model = opfuse.Model(path)
        self.ids = torch.randint(self.vocabulary, (tokens,), device="cuda")
        self.mask = torch.ones_like(self.ids)
        self.output = torch.empty(tokens, self.width, dtype=torch.float16, device="cuda")

    def tensors(self, sizes: Sizes) -> tuple[list[Tensor], Tensor]:
        tokens = sizes[0] * sizes[1]
        inputs = [self.ids[:tokens].view(sizes), self.mask[:tokens].view(sizes)]
        return inputs, self.output[:tokens].view(*sizes, self.width)


class Shapes(Text):
    choices = (tuple(range(1, 33)), tuple(range(8, 513)))


class Pictures:
    names, typical = ("height", "width"), (512, 512)
    choices = (tuple(range(320, 801, 32)),) * 2
    classes = 1000

    def __init__(self, path: Path) -> None:
        proto = onnx.load(path)
        batch, _, height, width = proto.graph.input[0].type.tensor_type.shape.dim
        batch.dim_value, (height.dim_param, width.dim_param) = 1, self.names
        self.source: Path | bytes = proto.SerializeToString()
        self.model = opfuse.Model(proto)
        self.pixels = torch.randn(3 * self.choices[0][-1] ** 2, device="cuda").half()
        self.output = torch.empty(1, self.classes, dtype=torch.float16, device="cuda")

    def tensors(self, sizes: Sizes) -> tuple[list[Tensor], Tensor]:
        return [self.pixels[: 3 * sizes[0] * sizes[1]].view(1, 3, *sizes)], self.output


Traffic = Text | Pictures
KINDS: dict[str, Callable[[Path], Traffic]] = {"text": Text, "shapes": Shapes, "pictures": Pictures}


def serve(traffic: Traffic, engine: opfuse.Engine, sizes: Sizes) -> float:
    """Returns its milliseconds."""
    inputs, output = traffic.tensors(sizes)
    began = time.perf_counter()
    engine.run_into(inputs, output)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def device_mb() -> float:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def host_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def summary(times: list[float]) -> Json:
    ms = {"mean": statistics.mean(times), "median": statistics.median(times), "worst": max(times)}
    return {f"{name}_ms": round(figure, 3) for name, figure in ms.items()}


def gpu_us(traffic: Traffic, engine: opfuse.Engine, sizes: Sizes) -> float:
    """The GPU is kept busy while the host enqueues the run, which `engine` must not wait for."""
    inputs, output = traffic.tensors(sizes)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(2_000_000)
    start.record()
    engine.run_into(inputs, output)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1e3)


def against_fixed_plans(traffic: Traffic, ranges: Json | None, shapes: list[Sizes]) -> list[Json]:
    """The error and the GPU time, against a tuned plan for each shape alone."""
    compiled = partial(opfuse.compile, traffic.model, device="cuda", async_=True)
    dims = [dict(zip(traffic.names, sizes, strict=True)) for sizes in shapes]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda dim: opfuse.explain(traffic.model, dim=dim, assemble=True), dims))
    engine, rows = compiled(dim=ranges), []
    for sizes, dim in zip(shapes, dims, strict=True):
        output, results, times = traffic.tensors(sizes)[1], [], []
        for each in (engine, compiled(dim=dim)):
            output.fill_(torch.nan)
            times.append(statistics.median(gpu_us(traffic, each, sizes) for _ in range(TIMED_RUNS)))
            results.append(output.float())
        error = float((results[0] - results[1]).norm() / results[1].norm())
        ratio = round(times[0] / times[1], 3)
        rows.append(dim | {"error": error, "fixed_us": round(times[1]), "time_ratio": ratio})
    return rows


def in_onnxruntime(traffic: Traffic, requests: list[Sizes]) -> Json:
    """Its CUDA provider, with IOBinding and no CUDA graph."""
    provider = ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})
    session = onnxruntime.InferenceSession(traffic.source, providers=[provider])
    session.disable_fallback()
    binding, types = session.io_binding(), {torch.int64: np.int64, torch.float16: np.float16}

    def request(sizes: Sizes) -> float:
        inputs, output = traffic.tensors(sizes)
        began = time.perf_counter()
        for port, x in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_input(port.name, "cuda", 0, types[x.dtype], x.shape, x.data_ptr())
        name = session.get_outputs()[0].name
        binding.bind_output(name, "cuda", 0, np.float16, output.shape, output.data_ptr())
        session.run_with_iobinding(binding)
        return (time.perf_counter() - began) * 1e3

    passes = {name: summary(list(map(request, requests))) for name in ("first_pass", "second_pass")}
    return {"version": onnxruntime.__version__, "provider": session.get_providers()[0]} | passes


def measure(traffic: Traffic, count: int, with_ranges: bool, with_peer: bool) -> Json:
    choose, (rows, columns) = random.Random(0), traffic.choices
    requests = [(choose.choice(rows), choose.choice(columns)) for _ in range(count)]
    ranges = {
        name: (sizes[0], typical, sizes[-1])
        for name, typical, sizes in zip(
            traffic.names, traffic.typical, traffic.choices, strict=True
        )
    }
    idle_mb, began = device_mb(), time.perf_counter()
    engine = opfuse.compile(traffic.model, device="cuda", dim=ranges if with_ranges else None)
    compile_s = time.perf_counter() - began
    # A collection of PyTorch's many objects would count as the worst request.
    gc.freeze()
    serve(traffic, engine, (rows[-1], columns[-1]))
    largest_mb, host_before_mb = device_mb() - idle_mb, host_mb()
    first, kernels = [], {engine.describe()["loaded_kernels"]}
    for sizes in requests:
        first.append(serve(traffic, engine, sizes))
        kernels.add(engine.describe()["loaded_kernels"])
    second = [serve(traffic, engine, sizes) for sizes in requests]
    unseen = [requests.index(sizes) for sizes in set(requests)]
    return {
        "device": engine.describe()["device"],
        "requests": count,
        "shapes": len(unseen),
        "ranges": with_ranges,
        "compile_s": round(compile_s, 1),
        "first_pass": summary(first),
        "second_pass": summary(second),
        "extra_for_a_new_shape": summary([first[i] - second[i] for i in unseen]),
        "requests_that_compiled": len(kernels) - 1,
        "plans": engine.describe()["plans"],
        "loaded_kernels": max(kernels),
        "device_mb_after_largest_shape": round(largest_mb),
        "device_mb_after_traffic": round(device_mb() - idle_mb),
        "host_mb_of_traffic": round(host_mb() - host_before_mb),
        "checked": against_fixed_plans(traffic, ranges, requests[:CHECKED_SHAPES])
        if with_ranges
        else against_fixed_plans(traffic, None, requests[:1]),
        "onnxruntime": in_onnxruntime(traffic, requests) if with_peer else None,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument(
        "model", type=Path, help="the zoo's bert_base or resnet50, exported in fp16"
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--ranges", action="store_true", help="compile with ranges for both sizes")
    parser.add_argument("--onnxruntime", action="store_true", help="also time its CUDA provider")
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    row = measure(KINDS[args.kind](args.model), args.requests, args.ranges, args.onnxruntime)
    print(row)
    if args.output:
        args.output.write_text(json.dumps(row, indent=1) + "\n")
    return int(not all(shape["error"] <= TOLERANCE for shape in row["checked"]))


if __name__ == "__main__":
    sys.exit(main())
