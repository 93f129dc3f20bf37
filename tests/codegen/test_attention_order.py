"""Attention whose keys are too many for L2, so that its heads run in several groups."""

import numpy as np
import pytest

import opfuse
from graphs import parse
from harness import normal


@pytest.mark.gpu
@pytest.mark.parametrize("mma_sync", [False, True])
def test_every_row_of_every_head_is_computed(mma_sync):
    # The groups have 33, 34 and 34 heads.
    queries, keys = "float16[1,101,300,128]", "float16[1,101,1400,128]"
    model = parse(f"""g ({queries} q, {keys} k, {keys} v) => ({queries} y) {{
        turned = Transpose <perm = [0, 1, 3, 2]> (k)
        scores = MatMul(q, turned)  weights = Softmax(scores)  y = MatMul(weights, v)
    }}""")
    q = (normal(1, 101, 300, 128) / 8).astype(np.float16)
    k, v = normal(2, 1, 101, 1400, 128).astype(np.float16)
    engine = opfuse.compile(model, device="cuda", tune=False, mma_sync=mma_sync)
    weights = np.exp(q.astype(np.float32) @ k.astype(np.float32).swapaxes(2, 3))
    expected = weights @ v.astype(np.float32) / weights.sum(3, keepdims=True)
    np.testing.assert_allclose(engine.run({"q": q, "k": k, "v": v})["y"], expected, atol=4e-3)
