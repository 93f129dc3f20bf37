"""Single fp16 convolutions at batch 32, beside cuDNN's, each checked at the timed size."""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.parser
import torch
from onnx import numpy_helper
from torch import Tensor, nn

import in_process
import peers
import reports
from locks import Lock

BATCH = 32


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    side: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1


def resnet50() -> list[Layer]:
    layers = [Layer(3, 64, 224, 7, 2)]
    inputs, side = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [Layer(inputs, width, side), Layer(width, width, side, 3, stride)]
        layers.append(Layer(inputs, 4 * width, side, 1, stride))
        inputs, side = 4 * width, side // stride
        layers += [
            Layer(width, inputs, side),
            Layer(inputs, width, side),
            Layer(width, width, side, 3),
        ]
    return list(dict.fromkeys(layers))


# From MobileNetV3 and ConvNeXt.
DEPTHWISE = [
    Layer(channels, channels, side, kernel, stride, channels)
    for channels, side, kernel, stride in (
        (64, 112, 3, 2),
        (72, 56, 3, 1),
        (120, 28, 5, 1),
        (96, 56, 7, 1),
    )
]


class Convolution(nn.Module):
    """With `channels_last`, its input and its result are [batch, height, width, channels]."""

    def __init__(self, layer: Layer, channels_last: bool) -> None:
        super().__init__()
        self.layer, self.channels_last = layer, channels_last
        self.conv = nn.Conv2d(
            layer.inputs,
            layer.outputs,
            layer.kernel,
            layer.stride,
            layer.kernel // 2,
            groups=layer.groups,
            bias=False,
        )
        self.conv.to(
            memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_last:
            return self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.conv(x)

    def shape(self) -> list[int]:
        side, inputs = self.layer.side, self.layer.inputs
        return [BATCH, side, side, inputs] if self.channels_last else [BATCH, inputs, side, side]

    def write(self, path: Path) -> None:
        layer, pad = self.layer, self.layer.kernel // 2
        conv = f"Conv <strides = {[layer.stride] * 2}, pads = {[pad] * 4}, group = {layer.groups}>"
        body = f"y = {conv} (x, w)"
        if self.channels_last:
            body = f"a = Transpose <perm = [0, 3, 1, 2]> (x) b = {conv} (a, w)"
            body += " y = Transpose <perm = [0, 2, 3, 1]> (b)"
        graph = f"g (float16{self.shape()} x) => (float16[?, ?, ?, ?] y) {{ {body} }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}')
        weights = self.conv.weight.detach().half().contiguous().numpy()
        model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
        onnx.save(model, path)


@torch.no_grad()
def measure(module: Convolution, path: Path) -> dict[str, Any]:
    """cuDNN goes first, or PyTorch would keep the untimed algorithm that the check picks."""
    x = torch.randn(module.shape(), device="cuda")
    peer, peer_x = deepcopy(module).cuda().half(), x.half()
    torch.backends.cudnn.benchmark = True
    cudnn_us = peers.median_us(lambda: peer(peer_x))
    moved = peer_x.nbytes + peer(peer_x).nbytes
    row = in_process.measure(path, module.cuda(), [x], "fp16", BATCH, products="generated")
    return (
        asdict(module.layer)
        | row
        | {
            "channels_last": module.channels_last,
            "cudnn_us": cudnn_us,
            "to_cudnn": round(row["time_us"] / cudnn_us, 3),
            "tb_per_s": round(moved / row["time_us"] / 1e6, 2),
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the rows as JSON")
    parser.add_argument(
        "--layouts", nargs="+", choices=["last", "first"], default=["last", "first"]
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        modules = [
            Convolution(layer, layout == "last")
            for layout in args.layouts
            for layer in resnet50() + DEPTHWISE
        ]
        paths = [Path(folder) / f"{number}.onnx" for number in range(len(modules))]
        for module, path in zip(modules, paths, strict=True):
            module.write(path)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda path: reports.assemble(path, "--products", "generated"), paths))
        for module, path in zip(modules, paths, strict=True):
            with Lock("gpu"):
                rows.append(row := measure(module, path))
            print(
                *vars(module.layer).values(),
                *(
                    f"{key} {row[key]}"
                    for key in ("channels_last", "time_us", "cudnn_us", "verdict")
                ),
                flush=True,
            )
    for layout in args.layouts:
        for kind, grouped in (("ResNet-50's", False), ("depthwise", True)):
            own = [
                r
                for r in rows
                if r["channels_last"] == (layout == "last") and (r["groups"] > 1) == grouped
            ]
            mean = statistics.geometric_mean(row["to_cudnn"] for row in own)
            print(f"{kind} layers, channels {layout}: {mean:.3f} of cuDNN's time")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1) + "\n")
    return int(any(row["verdict"] != "passed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
