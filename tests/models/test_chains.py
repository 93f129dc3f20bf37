"""The benchmark's chains at small sizes."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from c_api import Model, run
from exports import small_chain
from harness import ROOT, assert_same_tensors, optimize_and_check, run_onnxruntime

CHAINS = json.loads((ROOT / "models" / "suite" / "chains.json").read_text())
LINEAR = [chain for chain in CHAINS if any("linear" in step for step in chain["steps"])]
# The reference of one can cancel, and the other overflows fp16.
ILL_CONDITIONED = {23, 65}
# cuBLASLt's epilogue covers these whole.
LIBRARY_ONLY = {63, 76}
# These are more than one product and work on its rows: 45 has two products, and 75 reduces over
# groups, then over whole rows, and then broadcasts to a new shape. The pool of 98 moves into the
# weights, whose two signs then read a copy of the input each.
MOST_KERNELS = {45: 4, 75: 4, 98: 3}


def over(chains):
    return pytest.mark.parametrize("chain", chains, ids=lambda c: f"{c['id']}-{c['name']}")


def from_exporters(dynamo, torchscript):
    pairs = [(c, "dynamo") for c in dynamo] + [(c, "torchscript") for c in torchscript]
    names = [f"{chain['id']}-{chain['name']}-{exporter}" for chain, exporter in pairs]
    return pytest.mark.parametrize(("chain", "exporter"), pairs, ids=names)


def random_inputs(model):
    """Each sample has its own scale, so that a mean cannot hide a fault."""
    rng = np.random.default_rng(0)
    inputs = {}
    for port in onnx.load(model).graph.input:
        shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
        scales = np.linspace(0.5, 2, shape[0], dtype=np.float32)
        inputs[port.name] = (rng.standard_normal(shape[::-1], np.float32) * scales).T.copy()
    return inputs


def assert_acceptable(chain, report):
    may_be_inconclusive = chain["class"] == "degenerate" or chain["id"] in ILL_CONDITIONED
    allowed = {"passed", "inconclusive"} if may_be_inconclusive else {"passed"}
    assert report.get("verdict") in allowed, report
    assert report["fused"]["kernels"] <= report["unfused"]["kernels"]


def test_37_of_the_100_chains_are_linear():
    assert (len(LINEAR), len(CHAINS)) == (37, 100)


@from_exporters(dynamo=LINEAR, torchscript=CHAINS)
def test_compare_passes_and_run_matches_onnxruntime(device, chain, exporter):
    path = small_chain(chain["id"], exporter)
    with Model(path, device=device) as model:
        assert_acceptable(chain, model.compare())
    inputs = random_inputs(path)
    assert_same_tensors(run(path, inputs, device=device), run_onnxruntime(path, inputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(100, 112))
def test_random_convolution_chains_pass_on_tiles(device, seed, tmp_path):
    import chains
    from random_chains import random_chain

    chain = random_chain(seed, elements=3_000_000 if device == "cuda" else 0)
    chain = replace(chain, inputs=((2, *chain.inputs[0][1:]),))
    # Tracing runs on the CPU, where PyTorch has no 3-D pools in fp16.
    dtype = "fp16" if seed % 2 and len(chain.inputs[0]) == 4 else "fp32"
    path = chains.export(chain, tmp_path, dtype, "torchscript")
    with Model(path, device=device, products="generated") as model:
        assert model.compare()["verdict"] == "passed"


@pytest.mark.gpu
def test_compare_shows_what_splitting_gains_apart_from_fusion(opfuse, tmp_path):
    import chains

    chain = replace(chains.load()[62], inputs=((2048, 1024),), steps=("linear 2048", "tanh"))
    report = opfuse.json("compare", chains.export(chain, tmp_path, exporter="torchscript"))
    assert report["passed"]
    assert report["unfused_split_us"] > 0


@over(LINEAR)
def test_compare_passes_in_fp16(device, chain):
    with Model(small_chain(chain["id"], "torchscript", "fp16"), device=device) as model:
        report = model.compare()
    assert_acceptable(chain, report)
    assert report["precision"] == "fp16"


@from_exporters(dynamo=LINEAR, torchscript=CHAINS)
def test_optimize_is_valid_right_and_repeatable(opfuse, chain, exporter, tmp_path):
    path = small_chain(chain["id"], exporter)
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    optimize_and_check(opfuse, path, first)
    inputs = random_inputs(path)
    expected = run_onnxruntime(path, inputs)
    assert_same_tensors(run_onnxruntime(first, inputs), expected)
    assert_same_tensors(run(first, inputs, device="cpu"), expected)
    opfuse("optimize", path, "-o", second)
    assert first.read_bytes() == second.read_bytes()


@from_exporters(dynamo=LINEAR, torchscript=LINEAR)
def test_what_follows_a_product_is_one_kernel(opfuse, chain, exporter):
    path = small_chain(chain["id"], exporter)
    report = opfuse.json("explain", path, "--target", "h100", "--products", "library")
    emitters = [kernel["emitter"] for kernel in report["kernels"]]
    assert not report["host_steps"]
    if chain["id"] in LIBRARY_ONLY:
        assert emitters == ["library"]
    assert 0 < len(emitters) <= MOST_KERNELS.get(chain["id"], 2), (emitters, report["refused"])
