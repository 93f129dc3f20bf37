"""The examples, against what a user installs: outside the tree, and with the system's compilers."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest

import opfuse
from harness import PROGRAM, ROOT

BUILD = PROGRAM.parents[1]
EXAMPLES = ROOT / "examples"
MODEL = ROOT / "models" / "linear_relu_div.onnx"
WARNINGS = "-Wall -Wextra -pedantic -Werror"


def output_of(*command, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(
        command, cwd=folder, env=environment | variables, text=True, timeout=600
    )


def assert_ran(output):
    (tensor,) = json.loads(output.splitlines()[-1])["tensors"]
    assert (tensor["name"], tensor["shape"], tensor["min"]) == ("y", [1024, 256], 0)
    assert tensor["max"] > 0


@pytest.fixture(scope="module", params=["cmake --install", "./dev install"])
def prefix(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    if request.param == "cmake --install":
        output_of("cmake", "--install", BUILD, "--prefix", "first", folder=folder)
    else:
        other = folder / "first" / "bin" / "script"
        other.parent.mkdir(parents=True)
        other.write_text("It is no binary, and not ours.")
        output_of(ROOT / "dev", "install", "first", folder=folder)
        assert other.read_text() == "It is no binary, and not ours."
    return (folder / "first").rename(folder / "moved")


def test_cmake_finds_it_for_c_and_for_cpp(prefix, tmp_path):
    tools = {"CC": "cc", "CXX": "c++", "CFLAGS": WARNINGS, "CXXFLAGS": WARNINGS}
    for language in ("c", "cpp"):
        project = shutil.copytree(EXAMPLES / language, tmp_path / language)
        output_of(
            "cmake", "-B.", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", folder=project, **tools
        )
        output_of("cmake", "--build", ".", folder=project)
    assert_ran(output_of("c/ship_plan", MODEL, "model.plan", folder=tmp_path))
    assert_ran(output_of("cpp/run_model", "model.plan", folder=tmp_path))


def test_pkg_config_finds_it(prefix, tmp_path):
    def ask(*flags):
        path = str(prefix / "lib" / "pkgconfig")
        program = os.environ.get("PKG_CONFIG", "pkg-config")
        answer = output_of(program, *flags, "opfuse", folder=tmp_path, PKG_CONFIG_PATH=path)
        return shlex.split(answer)

    assert ask("--modversion") == [opfuse.__version__]
    flags = ["-std=c99", *WARNINGS.split(), *ask("--cflags", "--libs"), f"-Wl,-rpath,{prefix}/lib"]
    output_of("cc", EXAMPLES / "c" / "ship_plan.c", *flags, folder=tmp_path)
    assert_ran(output_of("./a.out", MODEL, "model.plan", folder=tmp_path))


def test_the_wheel_works_alone_in_a_fresh_environment(tmp_path):
    (wheel,) = (BUILD / "wheel").glob("*.whl")
    assert wheel.stat().st_size < 30e6
    output_of(sys.executable, "-m", "venv", "--without-pip", "env", folder=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", "env"]
    output_of(*pip, "install", "--no-compile", wheel, folder=tmp_path)
    # The loader's log shows that nothing of CUDA, nor of the build, is needed.
    log = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    report = output_of(
        "env/bin/opfuse", "optimize", MODEL, "-o", "out.onnx", "--json", folder=tmp_path, **log
    )
    assert "Div" not in json.loads(report)["after"]["operators"]
    loaded = "".join(path.read_text() for path in tmp_path.glob("loaded.*"))
    assert "libopfuse.so" in loaded
    assert not [word for word in ("libcu", "libnv", "build-env", str(BUILD)) if word in loaded]

    example = shutil.copy(EXAMPLES / "python" / "run_model.py", tmp_path)
    output = output_of("env/bin/python", example, MODEL, folder=tmp_path)
    assert "fused against unfused: passed" in output
    assert "y (1024, 256)" in output


def test_the_examples_inside_other_runtimes(tmp_path):
    def words_of(example, *args):
        script, package = EXAMPLES / "python" / example, str(BUILD / "python")
        return output_of(sys.executable, script, *args, folder=tmp_path, PYTHONPATH=package).split()

    provider, mean = words_of("in_onnxruntime.py", MODEL)
    assert provider == "OpfuseExecutionProvider"
    assert float(mean) > 0
    # Integer inputs of free sizes, as a language model has.
    embedding = """<ir_version: 10, opset_import: ["": 20]>
        g (int64[batch,length] ids) => (float[batch,length] y) <float[2] table = {3, 5}> {
            y = Gather(table, ids)
        }"""
    onnx.save(onnx.parser.parse_model(embedding), tmp_path / "embedding.onnx")
    assert words_of("in_onnxruntime.py", "embedding.onnx", "cpu")[-1] == "5.0"
    assert words_of("run_model.py", "embedding.onnx")[-5:] == ["passed", "y", "(8,", "8)", "5.0"]
    assert float(words_of("in_pytorch.py")[-1]) < 1e-5
