"""What ONNX's node tests leave out: more attributes and types, ONNX Runtime's own operators, free
sizes and broken nodes."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from c_api import INVALID_INPUT, LibraryError, Model
from graphs import model_from_nodes, optimize, save
from harness import assert_same_tensors, read_tensors, run_onnxruntime, write_tensors

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


@dataclass
class Node:
    """One operator. An array is a graph input, a list an initializer, and None is left out."""

    op: str
    operands: tuple
    outputs: str
    opset: int
    attributes: dict

    @property
    def inputs(self):
        return {f"x{i}": x for i, x in enumerate(self.operands) if isinstance(x, np.ndarray)}

    def model(self):
        domain, _, op_type = self.op.rpartition(".")
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        results = [name.strip("_") for name in self.outputs.split()]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, domain=domain, **self.attributes)],
            "graph",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in self.inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results if name],
            [
                numpy_helper.from_array(np.array(x, "f" if isinstance(x[0], float) else "q"), name)
                for name, x in zip(names, self.operands, strict=True)
                if isinstance(x, list)
            ],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(op, *operands, outputs="y", opset=21, **attributes):
    return Node(op, operands, outputs, opset, attributes)


def microsoft(op, *operands, **attributes):
    return node(f"com.microsoft.{op}", *operands, **attributes)


def recurrent(op, gates, directions, *more, **attributes):
    weights = [normal(directions, gates * 4, size) / 2 for size in (3, 4)]
    bias, lengths = normal(directions, gates * 8), np.array([5, 2], np.int32)
    operands = [normal(5, 2, 3), *weights, bias, lengths, normal(directions, 2, 4), *more]
    outputs = "y h c" if op == "LSTM" else "y h"
    return node(op, *operands, outputs=outputs, hidden_size=4, **attributes)


IMAGE = normal(2, 4, 7, 6)
VOLUME = normal(2, 2, 4, 5, 3)
TOKENS = normal(2, 5, 8)
BYTES = integers(0, 256, 2, 4, 7, 6, dtype=np.uint8)
WEIGHT_BYTES = integers(-60, 60, 8, 3, dtype=np.int8)
PADDING = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
BOXES = np.array([[0.5, 1, 5, 6], [-2, 2, 9, 3.5]], np.float32)

CONVOLUTIONS = [
    node("Conv", normal(2, 3, 11), normal(4, 3, 3), normal(4), strides=[2], pads=[2, 1]),
    node(
        "Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1]
    ),
    node("Conv", IMAGE, normal(8, 1, 3, 3), normal(8), group=4, strides=[2, 2], pads=[1] * 4),
    node("Conv", IMAGE, normal(3, 4, 2, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    node("Conv", IMAGE, normal(3, 4, 1, 1), auto_pad="VALID"),
    node("Conv", VOLUME, normal(3, 2, 2, 3, 2), auto_pad="SAME_LOWER"),
    node("ConvTranspose", normal(2, 3, 5), normal(3, 2, 2), strides=[3], output_padding=[2]),
    node(
        "ConvTranspose",
        IMAGE,
        normal(4, 3, 3, 2),
        normal(6),
        group=2,
        strides=[2, 3],
        dilations=[2, 1],
        pads=[1, 0, 2, 1],
    ),
    node("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    node("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], output_shape=[14, 12]),
    node("ConvTranspose", IMAGE, normal(4, 2, 1, 2), strides=[3, 3], auto_pad="SAME_UPPER"),
    node("ConvTranspose", VOLUME, normal(2, 3, 2, 3, 2), strides=[2, 1, 2]),
    node("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    node("MaxPool", IMAGE, outputs="y i", kernel_shape=[3, 2], strides=[2, 2], pads=[1] * 4),
    node("MaxPool", VOLUME, outputs="y i", kernel_shape=[2, 2, 2], storage_order=1),
    node("GlobalLpPool", IMAGE, p=3),
    node("LRN", IMAGE, size=3, alpha=0.5),
]

POSITIONS = [
    *(
        node("Pad", IMAGE, [0, 0, 2, -1, 0, 0, 3, 2], mode=m)
        for m in ("constant", "reflect", "edge")
    ),
    node("Pad", IMAGE, [2, 3, 1, 4], None, [-1, 2], mode="wrap"),
    node("Pad", IMAGE, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5, opset=9),
    node("CumSum", normal(2, 300), [1]),
    node("CumSum", integers(-9, 9, 33, 2), [0], exclusive=1, reverse=1),
    node("GatherND", IMAGE, integers(-4, 4, 2, 3, 2, dtype=np.int64), batch_dims=1),
    node(
        "ScatterND", IMAGE, integers(-2, 2, 5, 2, dtype=np.int64), normal(5, 7, 6), reduction="add"
    ),
    node("TopK", integers(0, 4, 3, 9, 2), [4], outputs="y i", axis=1, largest=0),
    node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    node("Resize", IMAGE, [1.0, 1.0, 0.6, 2.5], opset=10),
    node(
        "Resize",
        BYTES,
        None,
        None,
        [2, 4, 10, 4],
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    ),
    node(
        "Resize",
        IMAGE,
        None,
        None,
        [2, 4, 3, 11],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    node("Resize", VOLUME, None, [1.0, 1.0, 2.0, 0.5, 2.0], mode="linear"),
    node("GridSample", IMAGE, normal(2, 3, 5, 2), padding_mode="reflection", mode="cubic"),
    node("GridSample", VOLUME, normal(2, 3, 2, 2, 3), padding_mode="border", align_corners=1),
    node("RoiAlign", IMAGE, BOXES, [1, 0], output_height=2, output_width=3),
]

PRODUCTS = [
    node("Einsum", IMAGE, normal(2, 4, 5, 6), equation="bhqd,bhkd->bqhk"),
    node("Einsum", normal(2, 1, 3), normal(1, 4, 3), normal(3, 5), equation="...j,...j,jk->k..."),
    node("Einsum", normal(3, 2, 3), normal(4), equation="iji,a"),
    recurrent("RNN", 1, 1, direction="reverse", activations=["Relu"]),
    recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    recurrent("GRU", 3, 1, clip=0.5),
    recurrent("LSTM", 4, 2, normal(2, 2, 4), normal(2, 12), direction="bidirectional"),
    recurrent(
        "LSTM",
        4,
        1,
        input_forget=1,
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    node(
        "ConvInteger",
        BYTES,
        integers(0, 256, 4, 1, 3, 3, dtype=np.uint8),
        np.array(9, np.uint8),
        group=4,
        pads=[1] * 4,
    ),
    node(
        "MatMulInteger",
        integers(0, 256, 2, 5, 8, dtype=np.uint8),
        WEIGHT_BYTES,
        np.array(7, np.uint8),
        integers(-5, 5, 3, dtype=np.int8),
    ),
]

RUNTIME_FUSIONS = [
    microsoft("FusedConv", IMAGE, normal(4, 4, 1, 1), normal(4), IMAGE, activation="Relu"),
    microsoft(
        "FusedConv", IMAGE, normal(3, 4, 3, 3), activation="Clip", activation_params=[0.0, 6.0]
    ),
    microsoft(
        "FusedGemm",
        normal(3, 4),
        normal(5, 4),
        normal(5),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    microsoft("FusedMatMul", TOKENS, TOKENS, transB=1, alpha=0.25),
    microsoft(
        "FusedMatMul", normal(5, 2, 3), normal(5, 2, 4), transA=1, transBatchA=1, transBatchB=1
    ),
    microsoft("Gelu", TOKENS),
    microsoft("BiasGelu", TOKENS, normal(8)),
    microsoft("FastGelu", TOKENS, normal(8)),
    microsoft("QuickGelu", TOKENS, alpha=1.0),
    node("SimplifiedLayerNormalization", TOKENS, normal(8), epsilon=1e-3),
    microsoft("SkipLayerNormalization", TOKENS, normal(2, 5, 8), *normal(3, 8), outputs="y _ _ s"),
    microsoft("SkipSimplifiedLayerNormalization", TOKENS, normal(2, 5, 8), *normal(2, 8)),
    microsoft(
        "EmbedLayerNormalization",
        integers(0, 9, 2, 5),
        integers(0, 2, 2, 5),
        normal(9, 8),
        normal(6, 8),
        normal(2, 8),
        *normal(2, 8),
        PADDING,
        outputs="y n",
    ),
    microsoft(
        "MultiHeadAttention",
        *normal(3, 2, 5, 8),
        normal(24),
        PADDING,
        normal(1, 2, 5, 5),
        num_heads=2,
    ),
    microsoft(
        "MultiHeadAttention",
        *normal(3, 2, 5, 8),
        None,
        None,
        None,
        *normal(2, 2, 2, 3, 4),
        outputs="y k v",
        num_heads=2,
        unidirectional=1,
        scale=0.3,
    ),
    microsoft("MultiHeadAttention", TOKENS, *normal(2, 2, 7, 8), num_heads=2, unidirectional=1),
    microsoft(
        "Attention", TOKENS, normal(8, 24), normal(24), np.array([5, 3], np.int32), num_heads=2
    ),
    microsoft(
        "Attention",
        TOKENS,
        normal(8, 24),
        normal(24),
        None,
        normal(2, 2, 2, 3, 4),
        outputs="y cache",
        num_heads=2,
        unidirectional=1,
    ),
    microsoft("DynamicQuantizeMatMul", TOKENS, WEIGHT_BYTES, [0.1, 0.2, 0.3], None, normal(3)),
    microsoft(
        "MatMulIntegerToFloat",
        integers(0, 256, 5, 8, dtype=np.uint8),
        WEIGHT_BYTES,
        [0.1],
        [0.1, 0.2, 0.3],
        np.array(7, np.uint8),
    ),
]

BROKEN = [
    (node("Conv", IMAGE, normal(4, 3, 3, 3)), "weights take 3 channels"),
    (node("Conv", IMAGE, normal(4, 4, 3, 3), normal(5)), "input 2"),
    (node("Conv", IMAGE, normal(4, 4, 3, 3), strides=[0, 1]), "strides"),
    (node("Conv", IMAGE, normal(4, 4, 3, 3), group=0), "group"),
    (node("ConvTranspose", IMAGE, normal(4, 4, 3)), "do not fit"),
    (node("Pad", IMAGE, [1, 1]), "pads"),
    (node("Pad", IMAGE, [0] * 8, mode="mirror"), "mirror"),
    (node("Resize", IMAGE, None, [2.0]), "scales or sizes"),
    (node("Resize", IMAGE, None, [1.0, 1.0, -1.0, 1.0]), "scale -1"),
    (node("TopK", IMAGE, [7], outputs="y i"), "7 of 6"),
    (node("GatherND", IMAGE, np.array([[2]])), "out of range"),
    (node("ScatterND", normal(3), np.array([[3]]), normal(1)), "out of range"),
    (node("ScatterElements", normal(3), np.array([0, 1]), normal(1)), "input 2"),
    (node("TensorScatter", TOKENS, normal(2, 2, 8), np.array([0, 4]), opset=24), "out of range"),
    (node("RoiAlign", IMAGE, BOXES, [0, 2]), "index.* out of range"),
    (node("Einsum", IMAGE, equation="ij->i"), "does not fit"),
    (node("Einsum", normal(2, 3), equation="ij->ik"), "unknown or repeated"),
    (node("LSTM", TOKENS, normal(1, 16, 8), normal(1, 12, 4), hidden_size=4), "input 2"),
    (node("Attention", *normal(3, 2, 5, 8), q_num_heads=3, kv_num_heads=3, opset=23), "divide"),
]


def name_of(value):
    return value.op if isinstance(value, Node) else ""


def run(model, inputs, folder, device):
    onnx.save(model, folder / "model.onnx")
    write_tensors(folder, inputs)
    with Model(folder / "model.onnx", device=device, tune=False) as loaded:
        loaded.run(folder, folder)
    return read_tensors(folder, "output")


def assert_survives_optimize(model, inputs, folder, **options):
    onnx.save(model, folder / "free.onnx")
    with Model(folder / "free.onnx", **options) as loaded:
        loaded.optimize(folder / "optimized.onnx")
    actual = run_onnxruntime(folder / "optimized.onnx", inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs))


@pytest.mark.parametrize("case", CONVOLUTIONS + POSITIONS + PRODUCTS + RUNTIME_FUSIONS, ids=name_of)
def test_matches_onnxruntime(case, device, tmp_path):
    expected = run_onnxruntime(case.model(), case.inputs)
    assert_same_tensors(run(case.model(), case.inputs, tmp_path, device), expected)


@pytest.mark.parametrize("case", CONVOLUTIONS + POSITIONS, ids=name_of)
def test_survives_optimize_with_free_sizes(case, tmp_path):
    model = case.model()
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"size{axis}"
    assert_survives_optimize(model, case.inputs, tmp_path)


@pytest.mark.parametrize(
    ("case", "free"),
    [
        (node("Einsum", normal(1, 1), equation="ii->i"), (0, 1)),
        (node("QuantizeLinear", normal(3), np.float32([0.5])), (1, 0)),
        (node("DequantizeLinear", BYTES[0, 0, 0], np.float32([0.5])), (1, 0)),
        (node("DFT", normal(2, 6, 1), opset=17), (0, 2)),
    ],
    ids=name_of,
)
def test_optimize_allows_that_a_free_size_is_1(case, free, tmp_path):
    model, (index, axis) = case.model(), free
    model.graph.input[index].type.tensor_type.shape.dim[axis].dim_param = "free"
    assert_survives_optimize(model, case.inputs, tmp_path)


@pytest.mark.parametrize("shape", [(2, 3, 0, 4), (2, 0, 3, 4)])
def test_empty_softmax_upgrades_to_an_opset_without_allowzero(shape, tmp_path):
    case = node("Softmax", normal(*shape), axis=2, opset=11)
    assert_survives_optimize(case.model(), case.inputs, tmp_path, opset=13)


@pytest.mark.parametrize("case", CONVOLUTIONS[1:3] + CONVOLUTIONS[7:8], ids=name_of)
def test_convolves_in_fp16(case, device, tmp_path):
    halves = node(case.op, *(x.astype(np.float16) for x in case.operands), **case.attributes)
    exact = run_onnxruntime(case.model(), {n: x.astype("f") for n, x in halves.inputs.items()})["y"]
    actual = run(halves.model(), halves.inputs, tmp_path, device)["y"]
    assert actual.dtype == np.float16
    assert np.linalg.norm(actual - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize(("alpha", "beta"), [(2.0, -3.0), (0.5, 0.25)])
def test_integer_gemm_scales(alpha, beta, device, tmp_path):
    a, b, c = integers(-9, 9, 3, 4), integers(-9, 9, 4, 5), integers(-9, 9, 5)
    case = node("Gemm", a, b, c, alpha=alpha, beta=beta)
    expected = {"y": (a @ b * alpha + c * beta).astype(np.int32)}
    assert_same_tensors(run(case.model(), case.inputs, tmp_path, device), expected)


@pytest.mark.parametrize(("case", "message"), BROKEN, ids=name_of)
def test_broken_node_is_an_error(case, message, device, tmp_path):
    with pytest.raises(LibraryError, match=message) as caught:
        run(case.model(), case.inputs, tmp_path, device)
    assert caught.value.code == INVALID_INPUT


def test_a_small_result_of_a_shared_weight_folds_at_once_or_never(opfuse, tmp_path):
    nodes = [
        helper.make_node("Cos", ["stored"], ["w"]),
        helper.make_node("Exp", ["w"], ["powers"]),
        helper.make_node("ReduceMax", ["w"], ["largest"], axes=[0]),
    ]
    model = model_from_nodes(nodes, {}, {"stored": normal(2, 900)}, opset=17)
    optimize(opfuse, save(model, tmp_path), tmp_path)  # It runs twice, and compares.
