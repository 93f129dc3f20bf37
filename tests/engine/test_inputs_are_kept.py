"""No output replaces an input, and what is private stays so."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data

import opfuse as package
from harness import contents, normal, save_linear_relu_div, save_text, write_tensors

FUNCTION = '<domain: "{}", opset_import: ["": 20]> Wave (x) => (y) {{ y = {}(x) }}\n'
READS = "--rules rules --define defined --device cpu"


@pytest.fixture
def folder(opfuse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m", "other"):
        location = f"{name}.onnx.data"
        expected = save_linear_relu_div(
            tmp_path / f"{name}.onnx", save_as_external_data=True, location=location
        )
        (tmp_path / location).chmod(0o644)  # ONNX makes it private.
    x = normal(5, 24)
    np.save("x.npy", x)
    np.savez("x.npz", x=x)
    write_tensors(tmp_path, {"x": x})
    write_tensors(tmp_path, expected(x), "output")
    apart = numpy_helper.from_array(x)
    (tmp_path / "apart.bin").write_bytes(apart.raw_data)
    set_external_data(apart, "apart.bin")
    apart.ClearField("raw_data")
    onnx.save_tensor(apart, "apart.pb")
    rules = FUNCTION.format("pattern", "Abs") + FUNCTION.format("replacement", "Neg")
    (tmp_path / "rules").write_text(rules)
    (tmp_path / "defined").write_text(FUNCTION.format("acme", "Sin"))
    opfuse("compile", "m.onnx", "-o", "m.plan", "--device", "cpu")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "victims"),
    [
        ("optimize m.onnx -o", "m.onnx.data rules defined"),
        ("optimize m.plan -o", "m.plan"),
        ("compile m.onnx --input x=x.npy -o", "m.onnx m.onnx.data x.npy rules defined"),
        ("compile m.onnx --inputs . -o", "input_0.pb"),
        ("explain m.onnx --inputs x.npz --report", "m.onnx m.onnx.data x.npz rules defined"),
        ("explain m.plan --report", "m.plan"),
        ("profile m.onnx --input x=apart.pb --trace", "m.onnx apart.pb apart.bin"),
        ("profile m.onnx --report", "m.onnx.data"),
        ("compare m.onnx --inputs . --expected . --report", "m.onnx input_0.pb output_0.pb"),
        ("compare m.onnx --inputs . --expect y=output_0.pb --report", "output_0.pb"),
        ("compare m.onnx --against other.onnx --report", "other.onnx other.onnx.data"),
    ],
)
def test_an_output_that_is_an_input_is_refused(opfuse, folder, command, victims):
    for victim in victims.split():
        (folder / "soft").symlink_to(victim)
        (folder / "hard").hardlink_to(victim)
        before = contents(folder)
        for output in (victim, f"../{folder.name}/{victim}", "soft", "hard"):
            message = opfuse(*command.split(), output, *READS.split(), status=2).stderr
            assert f"'{output}'" in message
            assert "name another" in message
        assert contents(folder) == before
        for link in ("soft", "hard"):
            (folder / link).unlink()


def test_only_its_own_name_renews_a_model_or_a_plan(opfuse, folder):
    for command, name in (("optimize", "m.onnx"), ("compile", "m.plan")):
        (folder / f"link-{name}").symlink_to(name)
        before = contents(folder)
        for source, output in ((name, f"link-{name}"), (f"link-{name}", name)):
            assert "own file" in opfuse(command, source, "-o", output, status=2).stderr
        assert contents(folder) == before
        opfuse(command, name, "-o", folder / name, "--device", "cpu")
        opfuse("run", name, "--device", "cpu")


@pytest.mark.parametrize("outputs", [".", "new/.."])
def test_the_outputs_of_a_run_spare_its_inputs(opfuse, folder, outputs):
    shutil.copy("m.onnx", "output_0.npy")
    before = contents(folder)
    for flags in ("m.onnx --input x=output_0.pb", "output_0.npy --format npy"):
        done = opfuse("run", *flags.split(), "--outputs", outputs, "--device", "cpu", status=2)
        assert "name another" in done.stderr
    assert contents(folder) == before


def test_two_outputs_cannot_share_a_name(opfuse, folder):
    done = opfuse("profile", "m.onnx", "--trace", "a", "--report", "./a", status=2)
    assert "both the trace and the report" in done.stderr


def test_the_library_refuses_too(folder):
    before = contents(folder)
    for write in (
        lambda: package.optimize("m.onnx", "m.onnx.data"),
        lambda: package.optimize("m.onnx", "rules", rules=folder / "rules"),
        lambda: package.explain("m.plan", report="m.plan"),
    ):
        with pytest.raises(package.InvalidInputError, match="name another"):
            write()
    assert contents(folder) == before


def test_a_plan_names_no_file_to_write(folder):
    package.write_plan("m.onnx", "m.plan", device="cpu", report="rules", protect="x.npy")
    before = contents(folder)
    package.explain("m.plan")
    assert contents(folder) == before
    assert b"x.npy" not in before["m.plan"]


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("model", "data", "written"),
    [(0o644, 0o600, 0o600), (0o600, 0o644, 0o600), (0o644, 0o640, 0o640), (0o444, 0o666, 0o644)],
    ids=oct,
)
def test_outputs_are_as_private_as_the_model(opfuse, folder, model, data, written):
    (folder / "m.onnx").chmod(model)
    (folder / "m.onnx.data").chmod(data)
    (folder / "old.onnx").touch()
    (folder / "old.onnx").chmod(0o644)
    before = set(folder.iterdir()) - {folder / "old.onnx"}
    for command in (
        "optimize m.onnx -o new.onnx",
        "optimize m.onnx -o old.onnx",
        "compile m.onnx -o new.plan",
        "optimize new.plan -o unpacked.onnx",
        "profile m.onnx --report page --trace trace",
    ):
        opfuse(*command.split(), "--device", "cpu", umask=0o022)
    modes = {path.name: mode(path) for path in set(folder.iterdir()) - before}
    assert len(modes) == 8
    assert set(modes.values()) == {written}, modes


def test_a_replaced_file_keeps_its_mode_and_its_data_file_takes_it(opfuse, folder):
    (folder / "out.onnx").touch()
    (folder / "out.onnx").chmod(0o640)
    opfuse("optimize", "m.onnx", "-o", "out.onnx", umask=0o077)
    assert mode("out.onnx") == mode("out.onnx.data") == 0o640


def test_a_reproducer_is_as_private_as_the_inputs(opfuse, folder):
    (folder / "x.npy").chmod(0o600)
    flags = "--input x=x.npy --expected . --tolerance 0 --bisect --device cpu"
    opfuse("run", "m.onnx", "--input", "x=x.npy", "--no-fuse", "--outputs", ".", "--device", "cpu")
    (folder / "rules").write_text(
        FUNCTION.format("pattern", "Relu") + FUNCTION.format("replacement", "Abs")
    )
    opfuse("compare", "m.onnx", "--rules", "rules", *flags.split(), status=1, umask=0o022)
    assert {mode(path) for path in (folder / "mismatch").iterdir()} == {0o600}


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "of-an-older-version"])
def test_the_kernel_cache_is_private(opfuse, folder, is_new):
    cache = folder / "home" / "cache"
    if not is_new:
        (cache / "kernels").mkdir(parents=True)
    graph = "g (float[4] x) => (float[4] y) { y = Neg(x) }"
    environment = os.environ | {"OPFUSE_CACHE_DIR": str(cache)}
    opfuse("explain", save_text(folder / "neg.onnx", graph), "--assemble", env=environment, umask=0)
    assert mode(cache / "kernels") == 0o700
    assert {mode(path) for path in (cache / "kernels").iterdir()} == {0o600}
    assert not is_new or mode(cache) == 0o700
