"""Runs opfuse in this process on PyTorch's GPU tensors, and checks it against PyTorch in fp64.

This takes a fraction of the time of `opfuse compare`, which copies every result to the host.
"""

import ctypes
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import peers
from reports import OPFUSE

# Those of docs/precision.md.
TOLERANCES = {"fp32": 2e-6, "tf32": 5e-4, "fp16": 1e-3}
DTYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int32: 6,
    torch.int64: 7,
    torch.float16: 10,
    torch.float8_e4m3fn: 17,
}


class CTensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("memory", ctypes.c_int32),
    )


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(OPFUSE.parents[1] / "lib" / "libopfuse.so"))
    loaded.opfuse_error_message.restype = ctypes.c_char_p
    loaded.opfuse_report_json.restype = ctypes.c_char_p
    loaded.opfuse_tensors_data.restype = ctypes.POINTER(CTensor)
    return loaded


def call(name: str, *args: Any) -> None:
    function = getattr(library(), f"opfuse_{name}")
    function.restype = ctypes.c_void_p
    if error := function(*args):
        raise RuntimeError(library().opfuse_error_message(ctypes.c_void_p(error)).decode())


def described(tensors: Sequence[Tensor]) -> tuple[Any, ctypes.c_size_t]:
    array = (CTensor * len(tensors))()
    for entry, tensor in zip(array, tensors, strict=True):
        entry.data, entry.rank = tensor.data_ptr(), tensor.dim()
        entry.shape = (ctypes.c_int64 * tensor.dim())(*tensor.shape)
        entry.dtype, entry.memory = DTYPES[tensor.dtype], tensor.is_cuda
    return array, ctypes.c_size_t(len(tensors))


class Engine(ExitStack):
    """A compiled and tuned model. Leaving the `with` block frees it."""

    def __init__(self, path: Path, examples: Sequence[Tensor], **options: str | list[str]) -> None:
        super().__init__()
        model = self._make("model", "model_load", bytes(path))
        chosen = self._make("options", "options_create")
        for name, values in ({"device": "cuda", "async": "true"} | options).items():
            for value in [values] if isinstance(values, str) else values:
                call("options_set", chosen, name.encode(), value.encode())
        self._engine = self._make("engine", "compile", model, chosen, *described(examples))

    def describe(self) -> dict[str, Any]:
        report = self._make("report", "engine_describe", self._engine)
        return dict(json.loads(library().opfuse_report_json(report)))

    def poisoned_output(self, inputs: Sequence[Tensor]) -> Tensor:
        shapes = self._make(
            "tensors", "engine_output_shapes", self._engine, *described(inputs), None
        )
        first = library().opfuse_tensors_data(shapes).contents
        dtype = next(dtype for dtype, code in DTYPES.items() if code == first.dtype)
        poison = math.nan if dtype.is_floating_point else -1
        return torch.full(first.shape[: first.rank], poison, dtype=dtype, device="cuda")

    def runner(self, inputs: Sequence[Tensor], *outputs: Tensor) -> Callable[[], None]:
        """A function that enqueues one run on the default stream."""
        arguments = (*described(inputs), *described(outputs), None)
        return lambda: call("engine_run_into", self._engine, *arguments)

    def _make(self, kind: str, function: str, *args: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        call(function, *args, ctypes.byref(handle))
        self.callback(getattr(library(), f"opfuse_{kind}_free"), handle)
        return handle


def scaled_by_sample(inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each sample gets a scale of its own, so that a mean cannot hide a fault."""

    def scaled(x: Tensor) -> Tensor:
        scales = torch.logspace(-1, 1, len(x), base=2, device=x.device)
        return (x * scales.reshape(-1, *[1] * (x.dim() - 1))).to(dtype)

    return [scaled(x) if x.is_floating_point() else x for x in inputs]


def errors(
    model: nn.Module, inputs: Sequence[Tensor], result: Tensor, step: int
) -> tuple[list[float], list[float]]:
    """Of `result` and of eager PyTorch: the norm and the largest element of the error, as shares
    of the reference's. The reference takes `step` samples at a time."""
    exact = deepcopy(model).double()
    squares = torch.zeros(3, dtype=torch.float64, device="cuda")
    largest = torch.zeros_like(squares)
    for first in range(0, len(result), step):
        part = [x[first : first + step] for x in inputs]
        reference = exact(*(x.double() if x.is_floating_point() else x for x in part))
        own = result[first : first + step] - reference
        for i, values in enumerate((own, model(*part) - reference, reference)):
            squares[i] += torch.linalg.vector_norm(values) ** 2
            largest[i] = torch.maximum(largest[i], torch.linalg.vector_norm(values, math.inf))
    norms, peaks = squares.sqrt(), largest
    if squares[2] > 0:
        norms, peaks = norms / norms[2], peaks / peaks[2]
    return norms[:2].tolist(), peaks[:2].tolist()


def judge(norms: list[float], peaks: list[float], tolerance: float) -> str:
    """The rule of `compare`, with eager PyTorch as the unfused side."""
    if not norms[1] <= 100 * tolerance:
        return "inconclusive"
    passed = norms[0] <= max(2 * norms[1], tolerance)
    passed &= peaks[0] <= max(4 * peaks[1], 10 * tolerance)
    return "passed" if passed else "failed"


@torch.no_grad()
def measure(
    path: Path,
    model: nn.Module,
    inputs: Sequence[Tensor],
    precision: str,
    step: int,
    **options: str,
) -> dict[str, Any]:
    """`model` is the file's, in fp32. It and its inputs are on the GPU, which is locked."""
    dtype = torch.float16 if precision == "fp16" else torch.float32
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    model, inputs = deepcopy(model).to(dtype), scaled_by_sample(inputs, dtype)
    with Engine(
        path, inputs, precision="tf32" if precision == "tf32" else "fp32", **options
    ) as engine:
        result = engine.poisoned_output(inputs)
        run = engine.runner(inputs, result)
        run()  # This records its graph.
        time_us = peers.replay_us(run)
        kernels = engine.describe()["kernels"]
    norms, peaks = errors(model, inputs, result, step)
    return {
        "verdict": judge(norms, peaks, TOLERANCES[precision]),
        "kernels": kernels,
        "time_us": time_us,
        "error": norms[0],
        "eager_error": norms[1],
    }
