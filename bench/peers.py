"""Times PyTorch eager and torch.compile on the chains and the zoo. Method: README.md."""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from locks import Lock

MODELS = Path(__file__).resolve().parent.parent / "models"
sys.path += [str(MODELS / folder) for folder in ("suite", "zoo", "field")]

PRECISIONS = ("fp32", "tf32", "fp16")
L2_FLUSH_BYTES = 256 << 20


def warm_up() -> None:
    """Starts CUDA and cuBLAS, which is slow, beside other processes that are doing the same."""
    with Lock("gpu", shared=True):
        square = torch.ones(64, 64, device="cuda")
        torch.addmm(square[0], square, square)
        torch.cuda.synchronize()


def median_us(call: Callable[[], Tensor]) -> float:
    """Median time of one CUDA graph replay of `call`, with L2 flushed before each."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return replay_us(graph.replay)


def replay_us(replay: Callable[[], object]) -> float:
    flush = torch.empty(L2_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    times: list[float] = []
    while len(times) < 7 or (len(times) < 25 and sum(times) < 60):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(statistics.median(times) * 1e3, 1)


def _time_compiled(
    model: nn.Module, inputs: tuple[Tensor, ...], freezing: bool, gpu: Lock
) -> dict[str, Any]:
    """Takes `gpu` between compiling and the first run, so that compiling overlaps with others."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    config.freezing = freezing
    config.compile_threads = 1
    torch.compiler.reset()
    row: dict[str, Any] = {"freezing": freezing}
    began = time.monotonic()

    def compile_then_lock(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        compiled = compile_fx(graph, examples)
        row["compile_s"] = round(time.monotonic() - began, 1)
        gpu.acquire()
        return compiled

    compiled = torch.compile(model, backend=compile_then_lock, fullgraph=True, dynamic=False)
    row["compile_us"] = median_us(lambda: compiled(*inputs))
    return row


def _time_bias_relu(model: nn.Module, x: Tensor) -> float:
    """The model's one Linear and a ReLU, as a bare cuBLASLt call."""
    (linear,) = (module for module in model.modules() if isinstance(module, nn.Linear))
    return median_us(lambda: torch._addmm_activation(linear.bias, x, linear.weight.t()))


@torch.no_grad()
def measure(
    model: nn.Module, inputs: tuple[Tensor, ...], precision: str, with_bias_relu: bool = False
) -> dict[str, Any]:
    """The times of an fp32 model, which with its inputs is on the GPU. `best_us` is the least."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    with Lock("gpu"):
        model = deepcopy(model).to(torch.float16 if precision == "fp16" else torch.float32)
        if precision == "fp16":
            inputs = tuple(x.half() if x.is_floating_point() else x for x in inputs)
        torch.cuda.synchronize()
    with Lock("gpu", deferred=True) as gpu:
        # Inductor's weight folding fails on some transposed convolutions.
        for freezing in (True, False):
            try:
                row = _time_compiled(model, inputs, freezing, gpu)
                break
            except Exception as error:  # Eager is then the baseline, and the row says why.
                row = {"compile_error": repr(error)[:300]}
        gpu.acquire()
        try:
            row["eager_us"] = median_us(lambda: model(*inputs))
        except RuntimeError as error:  # A model that copies from the host has no CUDA graph.
            row["eager_graph_error"] = repr(error)[-300:]
            row["eager_us"] = replay_us(lambda: model(*inputs))
        row["best_us"] = min(row["eager_us"], row.get("compile_us", row["eager_us"]))
        if with_bias_relu:
            row["bias_relu_us"] = _time_bias_relu(model, inputs[0])
    return row


def release_memory() -> None:
    """Traced modules are in reference cycles, and hold gigabytes that other processes need."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def upload(model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[nn.Module, tuple[Tensor, ...]]:
    with Lock("gpu"):
        return model.cuda(), tuple(x.cuda() for x in inputs)


def run_case(case: str, precisions: list[str], out: Path) -> None:
    """`case` is a chain id, or a zoo model as NAME:BATCH."""
    torch.set_num_threads(2)
    if case.isdigit():
        import chains

        chain = chains.load()[int(case) - 1]
        model, inputs = upload(chains.build(chain), chains.make_inputs(chain))
    else:
        import zoo

        name, batch = case.split(":")
        model, inputs = upload(zoo.build(name), zoo.make_inputs(name, int(batch)))
    for precision in precisions:
        row = {"case": case, "precision": precision, **measure(model, inputs, precision)}
        release_memory()
        with out.open("a") as rows:
            print(json.dumps(row), file=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="JSON Lines file, appended to")
    parser.add_argument("cases", nargs="+", help="chain ids, or zoo models as NAME:BATCH")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--jobs", type=int, default=4)
    args = parser.parse_args()
    work = [(case, args.precisions, args.out) for case in args.cases]
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        pool.starmap(run_case, work, chunksize=1)


if __name__ == "__main__":
    main()
