"""What the fuzzer leaves out of ONNX Runtime's operators for language models."""

import numpy as np
import pytest
from onnx import helper

import opfuse
from c_api import LibraryError, Model, run
from graphs import model_from_nodes, save
from harness import assert_same_tensors, normal, run_onnxruntime

HEADS, SHARED, SIZE = 4, 2, 16


def contrib(op_type, inputs, outputs="y", **attributes):
    """The names are separated by commas."""
    names = inputs.split(","), outputs.split(",")
    return helper.make_node(op_type, *names, domain="com.microsoft", **attributes)


def outputs_of(nodes, inputs, folder, device, constants=None):
    path = save(model_from_nodes(nodes, inputs, constants), folder)
    return run(path, inputs, device=device, tune=False)


def decoder(new, past, dtype="f", batch=1, sink=False, **attributes):
    """One layer, wired as ONNX Runtime's model builder does it."""
    random, width, features = np.random.default_rng(0), (HEADS + 2 * SHARED) * SIZE, 64
    nodes = [
        helper.make_node("ReduceSum", ["mask", "axes"], ["count"], keepdims=0),
        helper.make_node("Sub", ["count", "axes"], ["wide_last"]),
        helper.make_node("Cast", ["wide_last"], ["last"], to=6),
        contrib("MatMulNBits", "x,w,scales", "qkv", K=features, N=width, block_size=32),
        contrib(
            "GroupQueryAttention",
            "qkv,,,past_key,past_value,last,total,cos,sin" + ",,,sink" * sink,
            "y,key,value",
            num_heads=HEADS,
            kv_num_heads=SHARED,
            do_rotary=1,
            **attributes,
        ),
    ]
    angles = np.outer(np.arange(past + new), 0.5 ** np.arange(SIZE // 2))
    constants = {
        "axes": np.array([1]),
        "total": np.array(past + new, np.int32),
        "w": random.integers(0, 256, [width, 2, 16], np.uint8),
        "scales": (normal(width, 2) / 64).astype(dtype),
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
    } | ({"sink": normal(HEADS).astype(dtype)} if sink else {})
    caches = normal(2, batch, SHARED, past, SIZE).astype(dtype)
    inputs = {
        "x": normal(batch, new, features).astype(dtype),
        "mask": np.ones([batch, past + new], np.int64),
        "past_key": caches[0],
        "past_value": caches[1],
    }
    return model_from_nodes(nodes, inputs, constants), inputs


LAYERS = {
    "a prompt": {"new": 70, "past": 0},
    "a step": {"new": 1, "past": 130, "batch": 2},
    "a second prompt": {"new": 5, "past": 70},
    "a window and a cap": {"new": 70, "past": 0, "local_window_size": 9, "softcap": 2.0},
    "a sink": {"new": 1, "past": 70, "sink": True},
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer(device, layer, dtype, tmp_path):
    model, inputs = decoder(dtype=dtype, **LAYERS[layer])
    outputs = run(save(model, tmp_path), inputs, device=device, tune=False)
    tolerance = 1e-2 if dtype == "float16" else 1e-4
    assert_same_tensors(outputs, run_onnxruntime(model, inputs), tolerance, tolerance)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_attention_kernel_takes_it(opfuse, layer, tmp_path):
    path = save(decoder(dtype="float16", **LAYERS[layer])[0], tmp_path)
    plan = opfuse.json("explain", path, "--target", "h100", "--assemble")
    assert [kernel["emitter"] for kernel in plan["kernels"]].count("attention") == 1
    assert not plan["host_steps"]


def test_a_padded_prompt(device, tmp_path):
    model, inputs = decoder(new=6, past=0, batch=2)
    inputs["mask"][1, 4:] = 0
    y = run(save(model, tmp_path), inputs, device=device, tune=False)["y"]
    tokens = inputs["mask"] == 1
    np.testing.assert_allclose(y[tokens], run_onnxruntime(model, inputs)["y"][tokens], atol=1e-4)
    assert np.isfinite(y).all()


def growing_decoder():
    model, _ = decoder(new=1, past=140)
    (total,) = (tensor for tensor in model.graph.initializer if tensor.name == "total")
    model.graph.initializer.remove(total)
    nodes = [
        helper.make_node("Shape", ["mask"], ["length"], start=1),
        helper.make_node("Cast", ["length"], ["total"], to=6),
        *model.graph.node,
    ]
    model.graph.CopyFrom(
        helper.make_graph(
            nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    for port, (axis, name) in zip(
        model.graph.input, [(1, "new"), (1, "total"), (2, "past"), (2, "past")], strict=True
    ):
        dims = port.type.tensor_type.shape.dim
        dims[0].dim_param, dims[axis].dim_param = "batch", name
    return model


@pytest.mark.parametrize("batch", [1, 3])
def test_a_growing_cache_shares_its_plans(device, batch):
    model = growing_decoder()
    engine = opfuse.compile(model, device=device)
    steps = [(new, 0) for new in range(33, 37)] + [(1, past) for past in range(100, 112)]
    for new, past in steps + [(5, 70), (6, 71)] * (batch == 1):
        inputs = decoder(new=new, past=past, batch=batch)[1]
        inputs["mask"][1:, -3:] = past == 0  # These rows are shorter, so theirs go in earlier.
        outputs, expected = engine.run(inputs), run_onnxruntime(model, inputs)
        assert engine.describe()["bucket"]
        assert_same_tensors({"y": outputs["y"]}, {"y": expected["y"]}, 1e-4, 1e-4)
        for row, count in enumerate(inputs["mask"].sum(1)):
            for name in ("key", "value"):
                kept = np.s_[row, :, :count]
                np.testing.assert_allclose(outputs[name][kept], expected[name][kept], atol=1e-4)
    assert engine.describe()["plans"] <= 6


@pytest.mark.parametrize("padding", [0, 3])
def test_a_carried_cache_may_end_in_padding(device, padding):
    model = growing_decoder()
    for port in model.graph.output[1:]:
        port.CopyFrom(helper.make_tensor_value_info(port.name, 1, ["batch", SHARED, "total", SIZE]))
    engine = opfuse.compile(model, device=device, state={"past_key": "key", "past_value": "value"})
    first = decoder(new=1, past=100)[1]
    caches = {name: first[name] for name in ("past_key", "past_value")}
    for step in range(8):
        inputs = {"x": first["x"] + step / 8, "mask": np.ones([1, 101 + step], np.int64)}
        inputs["mask"][:, : padding * (step >= 3)] = 0
        y = engine.run(inputs | ({} if step else caches))["y"]
        expected = run_onnxruntime(model, inputs | caches)
        np.testing.assert_allclose(y, expected["y"], atol=1e-4)
        caches = {"past_key": expected["key"], "past_value": expected["value"]}
    assert engine.describe()["bucket"]
    assert engine.describe()["plans"] <= 3


def test_made_up_masks_fit_the_cache(device, tmp_path):
    with Model(save(decoder(new=3, past=9)[0], tmp_path), device=device) as model:
        assert model.compare()["passed"]


@pytest.mark.parametrize("count", [0, 2])
def test_a_length_outside_the_cache_is_an_error(device, count, tmp_path):
    model, inputs = decoder(new=1, past=4)
    inputs["mask"] *= count
    with pytest.raises(LibraryError, match="out of range"):
        run(save(model, tmp_path), inputs, device=device, tune=False)


# ONNX Runtime's CPU kernels lack the next forms, so it runs the plain ones.


@pytest.mark.parametrize("parts", [2, 3])
def test_packed_multi_head_attention(device, parts, tmp_path):
    all_three, bias = normal(2, 5, HEADS, 3, SIZE), {"bias": normal(3 * HEADS * SIZE)}
    plain = {name: all_three[:, :, :, i].reshape(2, 5, -1) for i, name in enumerate("qkv")}
    node = contrib("MultiHeadAttention", "q,k,v,bias", num_heads=HEADS)
    expected = run_onnxruntime(model_from_nodes([node], plain, bias), plain)
    inputs = {"q": all_three} if parts == 3 else {"q": plain["q"], "k": all_three[:, :, :, 1:]}
    node = contrib("MultiHeadAttention", "q,,,bias" if parts == 3 else "q,k,,bias", num_heads=HEADS)
    assert_same_tensors(outputs_of([node], inputs, tmp_path, device, bias), expected)


@pytest.mark.parametrize(
    ("op_type", "names", "results"),
    [
        ("MultiHeadAttention", "x,x,x,,,,past,past", "y,key,value"),
        ("Attention", "x,w,bias,,past,", "y,present"),
    ],
)
def test_a_cache_of_fixed_capacity(device, op_type, names, results, tmp_path):
    projects, width = op_type == "Attention", HEADS * SIZE
    x, cache = normal(2, 2, width), normal(*[2] * projects, 2, HEADS, 9, SIZE)
    weights = {"w": normal(width, 3 * width) / 8, "bias": normal(3 * width)} if projects else {}
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    plain = {"x": x, "past": cache[..., :4, :]}
    node = contrib(op_type, names, results, **attributes)
    expected = run_onnxruntime(model_from_nodes([node], plain, weights), plain)
    for name in results.split(",")[1:]:
        expected[name] = np.concatenate([expected[name], cache[..., 6:, :]], -2)

    attributes |= {"past_present_share_buffer": 1} if projects else {}
    node = contrib(op_type, names + ",used", results, **attributes)
    inputs = {"x": x, "past": cache, "used": np.array([4], np.int32)}
    assert_same_tensors(outputs_of([node], inputs, tmp_path, device, weights), expected)
    with pytest.raises(LibraryError, match="no room for 10 tokens"):
        outputs_of([node], inputs | {"used": np.array([8], np.int32)}, tmp_path, device, weights)


@pytest.mark.parametrize("new", [1, 3])
def test_a_grouped_cache_of_fixed_capacity_has_few_plans(device, new):
    capacity, width = 32, (HEADS + 2 * SHARED) * SIZE
    nodes = [
        helper.make_node("Shape", ["mask"], ["length"], start=1),
        helper.make_node("Cast", ["length"], ["total"], to=6),
        contrib(
            "GroupQueryAttention",
            "qkv,,,past_key,past_value,last,total",
            "y,key,value",
            num_heads=HEADS,
            kv_num_heads=SHARED,
        ),
    ]

    def inputs_at(total):
        key, value = normal(2, 1, SHARED, capacity, SIZE)
        caches = {"past_key": key, "past_value": value, "last": np.array([total - 1], np.int32)}
        return caches | {"qkv": normal(1, new, width), "mask": np.ones([1, total], np.int64)}

    model = model_from_nodes(nodes, inputs_at(9))
    model.graph.input[-1].type.tensor_type.shape.dim[1].dim_param = "used"
    padded, exact = (opfuse.compile(model, device=device, exact_shapes=on) for on in (False, True))
    for inputs in map(inputs_at, range(new, capacity + 1)):
        assert_same_tensors(padded.run(inputs), exact.run(inputs))
    assert padded.describe()["plans"] <= 4


def nbits(**changes):
    return contrib("MatMulNBits", "x,w,scales", **{"K": 32, "N": 3, "block_size": 16} | changes)


def grouped(inputs="x,x,x,,,last,total", **changes):
    return contrib("GroupQueryAttention", inputs, **{"num_heads": 2, "kv_num_heads": 2} | changes)


OPERANDS = {
    "x": normal(1, 2, 32),
    "w": np.zeros([3, 2, 8], np.uint8),
    "scales": normal(3, 2),
    "last": np.array([1], np.int32),
    "total": np.array(2, np.int32),
    "many": np.array(7, np.int32),
    "s": np.array(1, "f"),
    "table": normal(4, 8),
    "far": np.array([[0, -1]]),
}
BAD_NODES = {
    "its bits are 3": nbits(bits=3),
    "its block_size is 24": nbits(block_size=24),
    r"input 1 is u8\[3,2,8\], expected \[4,2,8\]": nbits(N=4),
    r"input 2 is f32\[3,2\], expected \[3,1\]": nbits(block_size=32),
    "cannot multiply": nbits(K=30),
    "its data are f32": contrib("GatherBlockQuantized", "scales,last,scales"),
    "quantized on their last axis": contrib("GatherBlockQuantized", "w,last,scales"),
    "32 features do not divide by 3": grouped(num_heads=3),
    "is 7, more than its 0 cached and 2 new tokens": grouped("x,x,x,,,last,many"),
    "is 1, less than its 2 new tokens": grouped("x,x,x,,,last,last"),
    "its input 7 is missing": grouped(do_rotary=1),
    "its local_window_size is 0": grouped(local_window_size=0),
    "quantized caches": grouped("x,x,x,,,last,total,,,,,,s"),
    "out of range": contrib("RotaryEmbedding", "x,far,table,table"),
    "takes u8 or i8 tensors, not f32": contrib("QLinearAdd", "x,s,,x,s,,s"),
    "a zero point for each part": contrib("QLinearConcat", "s,s,w,s", axis=0),
}


@pytest.mark.parametrize("message", BAD_NODES)
def test_a_bad_node_is_named(message, tmp_path):
    with pytest.raises(LibraryError, match=message):
        outputs_of([BAD_NODES[message]], OPERANDS, tmp_path, "cpu")
