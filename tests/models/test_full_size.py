"""The chains and the zoo at full size. They run only when asked for: `bench/gpu-host.sh full`."""

import os

import numpy as np
import pytest

from locks import Lock
from test_chains import CHAINS, assert_acceptable, over
from test_zoo import NAMES, input_names

pytestmark = [pytest.mark.gpu, pytest.mark.full_size, pytest.mark.filterwarnings("ignore")]

# A chain with its reference takes many gigabytes of GPU memory.
CHAINS_AT_ONCE = 5


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for file in tmp_path.iterdir():
        file.unlink()  # pytest keeps its folders, and these take tens of gigabytes.


@pytest.mark.parametrize("name", NAMES)
def test_zoo_matches_pytorch(opfuse, folder, name):
    import zoo

    tensors = zoo.make_inputs(name, 2)
    expected = zoo.build(name)(*tensors).numpy()
    inputs = dict(zip(input_names(name), (tensor.numpy() for tensor in tensors), strict=False))
    path = zoo.export(name, folder, batch=2)
    with Lock("gpu", shared=True):  # A benchmark may be running.
        (actual,) = opfuse.run(path, inputs, "--device", "cuda").values()
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"{name}: largest error over largest value {error:.1e}")
    assert error <= 1e-4


@over(CHAINS)
def test_chain_passes_compare(opfuse, folder, chain):
    import chains

    path = chains.export(chains.load()[chain["id"] - 1], folder)
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    with Lock(f"gpu-memory-{worker % CHAINS_AT_ONCE}"), Lock("gpu", shared=True):
        report = opfuse.json("compare", path, "--device", "cuda", status=None)
    print(f"chain {chain['id']}: {report.get('verdict')}")
    assert_acceptable(chain, report)
