"""Published files and single operators, against an ONNX Runtime provider and PyTorch.

A time is the mean wall time of a request from Python, on device tensors, until its result is ready.
Each list of requests is sent twice. It needs the package `opfuse`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
from torch import Tensor

import opfuse
import ort_peer
from results import Json

Request = dict[str, Tensor]
Case = tuple[str, Path, list[Request]]

CHECKED_REQUESTS = 3
# Against ONNX Runtime on the CPU, unless the peer itself errs by over half as much. A quantizer
# may move a value by a step, which the layers behind it carry on.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-2, 5e-2

TOP_K = """g (float[{0},{1}] x) => (float[{0},{2}] y, int64[{0},{2}] i)
    <int64[1] k = {{{2}}}> {{ y, i = TopK(x, k) }}"""
SUPPRESSION = """g (float[1,10000,4] boxes, float[1,1,10000] scores) => (int64[n,3] y)
    <int64[1] most = {300}, float[1] overlap = {0.5}> {
    y = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap) }"""


def suppress(boxes: Tensor, scores: Tensor) -> Tensor:
    corners = torchvision.ops.box_convert(boxes[0], "cxcywh", "xyxy")
    kept: Tensor = torchvision.ops.nms(corners, scores[0, 0], 0.5)
    return kept[:300]


IN_PYTORCH: dict[str, Callable[..., object]] = {
    "top_100_of_1x1000000": lambda x: x.topk(100),
    "top_50_of_64x128000": lambda x: x.topk(50),
    "nms_of_10000": suppress,
}


def in_pytorch(name: str, request: Request, device: str) -> None:
    IN_PYTORCH[name](**request)
    torch.get_device_module(device).synchronize()


def operator_cases(folder: Path, count: int) -> Iterator[Case]:
    def case(name: str, text: str, request: Request) -> Case:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
        onnx.save(model, folder / f"{name}.onnx")
        return name, folder / f"{name}.onnx", [request] * count

    for rows, length, k in [(1, 1_000_000, 100), (64, 128_000, 50)]:
        text = TOP_K.format(rows, length, k)
        yield case(f"top_{k}_of_{rows}x{length}", text, {"x": torch.randn(rows, length)})
    boxes = torch.rand(1, 10000, 4) * torch.tensor([1, 1, 0.2, 0.2])
    yield case("nms_of_10000", SUPPRESSION, {"boxes": boxes, "scores": torch.rand(1, 1, 10000)})


def varied(name: str, given: Request) -> Request:
    """Another image gives another count of boxes, and another sentence another length."""
    if name == "detector_nms":
        image = given["image"]
        return {"image": torch.randn_like(image) * image.std() + image.mean()}
    if name == "piper":
        length = torch.randint(32, given["input"].shape[1] + 1, (1,))
        return given | {"input": given["input"][:, :length].clone(), "input_lengths": length}
    return given


def file_cases(folder: Path, count: int) -> Iterator[Case]:
    for path in sorted(folder.glob("*.onnx")):
        arrays = path.with_suffix("").glob("*.npy")
        given = {array.stem: torch.from_numpy(np.load(array)) for array in arrays}
        yield path.stem, path, [given] + [varied(path.stem, given) for _ in range(count - 1)]


def mean_ms(calls: list[Callable[[], object]]) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    return round((time.perf_counter() - began) * 1e3 / len(calls), 4)


def error_of(result: Tensor, reference: Tensor) -> float:
    if result.shape != reference.shape:
        return float("inf")
    return float((result.double() - reference.double()).norm() / reference.double().norm())


def measure(case: Case, provider: str, device: str) -> Json:
    name, path, on_host = case
    requests = [{port: x.to(device) for port, x in request.items()} for request in on_host]
    engine = opfuse.compile(path, requests[0], device=device)
    options = {"cudnn_conv_algo_search": "HEURISTIC"} if provider == ort_peer.CUDA else {}
    peer = ort_peer.Session(path, provider, options)
    sides: dict[str, list[Callable[[], object]]] = {
        "opfuse_ms": [partial(engine.run, request) for request in requests],
        "peer_ms": [partial(run_bound, peer, request) for request in requests],
    }
    if name in IN_PYTORCH:
        sides["pytorch_ms"] = [partial(in_pytorch, name, request, device) for request in requests]
    row: Json = {"case": name} | {
        side: [mean_ms(calls), mean_ms(calls)] for side, calls in sides.items()
    }
    reference = ort_peer.Session(path, ort_peer.CPU, {})
    own, peers = [], []
    for request in requests[:CHECKED_REQUESTS]:
        expected = reference.outputs(request)[0]
        result = torch.from_dlpack(next(iter(engine.run(request).values()))).cpu()
        own.append(error_of(result, expected))
        peers.append(error_of(peer.outputs(request)[0], expected))
    # Scores that tie within rounding can change one request's order of boxes.
    error, peer_error = statistics.median(own), statistics.median(peers)
    nodes = onnx.load(path, load_external_data=False).graph.node
    quantizes = any(node.op_type.endswith("QuantizeLinear") for node in nodes)
    tolerance = QUANTIZED_TOLERANCE if quantizes else TOLERANCE
    return row | {
        "plans": engine.describe()["plans"],
        "error": error,
        "passed": error < 1 and error <= max(tolerance, 2 * peer_error),
    }


def run_bound(session: ort_peer.Session, request: Request) -> None:
    session.runner(request)()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--files", type=Path, help="a folder of NAME.onnx, with the inputs as NAME/INPUT.npy")
    add("--names", nargs="+", help="only these cases")
    add("--provider", default=ort_peer.CUDA, help="any of ONNX Runtime's")
    add("--requests", type=int, default=50)
    add("--output", type=Path, default=Path(__file__).with_name("published.json"))
    args = parser.parse_args()
    device = "cpu" if args.provider == ort_peer.CPU else "cuda"
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        cases = list(operator_cases(Path(scratch), args.requests))
        cases += file_cases(args.files, args.requests) if args.files else []
        for case in cases:
            if args.names and case[0] not in args.names:
                continue
            rows.append(measure(case, args.provider, device))
            print(rows[-1], flush=True)
            run = {
                "device": device if device == "cpu" else torch.cuda.get_device_name(),
                "provider": args.provider,
            }
            args.output.write_text(json.dumps(run | {"rows": rows}, indent=1) + "\n")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
