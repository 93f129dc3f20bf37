"""Sorts, scatters, searches and resizing are planned for the GPU, and agree with ONNX Runtime."""

import json

import numpy as np
import pytest
from onnx import helper

from c_api import INVALID_INPUT, LibraryError, run
from graphs import model_from_nodes, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime, write_tensors
from opfuse import compile as compile_model

RANDOM = np.random.default_rng(0)


def model_of(operator, inputs, constants=(), outputs=("y",), **attributes):
    """The node takes the inputs and then the constants."""
    node = helper.make_node(operator, [*inputs, *constants], outputs, **attributes)
    return model_from_nodes([node], inputs, dict(constants), opset=18), inputs


def boxes(*shape):
    corners = RANDOM.uniform(0, 30, (*shape, 2))
    return np.concatenate([corners, corners + RANDOM.uniform(1, 9, (*shape, 2))], -1).astype("f")


def distinct(*shape):
    return RANDOM.permutation(np.prod(shape)).reshape(shape).astype("f")


CASES = {
    "top_k": model_of("TopK", {"x": distinct(3, 20000)}, {"k": np.array([50])}, ["y", "i"]),
    "sort": model_of(
        "TopK", {"x": distinct(9000, 2)}, {"k": np.array([9000])}, ["y", "i"], axis=0, largest=0
    ),
    "scatter_rows": model_of(
        "ScatterND",
        {"x": normal(50, 16), "i": RANDOM.integers(-50, 50, (300, 1)), "u": normal(300, 16)},
        reduction="add",
    ),
    "scatter_elements": model_of(
        "ScatterElements",
        {"x": normal(20, 30), "i": RANDOM.integers(0, 30, (20, 400)), "u": normal(20, 400)},
        axis=1,
        reduction="max",
    ),
    "roi_align": model_of(
        "RoiAlign",
        {"x": normal(2, 8, 32, 32), "b": boxes(20), "n": RANDOM.integers(0, 2, 20)},
        output_height=7,
        output_width=7,
    ),
    "non_zero": model_of("NonZero", {"x": RANDOM.integers(0, 2, (70, 300)).astype("f")}),
    "suppression": model_of(
        "NonMaxSuppression",
        {"b": boxes(2, 500), "s": distinct(2, 3, 500)},
        {"most": np.array([300]), "overlap": np.array([0.3], "f"), "least": np.array([99.5], "f")},
    ),
}


def explain(opfuse, model, inputs, folder, *flags):
    write_tensors(folder, inputs)
    given = ["--inputs", folder] if inputs else []
    return opfuse.json("explain", save(model, folder), *given, "--target", "h100", *flags)


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime_with_the_same_bits_each_time(name, device, tmp_path):
    model, inputs = CASES[name]
    first, second = (run(save(model, tmp_path), inputs, device=device, tune=False) for _ in "12")
    assert_same_tensors(first, run_onnxruntime(model, inputs))
    assert_same_tensors(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_needs_no_host_step(name, opfuse, tmp_path):
    plan = explain(opfuse, *CASES[name], tmp_path, "--assemble")
    assert not plan["host_steps"]
    assert "indexing" in {kernel["emitter"] for kernel in plan["kernels"]}


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("scatter_rows", {"i": np.full((300, 1), 50)}, "out of range"),
        ("roi_align", {"n": np.full(20, -1)}, "out of range"),
        ("roi_align", {"b": boxes(20) * np.float32(1e9)}, "too large to sample"),
    ],
)
def test_bad_indices_are_an_error_that_leaves_the_device_usable(
    name, bad, message, device, tmp_path
):
    model, inputs = CASES[name]
    path = save(model, tmp_path)
    with pytest.raises(LibraryError, match=message) as caught:
        run(path, inputs | bad, device=device, tune=False)
    assert caught.value.code == INVALID_INPUT
    assert_same_tensors(run(path, inputs, device=device, tune=False), run_onnxruntime(path, inputs))


@pytest.mark.parametrize("rows", [[1, 2, 3], [4, 0, 2]], ids=["box", "table"])
def test_a_scatter_with_constant_indices_fuses(rows, opfuse, device, tmp_path):
    nodes = [
        helper.make_node("Neg", ["u"], ["n"]),
        helper.make_node("ScatterND", ["x", "i", "n"], ["s"]),
        helper.make_node("Relu", ["s"], ["y"]),
    ]
    inputs = {"x": normal(5, 8), "u": normal(3, 8)}
    model = model_from_nodes(nodes, inputs, {"i": np.array(rows)[:, None]})
    plan = explain(opfuse, model, inputs, tmp_path)
    assert [kernel["emitter"] for kernel in plan["kernels"]] == ["loop"]
    actual = run(save(model, tmp_path), inputs, device=device, tune=False)
    assert_same_tensors(actual, run_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    ("indices", "is_checked"),
    [
        ("j = Mod(i, six)", False),
        ("j = Clip(i, zero, five)", False),
        ("j = Clip(i, zero, six)", True),
        ("k = Mod(i, six)  j = Add(k, five)", True),
        ("k = Max(i, zero)  l = Add(k, five)  j = Min(l, five)", True),  # The sum may wrap.
    ],
)
def test_a_gather_is_checked_unless_it_is_in_range(indices, is_checked, opfuse, tmp_path):
    model = parse(f"""g (float[6,4] x, int64[3] i) => (float[3,4] y)
        <int64 zero = {{0}}, int64 five = {{5}}, int64 six = {{6}}> {{
        {indices}  y = Gather(x, j)
    }}""")
    plan = explain(opfuse, model, {}, tmp_path, "--source")
    assert ("i64* fault" in json.dumps(plan)) == is_checked


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_fuses_and_is_not_checked(mode, opfuse, tmp_path):
    model = parse(f"""g (float[1,8,10,12] x, float[1,8,20,36] z) => (float[1,8,20,36] y)
        <float[4] scales = {{1, 1, 2, 3}}> {{
        r = Resize <mode = "{mode}"> (x, "", scales)  y = Add(r, z)
    }}""")
    plan = explain(opfuse, model, {}, tmp_path, "--source")
    assert len(plan["kernels"]) == 1
    source = json.dumps(plan)
    assert "i64* fault" not in source
    assert ("const i64*" in source) == (mode == "linear")  # Only that reads a table.


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_few_of_very_many(opfuse, device, dtype, largest, tmp_path):
    x = np.random.default_rng(0).integers(-3000, 3000, (20, 110_003)).astype(dtype)
    x[0], x[1, -2:] = 7, [-9999, 9999]
    if dtype == np.float32:
        x[2, ::5], x[3, 40:], x[3, 70_000:70_020] = np.nan, np.nan, np.inf
    node = helper.make_node("TopK", ["x", "k"], ["y", "i"], largest=largest)
    model = model_from_nodes([node], {"x": x}, {"k": np.array([50])})
    assert "top-k-of-leaders" in str(explain(opfuse, model, {}, tmp_path))
    # NaN is the largest, and of equal elements the first wins.
    keys = np.nan_to_num(x.astype(np.float64), nan=2e9, posinf=1e9)
    expected = np.argsort(-keys if largest else keys, axis=1, kind="stable")[:, :50]
    np.testing.assert_array_equal(compile_model(model, device=device).run(x)["i"], expected)
