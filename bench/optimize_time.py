"""The time of `opfuse optimize` beside ONNX Runtime's optimizer, on MLPs of many nodes."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from reports import OPFUSE

WIDTH = 16
REPEATS = 5


def mlp(node_count: int) -> onnx.ModelProto:
    """Layers of MatMul, Add, Relu and Div, each with weights of its own."""
    rng = np.random.default_rng(0)
    nodes, weights, value = [], [], "x"
    for layer in range(node_count // 4):
        arrays = {
            "MatMul": rng.standard_normal((WIDTH, WIDTH), np.float32),
            "Add": rng.standard_normal(WIDTH, np.float32),
            "Relu": None,
            "Div": np.array(rng.uniform(2, 3), np.float32),
        }
        for op_type, array in arrays.items():
            result, operands = f"{op_type}_{layer}", [value]
            if array is not None:
                weights.append(numpy_helper.from_array(array, f"{result}_weight"))
                operands.append(weights[-1].name)
            nodes.append(helper.make_node(op_type, operands, [result]))
            value = result
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [8, WIDTH]) for n in ("x", value))
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def with_opfuse(source: Path, target: Path) -> None:
    command = [str(OPFUSE), "optimize", str(source), "-o", str(target)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def with_onnxruntime(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def median_seconds(call: Callable[[], None]) -> float:
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[2000, 20000])
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "mlp.onnx", Path(folder) / "optimized.onnx"
        for count in parser.parse_args().nodes:
            onnx.save(mlp(count), source)
            ours = median_seconds(partial(with_opfuse, source, target))
            theirs = median_seconds(partial(with_onnxruntime, source, target))
            print(f"{count} nodes: opfuse {ours:.3f} s, ONNX Runtime {theirs:.3f} s")


if __name__ == "__main__":
    main()
