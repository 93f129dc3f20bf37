"""One row times 4-bit weights in blocks of 32, against cuBLASLt on the same weights in fp16."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper

import opfuse
import peers
from results import Json

SHAPES = [(28672, 8192), (8192, 28672), (4096, 4096), (11008, 4096)]
BLOCK, TOLERANCE = 32, 1e-3


def measure(columns: int, depth: int) -> Json:
    packed = torch.randint(256, (columns, depth // BLOCK, BLOCK // 2), device="cuda").byte()
    scales = (torch.rand(columns, depth // BLOCK, device="cuda") / 100).half()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(2)
    weights = ((codes.float() - 8) * scales[..., None]).flatten(1)
    x = torch.randn(1, depth, device="cuda").half()
    y = torch.full((1, columns), torch.nan, device="cuda").half()
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", K=depth, N=columns
    )
    node.attribute.append(helper.make_attribute("block_size", BLOCK))
    port = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT16)
    constants = [
        numpy_helper.from_array(packed.cpu().numpy(), "w"),
        numpy_helper.from_array(scales.cpu().numpy(), "s"),
    ]
    graph = helper.make_graph(
        [node], "g", [port("x", shape=x.shape)], [port("y", shape=y.shape)], constants
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    engine = opfuse.compile(helper.make_model(graph, opset_imports=opsets), device="cuda")
    engine.run_into(x, y)
    expected, halves = x.float() @ weights.T, weights.half()
    return {
        "columns": columns,
        "depth": depth,
        "time_us": peers.replay_us(partial(engine.run_into, x, y)),
        "fp16_us": peers.median_us(partial(torch.nn.functional.linear, x, halves)),
        "error": float((y - expected).norm() / expected.norm()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("packed.json"))
    args = parser.parse_args()
    rows = [measure(*shape) for shape in SHAPES]
    print(*rows, sep="\n")
    report = {"device": torch.cuda.get_device_name(), "rows": rows}
    args.output.write_text(json.dumps(report, indent=1) + "\n")
    return int(not all(row["error"] <= TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
