"""Matmuls of int8, fp8 and 4-bit operands, against cuBLASLt as PyTorch calls it."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnx.parser
import torch
from onnx import helper
from torch import Tensor

import in_process
import peers
from results import Json

BYTE_SHAPES = [(8192, 8192, 8192), (4096, 3072, 768)]
PACKED_SHAPES = [(rows, 28672, 8192) for rows in (1, 16, 128, 4096)] + [(16, 4096, 4096)]
BLOCK = 32


def model_of(graph: str, **constants: Tensor) -> onnx.ModelProto:
    imports = '["" : 21, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {graph}")
    for name, x in constants.items():
        raw = x.contiguous().flatten().view(torch.uint8).cpu().numpy().tobytes()
        model.graph.initializer.append(
            helper.make_tensor(name, in_process.DTYPES[x.dtype], x.shape, raw, True)
        )
    return model


def measure(
    model: onnx.ModelProto, x: Tensor, expected: Tensor, library: Callable[[], Tensor]
) -> Json:
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        engine = in_process.Engine(Path(file.name), [x])
    with engine:
        y = engine.poisoned_output([x])
        run = engine.runner([x], y)
        run()
        time_us, library_us = peers.replay_us(run), peers.median_us(library)
    return {
        "time_us": time_us,
        "library_us": library_us,
        "speedup": round(library_us / time_us, 2),
        "error": float((y - expected).norm() / expected.norm()),
    }


def int8(m: int, n: int, k: int) -> Json:
    x, w = (torch.randint(-128, 128, (rows, k), device="cuda").to(torch.int8) for rows in (m, n))
    graph = f"g (int8[{m},{k}] x) => (int32[{m},{n}] y) {{ y = MatMulInteger(x, w) }}"
    expected = x.double() @ w.double().T
    return measure(model_of(graph, w=w.T), x, expected, partial(torch._int_mm, x, w.T))


def fp8(m: int, n: int, k: int) -> Json:
    x, w = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    graph = f"""g (float8e4m3fn[{m},{k}] x) => (float16[{m},{n}] y) {{
        a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b) }}"""
    scale = torch.tensor(0.25, device="cuda")
    model = model_of(graph, w=w.T, s=scale.half())
    library = partial(torch._scaled_mm, x, w.T, scale, scale, out_dtype=torch.float16)
    return measure(model, x, x.double() @ w.double().T * scale**2, library)


def int4(m: int, n: int, k: int) -> Json:
    """The library multiplies the same weights in fp16."""
    packed = torch.randint(256, (n, k // BLOCK, BLOCK // 2), device="cuda").byte()
    scales = (torch.rand(n, k // BLOCK, device="cuda") / 100).half()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(2)
    weights = ((codes.float() - 8) * scales[..., None]).flatten(1)
    x = torch.randn(m, k, device="cuda").half()
    graph = f"""g (float16[{m},{k}] x) => (float16[{m},{n}] y) {{
        y = com.microsoft.MatMulNBits <K = {k}, N = {n}, block_size = {BLOCK}> (x, w, s) }}"""
    library = partial(torch.nn.functional.linear, x, weights.half())
    return measure(model_of(graph, w=packed, s=scales), x, x.float() @ weights.T, library)


# With the largest relative error that passes.
FORMS = {
    "int8": (int8, BYTE_SHAPES, 0),
    "fp8": (fp8, BYTE_SHAPES, 1e-3),
    "int4": (int4, PACKED_SHAPES, 1e-3),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    args = parser.parse_args()
    rows = []
    for form in args.forms:
        run, shapes, tolerance = FORMS[form]
        for shape in shapes:
            row = {"form": form, "shape": shape} | run(*shape)
            rows.append(row | {"passed": row["error"] <= tolerance})
            print(rows[-1], flush=True)
    report = {"device": torch.cuda.get_device_name(), "rows": rows}
    args.output.write_text(json.dumps(report, indent=1) + "\n")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
