"""Models with more steps or branches than a kernel takes tensors.

The CPU device plans them as a GPU would, but need not compile hundreds of kernels.
"""

import numpy as np
import pytest
from onnx import helper

from c_api import run
from graphs import model_from_nodes, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime

STEPS = 510


def assert_runs(model, inputs, device, folder):
    actual = run(save(model, folder), inputs, device=device, tune=False)
    assert_same_tensors(actual, run_onnxruntime(model, inputs))


def recurrent(operator, gates):
    inputs = {"x": normal(STEPS, 2, 4)}
    weights = {"w": normal(1, 8 * gates, 4), "r": normal(1, 8 * gates, 8) / 8}
    node = helper.make_node(operator, ["x", "w", "r"], ["y"], hidden_size=8)
    return model_from_nodes([node], inputs, weights), inputs


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_long_sequence(operator, gates, tmp_path):
    assert_runs(*recurrent(operator, gates), "cpu", tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})],
)
def test_an_unrolled_step_of_both_directions_is_one_kernel(
    opfuse, device, operator, gates, attributes, dtype, tmp_path
):
    steps, width = 40, 64 * gates
    arrays = {"x": normal(steps, 16, 32), "w": normal(2, width, 32) / 6}
    arrays |= {"r": normal(2, width, 64) / 10, "b": normal(2, 2 * width)}
    node = helper.make_node(
        operator, list(arrays), ["y"], hidden_size=64, direction="bidirectional", **attributes
    )

    def in_type(own):
        x, *weights = (array.astype(dtype).astype(own) for array in arrays.values())
        return model_from_nodes([node], {"x": x}, dict(zip("wrb", weights, strict=True))), {"x": x}

    model, inputs = in_type(dtype)
    path = save(model, tmp_path)
    rule = "persistent-recurrence"
    flags = ["--target", "h100", "--source", "--disable-rule", rule]
    kernels = opfuse.json("explain", path, *flags)["kernels"]
    assert steps <= len(kernels) <= steps + 8
    assert len({kernel["source"] for kernel in kernels}) <= 10
    options = {"products": "generated", "tune": False, "disable-rule": rule}
    actual = run(path, inputs, device=device, **options)["y"]
    expected = run_onnxruntime(*in_type("float32"))["y"]
    np.testing.assert_allclose(actual, expected, atol=3e-3 if dtype == "float16" else 2e-5)


def test_a_long_loop_and_a_long_scan(tmp_path):
    model = parse(f"""
    g (float[{STEPS},4] x, float[4] z) => (float[{STEPS},4] looped, float[{STEPS},4] scanned)
        <int64 count = {{{STEPS}}}, bool yes = {{1}}> {{
      end, looped = Loop(count, yes, z) <body = b (int64 i, bool go, float[4] v)
          => (bool go, float[4] w, float[4] out) {{ w = Sin(v)  out = Neg(w) }}>
      last, scanned = Scan(z, x) <num_scan_inputs = 1, body = c (float[4] s, float[4] row)
          => (float[4] t, float[4] seen) {{ t = Max(s, row)  seen = Add(t, row) }}>
    }}""")
    assert_runs(model, {"x": normal(STEPS, 4), "z": normal(4)}, "cpu", tmp_path)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_concat_of_many_branches(axis, tmp_path):
    factors = {f"c{i}": np.float32(i + 2) for i in range(STEPS)}
    nodes = [helper.make_node("Exp", ["x"], ["e"])]
    nodes += [helper.make_node("Mul", ["e", name], [f"{name}e"]) for name in factors]
    nodes += [helper.make_node("Concat", [f"{name}e" for name in factors], ["y"], axis=axis)]
    inputs = {"x": normal(2, 4)}
    assert_runs(model_from_nodes(nodes, inputs, factors), inputs, "cpu", tmp_path)


def test_a_report_grows_only_with_the_number_of_branches(opfuse, tmp_path):
    def report_size(branches):
        weights = {f"w{i:03}": normal(32, 32).astype("float16") + i for i in range(branches)}
        nodes = [helper.make_node("MatMul", ["x", name], [f"{name}x"]) for name in weights]
        nodes += [helper.make_node("Relu", [f"{name}x"], [f"{name}r"]) for name in weights]
        nodes += [helper.make_node("Concat", [f"{name}r" for name in weights], ["y"], axis=1)]
        model = model_from_nodes(nodes, {"x": normal(64, 32).astype("float16")}, weights)
        return len(str(opfuse.json("explain", save(model, tmp_path), "--target", "h100")))

    assert report_size(300) < 12 * report_size(30)


def test_a_concat_of_many_inputs(device, tmp_path):
    inputs = {f"x{i}": normal(2, 1 + i % 3) + i for i in range(STEPS)}
    node = helper.make_node("Concat", list(inputs), ["y"], axis=1)
    assert_runs(model_from_nodes([node], inputs), inputs, device, tmp_path)


def test_a_merged_decoder_takes_an_empty_cache_with_no_batch(device, tmp_path):
    model = parse("""g (float[batch,past,4] cache, float[batch,1,4] x, bool uses_cache)
        => (float[batch,total,4] y) {
      y = If(uses_cache) <
        then_branch = a () => (float[?,?,4] t) { t = Concat <axis = 1> (cache, x) },
        else_branch = b () => (float[?,?,4] u) { u = Neg(x) }>
    }""")
    inputs = {"cache": normal(0, 1, 4), "x": normal(2, 1, 4), "uses_cache": np.array(False)}
    assert_runs(model, inputs, device, tmp_path)
