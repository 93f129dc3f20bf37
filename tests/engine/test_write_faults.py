"""Each system call that writes fails in turn, or meets a signal, and nothing is lost."""

import fcntl
import os
import re
import shutil
import signal
import subprocess

import pytest

from harness import (
    ROOT,
    assert_same_tensors,
    contents,
    normal,
    run_onnxruntime,
    save_linear_relu_div,
    save_text,
)

EXTERNAL = {"save_as_external_data": True, "location": "m.onnx.data"}
CPU = ("--device", "cpu")
COMMANDS = {
    "in-place": ("optimize", "m.onnx", "-o", "m.onnx"),
    "over-a-model": ("optimize", "m.onnx", "-o", "old.onnx"),
    "new": ("optimize", "m.onnx", "-o", "new.onnx"),
    "plan": ("compile", "m.onnx", "-o", "old.plan", *CPU),
    "report": ("explain", "m.onnx", "--report", "old.html"),
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """Makes an environment for the variables of faults.c."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    cache = (ROOT / "build" / "CMakeCache.txt").read_text()
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", cache, re.MULTILINE)[1]
    source = ROOT / "tests" / "harness" / "faults.c"
    subprocess.check_call([compiler, "-xc", "-shared", "-fPIC", source, "-o", library, "-ldl"])

    def environment(**settings):
        variables = {f"FAULT_{k.upper()}": str(v) for k, v in settings.items() if v is not None}
        return os.environ | {"LD_PRELOAD": str(library)} | variables

    return environment


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    save_linear_relu_div(folder / "m.onnx", **EXTERNAL)
    save_linear_relu_div(folder / "old.onnx", width=32, **EXTERNAL | {"location": "old.onnx.data"})
    for name in ("old.plan", "old.html"):
        (folder / name).write_text("old")
    return folder


def restore(folder, files):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def calls_of(opfuse, command, folder, faults, **settings):
    log = folder.parent / "calls"
    opfuse(*command, cwd=folder, env=faults(log=log, **settings))
    return log.read_text().split()


@pytest.mark.parametrize(
    "fault", [None, signal.SIGINT, signal.SIGKILL], ids=["full", "int", "kill"]
)
@pytest.mark.parametrize(
    ("name", "lacks"),
    [(name, None) for name in COMMANDS] + [("in-place", "tmpfile"), ("new", "tmpfile links")],
)
def test_a_fault_at_any_call_leaves_the_old_or_the_new(opfuse, faults, folder, name, lacks, fault):
    command, before = COMMANDS[name], contents(folder)
    calls = calls_of(opfuse, command, folder, faults, lacks=lacks)
    after = contents(folder)
    assert {name for name in before if after[name] != before[name]} <= {command[3]}
    assert "write" in calls
    for at, call in enumerate(calls):
        restore(folder, before)
        environment = faults(at=at, signal=fault, lacks=lacks)
        done = opfuse(*command, cwd=folder, env=environment, status=None, preexec_fn=allow_ctrl_c)
        left = contents(folder)
        if fault is None:
            assert (done.returncode, left) in ((0, after), (2, before)), (at, call)
            assert done.returncode == 0 or "No space left" in done.stderr
            assert done.returncode == 2 or call not in ("write", "sync", "rename")
            continue
        assert done.returncode == -fault
        if fault == signal.SIGINT or left == after:
            assert left in (before, after), (at, call)
            continue
        assert before.items() <= left.items(), (at, call)
        if lacks is None and call != "rename":
            assert left.items() - before.items() <= after.items(), (at, call)
        opfuse(*command, cwd=folder, env=faults(lacks=lacks))
        assert {name: data for name, data in contents(folder).items() if data} == after, (at, call)


def allow_ctrl_c():
    """A job in the background inherits it as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_all_is_on_disk_before_the_one_rename(opfuse, faults, folder):
    calls = " ".join(calls_of(opfuse, COMMANDS["in-place"], folder, faults))
    order = r"[a-z ]*write sync (write )+sync link sync-folder (link )+rename sync-folder"
    assert re.fullmatch(order, calls), calls


def test_a_full_disk_does_not_mix_the_outputs_of_two_runs(opfuse, faults, folder):
    graph = "g (float[4] x) => (float[4] a, float[4] b) { a = Neg(x)  b = Abs(x) }"
    command = ("run", save_text(folder / "two.onnx", graph), "--outputs", ".", *CPU)
    calls = calls_of(opfuse, command, folder, faults)
    before = contents(folder)
    last_write = max(at for at, call in enumerate(calls) if call == "write")
    # The files exist now, so each also takes its old mode.
    environment = faults(at=last_write + 2)
    opfuse(*command, "--seed", "1", cwd=folder, env=environment, status=2)
    assert contents(folder) == before


def test_a_live_writers_temporary_file_is_kept(opfuse, folder):
    live, dead, foreign = (folder / f".opfuse-{name}.tmp" for name in ("1", "2", "notes"))
    for path in (live, dead, foreign):
        path.write_text("part")
    with live.open("a") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        opfuse(*COMMANDS["new"], cwd=folder)
    assert sorted(folder.glob(".*")) == [live, foreign]


def test_weights_beyond_memory_are_kept_on_disk(opfuse, faults, tmp_path):
    expected = save_linear_relu_div(tmp_path / "m.onnx", width=896, **EXTERNAL)
    scratch = tmp_path / "scratch"
    environment = faults(memory=1) | {"TMPDIR": str(scratch)}
    message = opfuse(*COMMANDS["new"], cwd=tmp_path, env=environment, status=2).stderr
    assert f"do not fit memory in '{scratch}'" in message
    scratch.mkdir()
    opfuse(*COMMANDS["new"], cwd=tmp_path, env=environment)
    assert not list(scratch.iterdir())
    actual = run_onnxruntime(tmp_path / "new.onnx", {"x": normal(5, 896)})
    assert_same_tensors(actual, expected(normal(5, 896)))
