"""The package in a process that forks, exits, is interrupted, or has no GPU."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import onnx
import pytest

import opfuse

PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np
import opfuse

warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about a fork among threads.
signal.signal(signal.SIGINT, signal.default_int_handler)
x, big = np.eye(128, dtype=np.float32), np.eye(1024, dtype=np.float32)

def once_it_works():
    began = time.process_time()
    while time.process_time() < began + 0.3:
        time.sleep(0.01)

def forever(work):
    started = threading.Event()
    def loop():
        while True:
            work()
            started.set()
    threading.Thread(target=loop, daemon=True).start()
    started.wait()

def in_child(work):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except opfuse.Error as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
MODELS = {
    "square": "g (float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }",
    # Many small steps.
    "long": "g (float[n,n] x) => (float[n,n] y) { v0 = Abs(x) "
    + " ".join(f"v{i + 1} = MatMul(v{i}, x)" for i in range(300))
    + " y = Abs(v300) }",
}


@pytest.fixture
def python(tmp_path):
    """Runs a script after the prelude, and gives its lines. It must end well and silently."""
    for name, graph in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
        onnx.save(model, tmp_path / f"{name}.onnx")

    def run(script, **variables):
        done = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(Path(opfuse.__file__).parents[1])} | variables,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    "work",
    [
        "engine.run(x)",
        "engine.run(x[:2, :2])",
        "opfuse.compile('square.onnx', x, device=device)",
    ],
)
def test_python_exits_while_daemon_threads_work(python, device, work):
    assert python(f"""
        device = "{device}"
        engine = opfuse.compile("square.onnx", device=device)
        for _ in range(3):
            forever(lambda: {work})
        print("done")
    """) == ["done"]


def test_a_child_forked_during_a_run_uses_the_engine(python):
    lines = python("""
        engine = opfuse.compile("square.onnx", device="cpu")
        forever(lambda: engine.run(x))
        for size in (128, 128, 5, 7):
            part = 2 * x[:size, :size]
            in_child(lambda: np.array_equal(engine.run(part)["y"], 2 * part))
    """)
    assert lines == ["True"] * 4


def test_a_child_forked_during_other_work_gets_an_error(python):
    (line,) = python("""
        engine = opfuse.compile("square.onnx", device="cpu")
        model = opfuse.Model("long.onnx")
        compare = lambda: opfuse.compare(model, big, device="cpu")
        threading.Thread(target=compare, daemon=True).start()
        once_it_works()
        in_child(lambda: engine.run(x))
    """)
    assert "forked while another thread was loading or compiling" in line


@pytest.mark.gpu
def test_a_child_is_told_why_it_has_no_gpu(python):
    lines = python("""
        engine = opfuse.compile("square.onnx", device="cuda")
        forever(lambda: engine.run(x))
        in_child(lambda: engine.run(x))
        in_child(lambda: opfuse.compile("square.onnx", device="cuda"))

        def fall_to_the_cpu():
            with warnings.catch_warnings(record=True) as caught:
                assert np.array_equal(opfuse.compile("square.onnx").run(x)["y"], x)
            return caught[0].message

        in_child(fall_to_the_cpu)
        assert np.array_equal(engine.run(x)["y"], x)
    """)
    assert len(lines) == 3
    assert all("forked from one that had used CUDA" in line for line in lines)


@pytest.mark.gpu
def test_a_child_of_pytorch_is_told_why_it_has_no_gpu(python):
    (line,) = python("""
        import torch
        torch.ones(1, device="cuda")
        in_child(lambda: opfuse.compile("square.onnx", device="cuda"))
    """)
    assert "forked from one that had used CUDA" in line


def test_ctrl_c_ends_a_call_and_the_engine_goes_on(python):
    lines = python("""
        model = opfuse.Model("long.onnx")
        engine = opfuse.compile(model, device="cpu")
        y = np.zeros_like(big)
        run = lambda: engine.run_into(big, y)
        compare = lambda: opfuse.compare(model, big, device="cpu", report="report.html")
        for work in (run, compare):
            press = lambda: (once_it_works(), os.kill(os.getpid(), signal.SIGINT))
            threading.Thread(target=press).start()
            try:
                work()
            except KeyboardInterrupt:
                print("finished" if y.any() or os.path.exists("report.html") else "stopped")
        print(engine.run(x[:2, :2])["y"].tolist())
    """)
    assert lines == ["stopped", "stopped", "[[1.0, 0.0], [0.0, 1.0]]"]


def test_another_handler_of_ctrl_c_runs_once_and_ends_nothing(python):
    assert python("""
        engine = opfuse.compile("long.onnx", device="cpu")
        signal.signal(signal.SIGINT, lambda *_: print(engine.run(x[:1, :1])["y"].item()))
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        assert np.array_equal(engine.run(x)["y"], x)
        timer.join()
    """) == ["1.0"]


def test_auto_warns_with_the_cause_and_the_cpu_does_not(python):
    lines = python(
        """
        calls = opfuse.compile, opfuse.compare, opfuse.profile
        for device in (None, "cpu"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for call in calls:
                    call("square.onnx", x, device=device)
                opfuse.write_plan("square.onnx", "square.plan", x, device=device)
                opfuse.explain("square.onnx", x, device=device)
            for warning in caught:
                print(warning.category.__name__, warning.filename, warning.message)
        print(opfuse.devices()["no_gpu"])
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    *warnings, cause = lines
    assert len(warnings) == 4
    for warning in warnings:
        assert warning.startswith(f"NoGpuWarning <string> no GPU can be used ({cause})")
        assert 'device="cpu"' in warning
