"""The benchmark's chains that contain `linear`, at small sizes and from both exporters."""

import hashlib
import json
import os
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import ROOT, assert_same_tensors, optimize_and_check, run_onnxruntime

SUITE = ROOT / "models" / "suite"
CHAINS = [
    chain
    for chain in json.loads((SUITE / "chains.json").read_text())
    if any("linear" in step for step in chain["steps"])
]
# cuBLASLt's epilogue covers these whole.
LIBRARY_ONLY = {63, 76}
# These are more than one product and work on its rows: 45 has two products, and 75 reduces over
# groups, then over whole rows, and then broadcasts to a new shape.
MOST_KERNELS = {45: 4, 75: 4}


@pytest.fixture(scope="session")
def export_cache():
    """Exporting is slow, so the files are kept for as long as their makers stay the same."""
    key = hashlib.sha256()
    for name in ("chains.py", "chains.json"):
        key.update((SUITE / name).read_bytes())
    key.update(" ".join(map(version, ("torch", "onnx", "onnx-ir", "onnxscript"))).encode())
    key.update(sys.version.encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "opfuse-dev" / f"chains-{key.hexdigest()[:12]}"


def export(chain_id, exporter, dtype, cache):
    path = cache / f"{chain_id}-{exporter}-{dtype}.onnx"
    if not path.exists():
        import chains

        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as draft, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            chain = chains.small(chains.load()[chain_id - 1])
            chains.export(chain, Path(draft), dtype, exporter).replace(path)
    return path


@pytest.fixture(params=CHAINS, ids=lambda chain: f"{chain['id']}-{chain['name']}")
def chain(request):
    return request.param


@pytest.fixture(params=["dynamo", "torchscript"])
def model(request, chain, export_cache):
    return export(chain["id"], request.param, "fp32", export_cache)


def random_inputs(model):
    """Each sample has its own scale, so that a mean cannot hide a fault."""
    rng = np.random.default_rng(0)
    inputs = {}
    for port in onnx.load(model).graph.input:
        rows, columns = (dim.dim_value for dim in port.type.tensor_type.shape.dim)
        scales = np.linspace(0.5, 2, rows, dtype=np.float32)[:, None]
        inputs[port.name] = rng.standard_normal((rows, columns), np.float32) * scales
    return inputs


def assert_compare_passes(opfuse, chain, model, *flags):
    report = opfuse.json("compare", model, *flags, status=None)
    allowed = {"passed", "inconclusive"} if chain["class"] == "degenerate" else {"passed"}
    assert report.get("verdict") in allowed, report
    assert report["fused"]["kernels"] <= report["unfused"]["kernels"]
    return report


def test_the_suite_has_37_such_chains():
    assert len(CHAINS) == 37


def test_compare_passes_and_run_matches_onnxruntime(opfuse, device, chain, model):
    assert_compare_passes(opfuse, chain, model, "--device", device)
    inputs = random_inputs(model)
    outputs = opfuse.run(model, inputs, "--device", device)
    assert_same_tensors(outputs, run_onnxruntime(model, inputs))


def test_compare_passes_in_fp16(opfuse, device, chain, export_cache):
    model = export(chain["id"], "torchscript", "fp16", export_cache)
    report = assert_compare_passes(opfuse, chain, model, "--device", device)
    assert report["precision"] == "fp16"


def test_optimize_is_valid_right_and_repeatable(opfuse, model, tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    optimize_and_check(opfuse, model, first)
    inputs = random_inputs(model)
    expected = run_onnxruntime(model, inputs)
    assert_same_tensors(run_onnxruntime(first, inputs), expected)
    assert_same_tensors(opfuse.run(first, inputs, "--device", "cpu"), expected)
    opfuse("optimize", model, "-o", second)
    assert first.read_bytes() == second.read_bytes()


def test_what_follows_a_product_is_one_kernel(opfuse, chain, model):
    report = opfuse.json("explain", model, "--target", "h100", "--products", "library")
    emitters = [kernel["emitter"] for kernel in report["kernels"]]
    assert not report["host_steps"]
    if chain["id"] in LIBRARY_ONLY:
        assert emitters == ["library"]
    assert 0 < len(emitters) <= MOST_KERNELS.get(chain["id"], 2), (emitters, report["refused"])
