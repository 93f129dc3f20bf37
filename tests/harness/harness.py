"""Helpers of the Python tests: the command line, ONNX test data and ONNX Runtime."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
PROGRAM = Path(os.environ.get("OPFUSE_BIN", ROOT / "build" / "bin" / "opfuse")).resolve()


class CommandLine:
    """`opfuse("run", path)` runs the program, and asserts its exit status unless that is None."""

    path = PROGRAM

    def __call__(self, *args, status=0, timeout=300, **options):
        done = subprocess.run(
            [self.path, *map(str, args)],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
            **options,
        )
        assert status in (None, done.returncode), (
            f"opfuse {' '.join(map(str, args))}: exit {done.returncode}\n{done.stderr}{done.stdout}"
        )
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def run(self, model, inputs, *flags):
        """The outputs of `opfuse run` on a dict of arrays, by name and in graph order."""
        with tempfile.TemporaryDirectory() as folder:
            write_tensors(folder, inputs)
            self("run", model, "--inputs", folder, "--outputs", folder, *flags)
            return read_tensors(folder, "output")


def write_tensors(folder, tensors, kind="input"):
    """Writes a dict of arrays as ONNX test data: input_0.pb and so on."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, (name, array) in enumerate(tensors.items()):
        tensor = numpy_helper.from_array(np.asarray(array), name)
        onnx.save_tensor(tensor, Path(folder) / f"{kind}_{index}.pb")


def read_tensors(folder, kind):
    """The "input" or "output" files of a folder of ONNX test data, by name and in order."""
    paths = sorted(Path(folder).glob(f"{kind}_*.pb"), key=lambda p: int(p.stem.split("_")[-1]))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, paths)}


def run_onnxruntime(model, inputs):
    """The outputs of a file or ModelProto by name, with ONNX Runtime's optimizations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are raised too.
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_same_tensors(actual, expected, rtol=None, atol=None):
    """Names, shapes, types and integers match exactly; floats within their type's tolerance."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind in "biuOSU":
            np.testing.assert_array_equal(got, wanted, err_msg=name)
            continue
        usual_rtol, usual_atol = (1e-3, 1e-5) if wanted.itemsize >= 4 else (1e-2, 1e-3)
        np.testing.assert_allclose(
            got.astype(np.float64),
            wanted.astype(np.float64),
            rtol=usual_rtol if rtol is None else rtol,
            atol=usual_atol if atol is None else atol,
            err_msg=name,
        )


def optimize_and_check(opfuse, source, target, *flags):
    """Optimizes `source`, and asserts that the result is valid and has the same interface."""
    report = opfuse.json("optimize", source, "-o", target, *flags)
    onnx.checker.check_model(target, full_check=True)
    before, after = (onnx.load(path, load_external_data=False).graph for path in (source, target))
    for old, new in ((before.input, after.input), (before.output, after.output)):
        assert [(port.name, port.type) for port in new] == [(port.name, port.type) for port in old]
    return report


def contents(folder):
    """The bytes of a folder's files, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def save_text(path, graph):
    """Writes a graph in ONNX's text format as a model of opset 20."""
    onnx.save(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + graph), path)
    return path


def save_linear_relu_div(path, divisor=2.0, batch=5, width=24, **save_options):
    """Writes relu(x @ w.T + b) / divisor, and returns a function that computes it in fp64."""
    rng = np.random.default_rng(0)
    weights = {
        "w": rng.standard_normal((width, width), np.float32) * np.float32(width**-0.5),
        "b": rng.standard_normal(width, np.float32),
        "d": np.asarray(divisor, np.float32),
    }
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        graph (float[{batch}, {width}] x) => (float[{batch}, {width}] y) {{
            [linear] product = Gemm <transB = 1> (x, w, b)
            [relu] positive = Relu(product)
            [div] y = Div(positive, d)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path, **save_options)

    def expected(x):
        product = x.astype(np.float64) @ weights["w"].T + weights["b"]
        with np.errstate(divide="ignore", invalid="ignore"):
            return {"y": (np.maximum(product, 0) / weights["d"]).astype(np.float32)}

    return expected


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)
