"""How close generated kernels come to memory speed. Each result is checked at the timed size."""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.parser

from reports import compare

TYPES = {"fp32": ("float", 4), "fp16": ("float16", 2)}
TENSOR_BYTES = 256 << 20
ROW_LENGTHS = (768, 1000, 4096, 12288, 32768)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: dict[str, tuple[int, ...]]
    body: str
    output: tuple[int, ...]


def cases(elements: int) -> list[Case]:
    def rows(length: int) -> tuple[int, int]:
        return math.ceil(elements / length), length

    flat, odd, square = rows(8192), rows(4099), rows(8192)
    image = (elements // (64 * 4096), 64, 64, 64)
    chain = "a = Mul(x, s) t = Add(a, b) g = Sigmoid(t) y = Mul(t, g)"
    found = [
        Case("scale_shift_silu", {"x": flat, "s": flat[1:], "b": (flat[0], 1)}, chain, flat),
        Case("scale_shift_silu_odd", {"x": odd, "s": odd[1:], "b": (odd[0], 1)}, chain, odd),
        Case("channel_silu", {"x": image, "s": (64, 1, 1), "b": (64, 1, 1)}, chain, image),
        Case("bias_gelu", {"x": flat, "b": flat[1:]}, "a = Add(x, b) y = Gelu(a)", flat),
        Case("add_tanh", {"x": flat, "z": flat}, "a = Add(x, z) y = Tanh(a)", flat),
        Case("transpose", {"x": square}, "y = Transpose(x)", square[::-1]),
        Case("transpose_1000", {"x": rows(1000)}, "y = Transpose(x)", rows(1000)[::-1]),
        Case("transpose_odd", {"x": odd}, "y = Transpose(x)", odd[::-1]),
    ]
    for length in (*ROW_LENGTHS, 4099):
        shape = rows(length)
        norm = {"x": shape, "g": (length,), "b": (length,)}
        found.append(Case(f"softmax_{length}", {"x": shape}, "y = Softmax(x)", shape))
        found.append(Case(f"layernorm_{length}", norm, "y = LayerNormalization(x, g, b)", shape))
    return found


def write_model(case: Case, element_type: str, path: Path) -> None:
    inputs = ", ".join(f"{element_type}{list(shape)} {name}" for name, shape in case.inputs.items())
    graph = f"g ({inputs}) => ({element_type}{list(case.output)} y) {{ {case.body} }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}'), path)


def measure(model: Path) -> dict[str, Any]:
    report = compare(model, "--device", "cuda")
    fused = report["fused"]
    return {
        "device": report["device"],
        "time_us": round(fused["time_us"], 1),
        "tb_per_s": round(fused["bytes"] / fused["time_us"] / 1e6, 2),
        "kernels": fused["kernels"],
        "passed": report["passed"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--precisions", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--output", type=Path, help="also write the rows as JSON")
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for precision in args.precisions:
            element_type, width = TYPES[precision]
            for case in cases(TENSOR_BYTES // width):
                if not any(part in case.name for part in args.only):
                    continue
                write_model(case, element_type, model := Path(folder) / "model.onnx")
                row = {"case": case.name, "precision": precision, **measure(model)}
                results.append(row)
                speed = f"{row['time_us']:8.1f} us {row['tb_per_s']:5.2f} TB/s"
                verdict = "" if row["passed"] else "FAILED"
                print(f"{case.name:22} {precision} {speed} {verdict}", flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(not all(row["passed"] for row in results))


if __name__ == "__main__":
    sys.exit(main())
