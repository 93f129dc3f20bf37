"""The field's `lstm`, a GRU of its size and a wide LSTM, against cuDNN in a CUDA graph."""

import argparse
import json
import sys
import tempfile
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn

import in_process
import ort_peer
import peers
from results import Json

# isort: split
import networks  # Importing peers puts its folder on the path.

STEPS, FEATURES, LAYERS = 256, 128, 2
CELLS = {"lstm": (nn.LSTM, 256), "gru": (nn.GRU, 256), "wide_lstm": (nn.LSTM, 1024)}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


@torch.no_grad()
def measure(name: str, batch: int, precision: str, provider: str, path: Path) -> Json:
    (layer, units), dtype = CELLS[name], DTYPES[precision]
    specs = [([STEPS, batch, FEATURES], "normal")]
    module = networks.build(
        (lambda: networks.First(layer(FEATURES, units, LAYERS, bidirectional=True)), specs)
    )
    networks.export(deepcopy(module), specs, dtype, path)
    module, inputs = peers.upload(module, networks.make_inputs(specs, torch.float32))
    row: Json = {"case": name, "batch": batch, "precision": precision}
    row |= in_process.measure(path, module, inputs, precision, sys.maxsize)
    x = inputs[0].to(dtype)
    row["cudnn_us"] = peers.median_us(partial(module.to(dtype), x))
    if provider:
        row["provider_us"] = ort_peer.best_us(path, provider, [x], peers.replay_us)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--names", nargs="+", choices=CELLS, default=list(CELLS))
    add("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--provider", default=ort_peer.CUDA, help="any of ONNX Runtime's, or '' for none")
    add("--output", type=Path, default=Path(__file__).with_name("recurrent.json"))
    args = parser.parse_args()
    rows = []
    for name, precision, batch in product(args.names, args.precisions, (1, 16)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, batch, precision, args.provider, Path(folder, "model.onnx")))
        print(rows[-1], flush=True)
        run = {"device": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}
        args.output.write_text(json.dumps(run | {"rows": rows}, indent=1) + "\n")
    return int(any(row["verdict"] != "passed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
