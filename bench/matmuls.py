"""The generated fp16 GEMM beside cuBLASLt's. Each result is checked at the timed size."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from reports import compare

SHAPES = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 3072, 768),
    (4096, 768, 3072),
    (128, 3072, 768),
    (1, 8192, 8192),
)
BARE = "y = Gemm <transB = 1> (x, w)"
WITH_GELU = "p = Gemm <transB = 1> (x, w, b) y = Gelu(p)"
GELU_SHAPE = (4096, 3072, 768)


def write_model(shape: tuple[int, int, int], body: str, path: Path) -> None:
    m, n, k = shape
    graph = f"g (float16[{m}, {k}] x) => (float16[{m}, {n}] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}')
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((n, k), np.float32) * k**-0.5, "b": rng.standard_normal(n)}
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float16), name))
    onnx.save(model, path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the rows as JSON")
    args = parser.parse_args()
    rows = []
    library_us: dict[tuple[int, int, int], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for shape, body in [*((shape, BARE) for shape in SHAPES), (GELU_SHAPE, WITH_GELU)]:
            write_model(shape, body, model := Path(folder) / "model.onnx")
            report = compare(model, "--device", "cuda", "--products", "generated")
            # The unfused side of a bare matmul is one tuned cuBLASLt call.
            bare_us = library_us.setdefault(shape, report["unfused"]["time_us"])
            rows.append(
                {
                    "device": report["device"],
                    "shape": shape,
                    "gelu": body == WITH_GELU,
                    "time_us": round(report["fused"]["time_us"], 1),
                    "bare_library_us": round(bare_us, 1),
                    "to_library": round(report["fused"]["time_us"] / bare_us, 3),
                    "passed": report["passed"],
                }
            )
            print(
                *(f"{key} {value}" for key, value in rows[-1].items() if key != "device"), sep="  "
            )
    mean = statistics.geometric_mean(row["to_library"] for row in rows if not row["gelu"])
    print(f"geometric mean of the bare matmuls' time over the library's: {mean:.3f}")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1) + "\n")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
