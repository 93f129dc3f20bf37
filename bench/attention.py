"""fp16 attention beside cuDNN's, each result checked at the timed size.

cuDNN takes no heads of over 256, so those are timed beside PyTorch's memory-efficient kernel.
"""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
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


@dataclass(frozen=True)
class Sizes:
    batch: int
    heads: int
    sequence: int
    head_size: int
    is_causal: bool = False
    # If set, it is a decode step, and the cache has so many heads.
    cache_heads: int = 0

    def shapes(self) -> list[list[int]]:
        """Of the queries, the keys and the values."""
        queries = [self.batch, self.heads, 1 if self.cache_heads else self.sequence, self.head_size]
        keys = [self.batch, self.cache_heads or self.heads, self.sequence, self.head_size]
        return [queries, keys, keys]


SMALL_HEADS = [
    Sizes(*shape, is_causal)
    for is_causal in (False, True)
    for shape in ((32, 12, 128, 64), (8, 12, 512, 64), (4, 16, 4096, 64), (4, 16, 4096, 128))
]
LARGE_HEADS = [
    Sizes(32, 1, 256, 512),
    Sizes(1, 1, 4096, 512),
    Sizes(1, 1, 16384, 512),
    Sizes(8, 4, 1024, 320),
    Sizes(1, 16, 4096, 512, is_causal=True),
    Sizes(32, 8, 2048, 512, cache_heads=2),
]
WITHOUT_ATTENTION = {"disable-emitter": "attention"}


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The heads that share a cache become the queries of one, so that no peer copies the cache.
        joined = q.reshape(*k.shape[:2], -1, q.shape[-1])
        result = nn.functional.scaled_dot_product_attention(
            joined, k, v, is_causal=self.sizes.is_causal
        )
        return result.reshape(q.shape)

    def write(self, path: Path) -> None:
        shapes = self.sizes.shapes()
        inputs = ", ".join(f"float16{s} {name}" for s, name in zip(shapes, "qkv", strict=True))
        body = f"y = Attention <is_causal = {int(self.sizes.is_causal)}> (q, k, v)"
        graph = f"g ({inputs}) => (float16{shapes[0]} y) {{ {body} }}"
        header = '<ir_version: 11, opset_import: ["" : 23]>'
        onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)


@torch.no_grad()
def measure(module: Attention, path: Path) -> dict[str, Any]:
    inputs = [torch.randn(shape, device="cuda") for shape in module.sizes.shapes()]
    halves = in_process.scaled_by_sample(inputs, torch.float16)
    is_large = module.sizes in LARGE_HEADS
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if is_large else SDPBackend.CUDNN_ATTENTION):
        peer_us = peers.median_us(lambda: module(*halves))
    row = asdict(module.sizes) | in_process.measure(path, module, inputs, "fp16", step=1)
    if is_large:
        unfused = in_process.measure(path, module, inputs, "fp16", 1, **WITHOUT_ATTENTION)
        row["unfused_us"] = unfused["time_us"]
    return row | {"peer_us": peer_us}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the rows as JSON")
    args = parser.parse_args()
    torch.manual_seed(0)
    modules = [Attention(sizes) for sizes in SMALL_HEADS + LARGE_HEADS]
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
            shown = ("time_us", "unfused_us", "peer_us", "verdict")
            figures = (f"{key} {row[key]}" for key in shown if key in row)
            print(astuple(module.sizes), *figures, sep="  ", flush=True)
    speeds = [row["peer_us"] / row["time_us"] for row in rows[: len(SMALL_HEADS)]]
    print(f"geometric mean of the speed against cuDNN: {statistics.geometric_mean(speeds):.3f}")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1) + "\n")
    return int(any(row["verdict"] != "passed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
