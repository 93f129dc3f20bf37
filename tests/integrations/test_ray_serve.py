"""The Ray Serve example, on a cluster of one machine, which serve_locally.py keeps to itself."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import onnx
import pytest

import opfuse
from harness import ROOT

RAY_PYTHON = os.environ.get("OPFUSE_RAY_PYTHON")


@pytest.mark.skipif(not RAY_PYTHON, reason="OPFUSE_RAY_PYTHON names no Python with Ray")
def test_replicas_serve_a_plan_in_batches(tmp_path):
    # Each reply tells the size of the batch that its sample was in.
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[batch,2] x) => (float[batch,2] y, int64[batch] size) {
            y = Neg(x)
            rows = Shape <end = 1> (x)
            size = Expand(rows, rows)
        }""")
    opfuse.write_plan(model, tmp_path / "model.plan", device="cpu", dim={"batch": (1, 8, 16)})
    good = [json.dumps([i, 0.5]) for i in range(200)]
    bad = ["[1, 2, 3]", '["a", "b"]', "{}", "no JSON"]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        environment = {
            "HOME": home,
            "PATH": os.environ["PATH"],
            "PYTHONPATH": f"{ROOT / 'examples' / 'python'}:{Path(opfuse.__file__).parents[1]}",
        }
        script = [RAY_PYTHON, Path(__file__).with_name("serve_locally.py"), tmp_path / "model.plan"]
        output = subprocess.check_output(
            script,
            input=json.dumps(good[:100] + bad + good[100:]),
            env=environment,
            text=True,
            timeout=300,
        )
    served = json.loads(output.splitlines()[-1])
    replies = served["replies"]
    assert served["replicas"] == 2
    assert [status for status, _ in replies] == [200] * 100 + [400] * len(bad) + [200] * 100
    results = [body for status, body in replies if status == 200]
    assert [body["y"] for body in results] == [[-i, -0.5] for i in range(200)]
    assert 1 < max(body["size"] for body in results) <= 16
