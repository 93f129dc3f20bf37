"""The execution provider, against ONNX Runtime alone."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse.onnxruntime
from exports import tiny_model
from graphs import parse
from harness import assert_same_tensors, normal, run_onnxruntime
from test_zoo import NAMES, assert_matches, examples, input_names


def model_of(text):
    opsets = '["": 20, "ai.onnx.ml": 3, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> {text}")


class Session(onnxruntime.InferenceSession):
    """It records who ran what, and never falls back to ONNX Runtime alone."""

    def __init__(self, model, folder, **options):
        base = onnxruntime.SessionOptions()
        base.enable_profiling, base.profile_file_prefix = True, str(folder / "profile")
        base.intra_op_num_threads = 1
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        super().__init__(
            source, opfuse.onnxruntime.session_options(base, **options), enable_fallback=False
        )

    def outputs(self, inputs):
        names = [output.name for output in self.get_outputs()]
        return dict(zip(names, self.run(names, inputs), strict=True))

    def steps(self):
        """Each node that has run: "opfuse", or the operator that ONNX Runtime kept. No copies."""
        events = json.loads(Path(self.end_profiling()).read_text())
        nodes = {e["name"]: e["args"] for e in events if "provider" in (e["args"] or {})}
        return sorted(
            "opfuse" if node["provider"] == opfuse.onnxruntime.PROVIDER else node["op_name"]
            for node in nodes.values()
            if not node["op_name"].startswith("Memcpy")
        )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", NAMES)
def test_the_zoo_is_one_subgraph(device, name, dynamic, tmp_path):
    path = tiny_model(name, "torchscript" if dynamic else "dynamo", dynamic)
    session = Session(path, tmp_path, device=device, tune=not dynamic)
    for inputs, _ in examples(name, dynamic)[-2:]:
        assert_matches(session.outputs(inputs), run_onnxruntime(path, inputs)["output"])
    # A loop stays with ONNX Runtime, unless that folds it first.
    has_loop = any(node.op_type == "Loop" for node in onnx.load(path).graph.node)
    steps = session.steps()
    assert steps == ["opfuse"] or (has_loop and "opfuse" in steps)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("name", NAMES)
def test_the_zoo_at_full_size(name, tmp_path):
    import zoo

    path = zoo.export(name, tmp_path, exporter="torchscript")
    inputs = dict(zip(input_names(name), map(np.asarray, zoo.make_inputs(name, 1)), strict=False))
    session, expected = Session(path, tmp_path, device="cuda"), run_onnxruntime(path, inputs)
    error = np.abs(session.outputs(inputs)["output"] - expected["output"]).max()
    assert error <= 1e-4 * np.abs(expected["output"]).max()
    assert "opfuse" in session.steps()


CASES = {
    "an operator of another domain": (
        """g (float[n,4] x) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}> {
            a = Mul(x, w)
            b = ai.onnx.ml.LabelEncoder <keys_floats = [1.0], values_floats = [2.0]> (a)
            c = Add(a, b)
            y = Mul(c, w)
        }""",
        ["LabelEncoder", "opfuse", "opfuse"],
    ),
    "a type that opfuse lacks": (
        """g (float[n,4] x) => (float[n,4] y) {
            a = Floor(x)
            text = Cast <to = 8> (a)
            b = Cast <to = 1> (text)
            y = Abs(b)
        }""",
        ["Cast", "Cast", "opfuse", "opfuse"],
    ),
    "sequences": (
        """g (float[n,4] x) => (float[m,4] y) {
            a = Neg(x)
            both = SequenceConstruct(a, x)
            y = ConcatFromSequence <axis = 0> (both)
        }""",
        ["ConcatFromSequence", "SequenceConstruct", "opfuse"],
    ),
    "a branch that reads outer values": (
        """g (float[n,4] x) => (float[n,4] y) <float zero = {0}, float[4] w = {1, 2, 3, 4}> {
            a = Abs(x)
            sum = ReduceSum <keepdims = 0> (a)
            any = Greater(sum, zero)
            y = If(any) <then_branch = t () => (float[n,4] z) { z = Mul(a, w) },
                         else_branch = e () => (float[n,4] z) { z = Neg(a) }>
        }""",
        ["If", "Mul" if onnxruntime.__version__.startswith("1.23.") else "opfuse", "opfuse"],
    ),
    "shapes from data, omitted operands and a default": (
        """g (float[n,4] x, float top = {0.5}) => (int64[2,m] y, float[n,4] z) {
            z = Clip(x, "", top)
            a = Relu(z)
            y = NonZero(a)
        }""",
        ["opfuse"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_keeps_the_rest(device, case, tmp_path):
    text, steps = CASES[case]
    model = model_of(text)
    session = Session(model, tmp_path, device=device)
    for rows in (3, 1):
        inputs = {"x": normal(rows, 4)}
        assert_same_tensors(session.outputs(inputs), run_onnxruntime(model, inputs))
    assert session.steps() == steps


def integers(*values):
    return np.array(values, np.int64)


ATTENTION = """g (float[b,3,4] x, float[4,12] w, float[12] bias, int32[{mask}] mask)
    => (float[b,3,4] y) {{ y = com.microsoft.Attention <num_heads = 2> (x, w, bias, mask) }}"""
LSTM = """g (float[{steps},b,2] x, float[1,8,2] w) => (float[1,b,2] y) {{
    "", y = LSTM <hidden_size = 2> (x, w, w) }}"""
QUANTIZED_LSTM = """g (float[{steps},1,1] x) => (float[1,1,1] y)
    <int8[1,1,4] w = {{1, -2, 3, 4}}, float[1] s = {{0.25}}, int8[1] z = {{0}}> {{
    "", y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 1>
        (x, w, w, "", "", "", "", "", s, z, s, z) }}"""
QUANTIZED_ATTENTION = """g (uint8[b,3,4] x, int8[4,12] w, float[12] bias, int32[{mask}] mask)
    => (float[b,3,4] y) <float s = {{0.25}}> {{
    y = com.microsoft.QAttention <num_heads = 2> (x, w, bias, s, s, mask) }}"""
PROJECTION = {"x": normal(2, 3, 4), "w": normal(4, 12), "bias": normal(12)}
QUANTIZED_PROJECTION = PROJECTION | {
    "x": np.abs(normal(2, 3, 4) * 4).astype(np.uint8),
    "w": (normal(4, 12) * 4).astype(np.int8),
}
# A model, inputs that it allows, and who must run it.
LIMITS = {
    "a DFT of free length": (
        "g (float[1,n,1] x) => (float[1,n,2] y) { y = DFT(x) }",
        {"x": normal(1, 1 << 14, 1) / 128},
        "DFT",
    ),
    "a DFT whose length is an input": (
        "g (float[1,8,1] x, int64 length) => (float[1,n,2] y) { y = DFT(x, length) }",
        {"x": normal(1, 8, 1), "length": np.array(1 << 14)},
        "DFT",
    ),
    "a DFT of fixed length": (
        "g (float[b,8,1] x) => (float[b,8,2] y) { y = DFT(x) }",
        {"x": normal(3, 8, 1)},
        "opfuse",
    ),
    "an LSTM of free length": (
        LSTM.format(steps="n"),
        {"x": normal(20_000, 1, 2), "w": normal(1, 8, 2)},
        "LSTM",
    ),
    "an LSTM of fixed length": (
        LSTM.format(steps=3),
        {"x": normal(3, 2, 2), "w": normal(1, 8, 2)},
        "opfuse",
    ),
    "a mask of ends and starts": (
        ATTENTION.format(mask="m"),
        PROJECTION | {"mask": np.array([3, 2, 1, 0], np.int32)},
        "Attention",
    ),
    "a mask of flags": (
        ATTENTION.format(mask="b,3"),
        PROJECTION | {"mask": np.array([[1, 1, 0], [1, 0, 0]], np.int32)},
        "opfuse",
    ),
    "a quantized LSTM of free length": (
        QUANTIZED_LSTM.format(steps="n"),
        {"x": normal(20_000, 1, 1)},
        "DynamicQuantizeLSTM",
    ),
    "a quantized LSTM of fixed length": (
        QUANTIZED_LSTM.format(steps=3),
        {"x": normal(3, 1, 1)},
        "opfuse",
    ),
    "quantized attention with a mask of ends and starts": (
        QUANTIZED_ATTENTION.format(mask="m"),
        QUANTIZED_PROJECTION | {"mask": np.array([3, 2, 1, 0], np.int32)},
        "QAttention",
    ),
    "quantized attention with a mask of flags": (
        QUANTIZED_ATTENTION.format(mask="b,3"),
        QUANTIZED_PROJECTION | {"mask": np.array([[1, 1, 0], [1, 0, 0]], np.int32)},
        "opfuse",
    ),
    "a training mode that is an input": (
        "g (float[n] x, float r, bool trains) => (float[n] y) { y = Dropout(x, r, trains) }",
        {"x": normal(4), "r": np.array(0, np.float32), "trains": np.array(True)},
        "Dropout",
    ),
    "a MaxUnpool to a larger shape": (
        """g (float[1,1,2] x, int64[1,1,2] i, int64[3] shape) => (float[1,1,n] y) {
            y = MaxUnpool <kernel_shape = [2], strides = [2]> (x, i, shape) }""",
        {"x": normal(1, 1, 2), "i": integers([[1, 2]]), "shape": integers(1, 1, 5)},
        "opfuse",
    ),
}


@pytest.mark.parametrize("case", LIMITS)
def test_it_claims_only_what_it_runs_for_every_input(case, tmp_path):
    text, inputs, step = LIMITS[case]
    model = model_of(text)
    session = Session(model, tmp_path, device="cpu")
    assert_same_tensors(session.outputs(inputs), run_onnxruntime(model, inputs))
    assert session.steps() == [step]


def test_packed_values_pass_between_the_runtimes(device, tmp_path):
    """ONNX Runtime keeps the casts, which read and give 4-bit values."""
    model = parse(
        """g (float[n] x) => (float[n] y) <float s = {0.25}> {
            q = QuantizeLinear <output_dtype = 22> (x, s)
            text = Cast <to = 8> (q)
            r = Cast <to = 22> (text)
            y = DequantizeLinear(r, s)
        }""",
        opset=21,
        ir_version=10,
    )
    session, inputs = Session(model, tmp_path, device=device), {"x": normal(5)}
    assert_same_tensors(session.outputs(inputs), run_onnxruntime(model, inputs))
    # It cannot copy them from a GPU.
    quantizers = ["opfuse"] * 2 if device == "cpu" else ["DequantizeLinear", "QuantizeLinear"]
    assert session.steps() == ["Cast", "Cast", *quantizers]


PICK = model_of("g (float[n] x, int64[n] i) => (float[m] y) { y = Gather(x, i) }")


def test_threads_share_a_session_and_an_error_is_one_runs(device, tmp_path):
    session, x = Session(PICK, tmp_path, device=device), normal(9)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*out of range"):
        session.outputs({"x": x, "i": np.array([9])})

    def is_right(count):
        return np.array_equal(session.outputs({"x": x, "i": np.arange(count)})["y"], x[:count])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [*range(9)] * 4))


def test_without_a_gpu_it_claims_nothing_and_says_why(tmp_path):
    script = """if True:
        import numpy, pathlib
        from test_onnxruntime_provider import PICK, Session

        session = Session(PICK, pathlib.Path.cwd())
        session.outputs({"x": numpy.ones(2, "f4"), "i": numpy.arange(2)})
        print(session.steps())
        Session(PICK, pathlib.Path.cwd(), device="cuda")
    """
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.stdout == "['Gather']\n"
    assert "leaves every node to ONNX Runtime: no GPU can be used (" in done.stderr
    assert "there is no CUDA GPU" in done.stderr


def test_a_bad_option_fails_the_session(tmp_path):
    with pytest.raises(Exception, match="precision 'fp4': expected one of"):
        Session(PICK, tmp_path, precision="fp4")
