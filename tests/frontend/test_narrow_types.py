"""8-bit floats, and the types of 4 and 2 bits, against ml_dtypes and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from c_api import UNSUPPORTED, LibraryError, Model, run
from graphs import model_from_nodes, optimize, save
from harness import assert_same_tensors, normal, run_onnxruntime

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
ALL = [*FLOATS, "float4_e2m1fn", "float8_e8m0fnu", *INTEGERS]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name))


def number_of(name):
    return helper.np_dtype_to_tensor_dtype(dtype_of(name))


def every_value(name):
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype_of(name)).bits
    return np.arange(1 << bits, dtype=np.uint8).view(dtype_of(name))


def random_values(random, name, shape):
    values = every_value(name)
    return random.choice(values[np.isfinite(values.astype("f"))], shape)


def run_nodes(nodes, inputs, constants, folder, device):
    model = model_from_nodes(nodes, inputs, constants, opset=25)
    return run(save(model, folder), inputs, device=device, tune=False)


def assert_same_numbers(actual, expected):
    """Also the signs of zeros."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype("f"), expected.astype("f")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (actual, expected)))


@pytest.mark.parametrize("name", ALL)
def test_every_code_is_read_and_moved(device, name, tmp_path):
    values = np.resize(every_value(name), (3, 343))  # Too many to fold, and not whole bytes.
    nodes = [
        helper.make_node("Cast", ["x"], ["given"], to=1),
        helper.make_node("Cast", ["w"], ["stored"], to=1),
        helper.make_node("Transpose", ["x"], ["moved"]),
    ]
    outputs = run_nodes(nodes, {"x": values}, {"w": values}, tmp_path, device)
    assert_same_numbers(outputs["given"], values.astype("f"))
    assert_same_numbers(outputs["stored"], values.astype("f"))
    assert_same_numbers(outputs["moved"], values.T)


def around_every_tie(name):
    grid = np.unique(every_value(name).astype("f"))
    grid = grid[np.isfinite(grid)]
    beyond = grid[-1] + (grid[-1] - grid[-2]) / 2
    ties = np.concatenate([grid, grid[:-1] / 2 + grid[1:] / 2, [beyond, -beyond]], dtype="f")
    return np.concatenate([ties, *(np.nextafter(ties, np.float32(to)) for to in (-np.inf, np.inf))])


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", [*FLOATS, "float4_e2m1fn"])
def test_floats_round_to_even(device, name, saturate, tmp_path):
    special = [-0.0, 3e38, -3e38, np.inf, -np.inf, *[np.nan] * (name in FLOATS)]
    x = np.concatenate([around_every_tie(name), special], dtype="f")
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=number_of(name), saturate=saturate),
        helper.make_node("Cast", ["narrow"], ["wide"], to=1),
        helper.make_node("CastLike", ["x", "narrow"], ["packed"], saturate=saturate),
    ]
    outputs = run_nodes(nodes, {"x": x}, {}, tmp_path, device)
    most = np.float32(ml_dtypes.finfo(dtype_of(name)).max)
    expected = (np.clip(x, -most, most) if saturate else x).astype(dtype_of(name))
    assert_same_numbers(outputs["wide"], expected.astype("f"))
    assert_same_numbers(outputs["packed"], expected)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize(
    ("mode", "exponents"),
    [("up", [1, 2, 2, -126]), ("down", [1, 1, 1, -127]), ("nearest", [1, 1, 2, -126])],
)
def test_powers_of_two_round_by_their_mode(device, mode, exponents, saturate, tmp_path):
    x = np.array([2, 2.5, 3, 1.75 * 2.0**-127, 0, np.inf, np.nan], "f")
    to = number_of("float8_e8m0fnu")
    node = helper.make_node("Cast", ["x"], ["y"], to=to, round_mode=mode, saturate=saturate)
    y = run_nodes([node], {"x": x}, {}, tmp_path, device)["y"]
    ends = [-127, 127] if saturate else [np.nan, np.nan]
    np.testing.assert_array_equal(y.astype("d"), 2.0 ** np.array([*exponents, *ends, np.nan]))


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_integers_round_and_wrap(device, name, tmp_path):
    inputs = {"x": np.arange(-80, 80, dtype="f") / 4}
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=number_of(name)),
        helper.make_node("Cast", ["narrow"], ["y"], to=1),
    ]
    expected = run_onnxruntime(model_from_nodes(nodes, inputs), inputs)
    assert_same_tensors(run_nodes(nodes, inputs, {}, tmp_path, device), expected, 0, 0)


