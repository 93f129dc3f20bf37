"""Matmuls of 8-bit integers run on tensor cores, and their sums are exact."""

import numpy as np
import pytest

from c_api import run
from graphs import parse, save

CASES = {
    "one slice": ((2, 70, 200), (200, 72)),
    "slices": ((130, 1536), (1536, 96)),
    "a ragged slice": ((3, 33, 777), (777, 9)),
    "one row": ((1, 4096), (4096, 256)),
    "batches": ((2, 1, 17, 600), (3, 600, 24)),
}


def model_of(a, b):
    return parse(f"""g (uint8{list(a)} a, int8{list(b)} b, uint8 a_zero, int8 b_zero)
        => (int32{list(np.matmul(np.zeros(a), np.zeros(b)).shape)} y) {{
        y = MatMulInteger(a, b, a_zero, b_zero) }}""")


@pytest.mark.parametrize("products", ["generated", "library"])
@pytest.mark.parametrize("shapes", CASES.values(), ids=CASES)
def test_sums_are_exact_at_the_ends_of_the_range(shapes, products, device, tmp_path):
    # Nearly every product is near the largest, and many are odd.
    random = np.random.default_rng(0)
    a = random.integers(250, 256, shapes[0]).astype(np.uint8)
    b = random.integers(122, 128, shapes[1]).astype(np.int8)
    a[..., ::50] = 1
    zeros = {"a_zero": np.array(0, np.uint8), "b_zero": np.array(-128, np.int8)}
    path = save(model_of(*shapes), tmp_path)
    outputs = run(path, {"a": a, "b": b} | zeros, device=device, products=products, tune=False)
    np.testing.assert_array_equal(outputs["y"], a.astype(np.int64) @ (b.astype(np.int64) + 128))


@pytest.mark.parametrize("shapes", CASES.values(), ids=CASES)
def test_they_run_as_gemms(shapes, opfuse, tmp_path):
    report = opfuse.json("explain", save(model_of(*shapes), tmp_path), "--products", "generated")
    assert [kernel["emitter"] for kernel in report["kernels"]].count("tile") == 1


def test_larger_integers_keep_the_plain_kernel(opfuse, tmp_path):
    model = parse("g (int32[64,64] a, int32[64,64] b) => (int32[64,64] y) { y = MatMul(a, b) }")
    report = opfuse.json("explain", save(model, tmp_path), "--products", "generated")
    assert "tile" not in [kernel["emitter"] for kernel in report["kernels"]]
