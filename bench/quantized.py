"""Quantized networks against the same networks in fp16. Method: README.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor

import in_process
import models
import peers
import quantize
import reports
from results import Json

# isort: split
import zoo  # Importing peers puts its folder on the path.

NAMES = ("resnet50_int8_qdq", "bert_base_int8", "bert_base_fp8", "minilm_int8_dynamic")
# A value that moves by one step changes all layers behind it, so two right results differ. A result
# may be this many times as far from the reference as one with another order of rounding is.
MOST_ERROR_RATIO, LEAST_TOLERANCE = 2, 1e-2


@dataclass
class Case:
    name: str
    quantized: Path
    twin: Path
    inputs: list[Tensor]
    checked_samples: int  # They are independent, unless a range is taken over the batch.


def port_names(path: Path) -> list[str]:
    return [port.name for port in onnx.load(path, load_external_data=False).graph.input]


def as_arrays(path: Path, inputs: list[Tensor], samples: int) -> quantize.Inputs:
    return {name: x[-samples:].numpy() for name, x in zip(port_names(path), inputs, strict=True)}


def make_cases(name: str, files: Path, exports: Path) -> Iterator[Case]:
    path = exports / f"{name}.onnx"
    if name == "resnet50_int8_qdq":
        twin = models.exported("resnet50", "fp16", exports)
        for batch in (32, 256):
            yield Case(name, files / path.name, twin, [torch.randn(batch, 3, 224, 224)], 2)
    elif name == "minilm_int8_dynamic":
        published = files / path.name
        onnx.save(quantize.without_dynamic_quantizers(onnx.load(published)), path)
        twin = exports / "minilm_fp16.onnx"
        convert = ["optimize", str(path), "-o", str(twin), "--precision", "fp16"]
        subprocess.run([reports.OPFUSE, *convert], check=True, stdout=subprocess.DEVNULL)
        inputs = [torch.from_numpy(np.load(files / name / f"{x}.npy")) for x in port_names(path)]
        yield Case(name, published, twin, inputs, len(inputs[0]))
    else:
        twin = models.exported("bert_base", "fp16", exports)
        inputs = list(zoo.make_inputs("bert_base", 32))
        to = TensorProto.INT8 if name.endswith("int8") else TensorProto.FLOAT8E4M3FN
        if not path.exists():
            calibration = as_arrays(twin, inputs, 1)
            onnx.save(quantize.with_static_quantizers(onnx.load(twin), to, calibration), path)
        yield Case(name, path, twin, inputs, 1)


def reference(case: Case) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = quantize.in_fp32(onnx.load(case.quantized)).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = as_arrays(case.quantized, case.inputs, case.checked_samples)
    return np.asarray(session.run(None, inputs)[0], np.float64)


def run(path: Path, inputs: list[Tensor], **options: str) -> tuple[Tensor, float, int]:
    """The output, the time and the number of kernels."""
    with in_process.Engine(path, inputs, **options) as engine:
        result = engine.poisoned_output(inputs)
        enqueue = engine.runner(inputs, result)
        enqueue()
        return result, peers.replay_us(enqueue), engine.describe()["kernels"]


def measure(case: Case, expected: np.ndarray) -> Json:
    def error(result: Tensor) -> float:
        difference = result[-case.checked_samples :].double().cpu().numpy() - expected
        return float(np.linalg.norm(difference) / np.linalg.norm(expected))

    inputs = [x.cuda() for x in case.inputs]
    result, time_us, kernels = run(case.quantized, inputs)
    halves = [x.half() if x.is_floating_point() else x for x in inputs]
    fp16_us = run(case.twin, halves)[1]
    samples = [x[-case.checked_samples :].contiguous() for x in inputs]
    unfused_error = error(run(case.quantized, samples, fuse="false", tune="false")[0])
    tolerance = max(MOST_ERROR_RATIO * unfused_error, LEAST_TOLERANCE)
    return {
        "model": case.name,
        "batch": len(inputs[0]),
        "kernels": kernels,
        "time_us": time_us,
        "fp16_us": fp16_us,
        "speedup": round(fp16_us / time_us, 2),
        "error": error(result),
        "unfused_error": unfused_error,
        "passed": error(result) <= tolerance and bool(result.isfinite().all()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--files", type=Path, required=True, help="the published files, and their inputs")
    add("--names", nargs="+", choices=NAMES, default=NAMES)
    add("--models", type=Path, help="keep the exports here, and reuse them")
    add("--output", type=Path, default=Path(__file__).with_name("quantized.json"))
    args = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        exports = args.models or Path(scratch)
        cases = [case for name in args.names for case in make_cases(name, args.files, exports)]
        for case, expected in zip(cases, list(pool.map(reference, cases)), strict=True):
            rows.append(measure(case, expected))
            print(rows[-1], flush=True)
            report = {"device": torch.cuda.get_device_name(), "rows": rows}
            args.output.write_text(json.dumps(report, indent=1) + "\n")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
