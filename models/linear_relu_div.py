"""Writes linear_relu_div.onnx, the model of `./dev demo`, beside this file."""

from pathlib import Path

import torch
from torch import Tensor, nn

BATCH, WIDTH = 1024, 256


class LinearReluDiv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.linear(x)) / 2.0


def main() -> None:
    torch.manual_seed(0)
    example = torch.empty(BATCH, WIDTH)
    program = torch.onnx.export(
        LinearReluDiv().eval(), (example,), input_names=["x"], output_names=["y"], verbose=False
    )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces hold the paths of the exporting machine.
    program.save(Path(__file__).with_suffix(".onnx"), external_data=False)


if __name__ == "__main__":
    main()
