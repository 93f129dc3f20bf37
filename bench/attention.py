"""fp16 attention beside cuDNN's, each result checked at the timed size."""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import onnx
import onnx.parser
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import in_process
import peers
import reports
from locks import Lock

# Batch, heads, sequence and head size.
SHAPES = ((32, 12, 128, 64), (8, 12, 512, 64), (4, 16, 4096, 64), (4, 16, 4096, 128))


class Attention(nn.Module):
    def __init__(self, shape: tuple[int, ...], is_causal: bool) -> None:
        super().__init__()
        self.shape, self.is_causal = shape, is_causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)

    def write(self, path: Path) -> None:
        inputs = ", ".join(f"float16{list(self.shape)} {name}" for name in "qkv")
        body = f"y = Attention <is_causal = {int(self.is_causal)}> (q, k, v)"
        graph = f"g ({inputs}) => (float16{list(self.shape)} y) {{ {body} }}"
        header = '<ir_version: 11, opset_import: ["" : 23]>'
        onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)


@torch.no_grad()
def measure(module: Attention, path: Path) -> dict[str, Any]:
    inputs = [torch.randn(module.shape, device="cuda") for _ in "qkv"]
    halves = in_process.scaled_by_sample(inputs, torch.float16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        cudnn_us = peers.median_us(lambda: module(*halves))
    row = in_process.measure(path, module, inputs, "fp16", step=1)
    return {"shape": module.shape, "causal": module.is_causal, **row, "cudnn_us": cudnn_us}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the rows as JSON")
    args = parser.parse_args()
    torch.manual_seed(0)
    modules = [Attention(shape, is_causal) for is_causal, shape in product((False, True), SHAPES)]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.onnx" for number in range(len(modules))]
        for module, path in zip(modules, paths, strict=True):
            module.write(path)
        with ThreadPoolExecutor() as pool:
            list(pool.map(reports.assemble, paths))
        for module, path in zip(modules, paths, strict=True):
            with Lock("gpu"):
                rows.append(row := measure(module, path))
            shown = ("shape", "causal", "time_us", "cudnn_us", "verdict")
            print(*(f"{key} {row[key]}" for key in shown), sep="  ", flush=True)
    mean = statistics.geometric_mean(row["cudnn_us"] / row["time_us"] for row in rows)
    print(f"geometric mean of the speed against cuDNN: {mean:.3f}")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1) + "\n")
    return int(any(row["verdict"] != "passed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