def quantized_layer(seed, name):
    """Activations that pass through the type, times weights that are stored in it."""
    random = np.random.default_rng(seed)
    shape, axis, block = random.integers(1, 40, 2).tolist(), int(random.integers(-2, 2)), 0
    each = [[], [shape[axis]], list(shape)][seed % 3]
    if len(each) == 2:
        block = int(random.integers(2, 18))
        each[axis] = -(-shape[axis] // block)
    zero = random_values(random, name, each) if name in INTEGERS else np.zeros(each, dtype_of(name))
    constants = {
        "w": random_values(random, name, shape),
        "scale": np.array(2.0 ** random.integers(-4, 0, each), "f"),
        "zero": zero,
    }
    parameters = ["scale", "zero"][: 1 + (name in FLOATS or random.integers(3) > 0)]
    layout = {"axis": axis, "block_size": block}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", *parameters], ["a"], **layout),
        helper.make_node("DequantizeLinear", ["w", *parameters], ["b"], **layout),
        helper.make_node("Mul", ["a", "b"], ["y"]),
    ]
    inputs = {"x": normal(*shape)}
    return model_from_nodes(nodes, inputs, constants), inputs


@pytest.mark.parametrize("name", [*FLOATS, "int4", "uint4"])
def test_quantizers(device, name, tmp_path):
    for seed in range(9):
        model, inputs = quantized_layer(seed, name)
        outputs = run(save(model, tmp_path), inputs, device=device, tune=False)
        assert_same_tensors(outputs, run_onnxruntime(model, inputs), 0, 0)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "int4"])
def test_no_host_step_lies_between_quantizers(opfuse, name, tmp_path):
    path = save(quantized_layer(2, name)[0], tmp_path)
    assert not opfuse.json("explain", path, "--target", "h100", "--assemble")["host_steps"]


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
def test_optimize_keeps_quantizers_and_tensors(opfuse, name, tmp_path):
    model, _ = quantized_layer(2, name)
    before, after = model.graph, onnx.load(optimize(opfuse, save(model, tmp_path), tmp_path)).graph
    assert sorted(n.op_type for n in after.node) == sorted(n.op_type for n in before.node)
    stored = [{t.name: (t.data_type, t.raw_data) for t in g.initializer} for g in (before, after)]
    assert stored[0] == stored[1]


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_gather_block_quantized(device, name, tmp_path):
    for seed in range(12):
        random = np.random.default_rng(seed)
        shape = random.choice([2, 3, 16, 37], 3).tolist()
        gathered, quantized = random.integers(0, 3, 2).tolist()
        blocks = [-(-n // 16) if axis == quantized else n for axis, n in enumerate(shape)]
        constants = {"data": random_values(random, name, shape), "scales": normal(*blocks)}
        if seed % 2:
            constants["zero"] = random_values(random, name, blocks)
        inputs = {"i": random.integers(-shape[gathered], shape[gathered], [2, 3][seed % 3 // 2 :])}
        node = helper.make_node(
            "GatherBlockQuantized",
            ["data", "i", *list(constants)[1:]],
            ["y"],
            domain="com.microsoft",
            gather_axis=gathered,
            quantize_axis=quantized,
            block_size=16,
        )
        model = model_from_nodes([node], inputs, constants)
        outputs = run(save(model, tmp_path), inputs, device=device, tune=False)
        assert_same_tensors(outputs, run_onnxruntime(model, inputs), 0, 0)


@pytest.mark.parametrize("source", ["model.onnx", "model.plan"])
def test_the_command_line_gives_narrow_outputs(opfuse, device, source, tmp_path):
    inputs, constants = {"x": normal(5)}, {"w": every_value("int4")}
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=1),
        helper.make_node("ReduceMax", ["wide"], ["most"]),
        helper.make_node("Mul", ["x", "most"], ["scaled"]),
        helper.make_node("Cast", ["scaled"], ["y"], to=number_of("float8_e5m2")),
    ]
    path = save(model_from_nodes(nodes, inputs, constants), tmp_path)
    opfuse("compile", path, "-o", tmp_path / "model.plan", "--device", device)
    y = opfuse.run(tmp_path / source, inputs, "--device", device)["y"]
    assert_same_numbers(y, (inputs["x"] * 7).astype(dtype_of("float8_e5m2")))


def test_compare_makes_up_narrow_inputs(device, tmp_path):
    nodes = [helper.make_node("CastLike", ["x", "like"], ["y"])]
    inputs = {"x": every_value("int4"), "like": every_value("float8_e5m2")}
    with Model(save(model_from_nodes(nodes, inputs), tmp_path), device=device) as model:
        assert model.compare()["passed"]


def test_other_operators_name_the_type(tmp_path):
    nodes = [helper.make_node("Size", ["x"], ["n"]), helper.make_node("IsNaN", ["x"], ["y"])]
    with pytest.raises(LibraryError, match=r"IsNaN.*f8e5m2 is not supported") as error:
        run_nodes(nodes, {"x": every_value("float8_e5m2")}, {}, tmp_path, "cpu")
    assert error.value.code == UNSUPPORTED
