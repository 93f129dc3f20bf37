"""`optimize --from` and `--to` keep the part of a model between named tensors."""

import numpy as np
import onnx
import pytest

from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime
from rewrites import with_weights

LAYERS = """
graph (float[batch, 2, 4] x, float[4] gate, bool flag, float[4, 6] W, float[3, 4] U)
    => (float[rows, 4] y) <int64[2] matrix = {-1, 4}> {
    flat = Reshape(x, matrix)
    [first] wide = MatMul(flat, W)
    left, right = Split <axis = 1, num_outputs = 2> (wide)
    mixed = Mul(left, right)
    narrow = MatMul(mixed, U)
    y = If (flag) <
        then_branch = gated () => (float[rows, 4] product) { product = Mul(narrow, gate) },
        else_branch = plain () => (float[rows, 4] positive) { positive = Relu(narrow) }>
}"""


@pytest.fixture
def layers(tmp_path):
    """The file, and the value of each of its tensors in one run."""
    model = parse(LAYERS)
    inputs = with_weights(model)
    path = save(model, tmp_path)
    names = [name for node in model.graph.node[:-1] for name in node.output]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}
    return path, inputs | weights | run_onnxruntime(model, inputs)


@pytest.mark.parametrize(
    ("flags", "inputs", "outputs", "weights"),
    [
        ("--to wide", "x", "wide", "W"),
        ("--to mixed --to flat --to mixed", "x", "mixed flat", "W"),
        ("--from wide --to mixed", "wide", "mixed", ""),
        ("--from mixed", "mixed gate flag", "y", "U"),
        ("--from left --to mixed", "left x", "mixed", "W"),
        ("--from U --from mixed --to narrow", "U mixed", "narrow", ""),
    ],
)
def test_a_part_computes_what_it_did_in_the_whole(
    opfuse, layers, flags, inputs, outputs, weights, tmp_path
):
    path, values = layers
    part = onnx.load(optimize(opfuse, path, tmp_path, *flags.split()))
    assert [port.name for port in part.graph.input] == inputs.split()
    assert [w.name for w in part.graph.initializer if len(w.dims) == 2] == weights.split()
    results = run_onnxruntime(part, {name: values[name] for name in inputs.split()})
    assert_same_tensors(results, {name: values[name] for name in outputs.split()})


def test_free_sizes_stay_free_and_equal(opfuse, layers, tmp_path):
    flags = "--from", "left", "--from", "right", "--to", "mixed"
    part = onnx.load(optimize(opfuse, layers[0], tmp_path, *flags))
    left, right = (port.type.tensor_type.shape for port in part.graph.input)
    assert left == right
    assert left.dim[0].dim_param
    x = normal(7, 3)
    np.testing.assert_array_equal(run_onnxruntime(part, {"left": x, "right": x})["mixed"], x * x)


def test_an_operator_that_cannot_run_can_be_cut_away(opfuse, tmp_path):
    text = "graph (float[3] x) => (float[3] y) { inner = Relu(x)  y = acme.Decode(inner) }"
    path = save(parse(text, domains=', "acme": 1'), tmp_path)
    part = optimize(opfuse, path, tmp_path, "--to", "inner")
    assert count_operators(onnx.load(part)) == {"Relu": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to mixd", "no tensor 'mixd'; did you mean 'mixed'?"),
        ("--to first", "did you mean 'wide'?"),
        ("--to product", "only inside an If"),
        ("--from narrow --to wide", "depends on 'narrow'"),
    ],
)
def test_a_wrong_name_is_explained(opfuse, layers, flags, message, tmp_path):
    done = opfuse("optimize", layers[0], "-o", tmp_path / "part.onnx", *flags.split(), status=2)
    assert message in done.stderr
    assert not (tmp_path / "part.onnx").exists()
