"""What `explain` shows, and the switches that change it."""

import re

import numpy as np
import onnx
import pytest

import c_api
from harness import assert_same_tensors, normal, run_onnxruntime, write_tensors
from layered import NODES_IN_LAYER, rename, save_layers, save_mixture

GENERATED = ("--products", "generated")
IMAGE = {"image": normal(2, 8, 10, 10)}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("layers") / "model.onnx", count=5, width=128)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("mixture") / "model.onnx")


def decisions(report):
    taken = [step for step in report["rewrites"] + report["fusions"] if "decision" in step]
    return sorted(taken, key=lambda step: step["decision"])


def kernel_of(report, node):
    (kernel,) = [kernel for kernel in report["kernels"] if node in kernel["nodes"]]
    return kernel


def assert_runs_right(opfuse, device, mixture, *flags):
    outputs = opfuse.run(mixture, IMAGE, "--device", device, "--no-tune", *flags)
    assert_same_tensors(outputs, run_onnxruntime(mixture, IMAGE))


def test_a_kernel_has_its_nodes_emitter_bytes_and_time(opfuse, layers):
    kernel = kernel_of(opfuse.json("explain", layers, "--products", "library"), "/layer.0/MatMul")
    assert kernel["nodes"] == ["/layer.0/MatMul", "/layer.0/Add"]
    assert kernel["emitter"] == "library"
    assert kernel["bytes"] == 4 * (2 * 32 * 128 + 128 * 128 + 128)
    assert kernel["flops"] == 2 * 32 * 128 * 128
    assert kernel["predicted_us"] > 0


def test_a_kernel_that_rounds_an_operand_does_not_claim_the_product(opfuse, mixture):
    report = opfuse.json("explain", mixture, "--precision", "fp16", *GENERATED)
    assert kernel_of(report, "norm")["nodes"] == ["residual", "norm"]
    assert kernel_of(report, "out")["nodes"] == ["out", "tanh", "neg"]
    assert kernel_of(report, "softmax")["nodes"] == ["keys", "scores", "scale", "softmax", "mix"]
    assert ["norm", "out"] in [refusal["nodes"] for refusal in report["refused"]]


def test_repeated_layers_are_shown_once_with_a_count(opfuse, layers):
    text = opfuse("explain", layers, "--products", "library").stdout
    assert text.startswith("10 kernels on NVIDIA ")
    assert re.findall(r"^ +(\d+) +(\d+)x  (\w+)", text, re.M) == [
        ("1", "5", "library"),
        ("2", "5", "row"),
    ]
    assert re.search(r"add-into-product\n +5x  /layer.0/MatMul, /layer.0/Add\n", text)
    assert "/layer.3/" not in text
    assert "/layer.3/Softmax" in opfuse("explain", layers, "--all").stdout


def test_it_opens_with_a_summary_and_the_costliest_layers(opfuse, layers):
    report = opfuse.json("explain", layers, "--products", "library")
    kernels, summary = report["kernels"], report["summary"]
    assert [kernel["layer"] for kernel in kernels] == ["/layer.*/MatMul", "/layer.*"] * 5
    assert (summary["nodes"], summary["kernels"]) == (5 * NODES_IN_LAYER, 10)
    for key in ("bytes", "flops", "predicted_us"):
        assert summary[key] == pytest.approx(sum(kernel[key] for kernel in kernels))
    shares = {
        "/layer.*/MatMul": summary["emitters"]["library"],
        "/layer.*": summary["emitters"]["row"],
    }
    text = opfuse("explain", layers, "--products", "library").stdout
    rows = re.findall(r"^ +([\d.]+)% .* 5x +\d  (\S+)$", text.split("Kernels")[0], re.M)
    assert [layer for _, layer in rows] == sorted(shares, key=lambda name: -shares[name]["share"])
    assert all(float(share) == round(100 * shares[layer]["share"], 1) for share, layer in rows)


def test_long_lists_of_nodes_take_one_line_unless_all_is_asked_for(opfuse, tmp_path):
    scope = "/encoder/layers.0/feed_forward/activation/"
    names = {f"/layer.0/{op}": scope + op for op in ("Tanh", "Mul", "Div", "Softmax", "Sub", "Neg")}
    words = [
        "explain",
        rename(save_layers(tmp_path / "model.onnx"), names),
        "--products",
        "library",
    ]
    assert f"from {scope}{{Tanh, Mul, Div, Softmax, Sub, Neg}}\n" in opfuse(*words).stdout
    assert scope + "Neg" in opfuse(*words, "--all").stdout


def test_following_the_advice_ends_a_refusal(opfuse, mixture):
    def refusals(*flags):
        report = opfuse.json("explain", mixture, *flags)
        return [refusal for refusal in report["refused"] if refusal["nodes"] == ["out", "tanh"]]

    (refusal,) = refusals("--products", "library")
    assert "cuBLASLt's epilogue" in refusal["reason"]
    assert refusals(*refusal["advice"].split()[:2]) == []


def test_one_node_can_be_asked_about(opfuse, layers):
    report = opfuse.json("explain", layers, "--products", "library", "--node", "/layer.3/Tanh")
    assert [kernel["number"] for kernel in report["kernels"]] == [8]
    assert [refusal["nodes"][-1] for refusal in report["refused"]] == ["/layer.3/Tanh"]


def test_a_kernels_source_is_printed_alone(opfuse, layers):
    kernel = opfuse.json("explain", layers, "--source", *GENERATED)["kernels"][1]
    source = opfuse("explain", layers, "--kernel", "2", *GENERATED).stdout
    assert source == kernel["source"]
    assert f" {kernel['name']}(" in source


def test_the_ir_is_printed_after_any_pass(opfuse, layers):
    passes = opfuse("explain", layers, "--ir-after", "?", status=2).stderr.split("one of ")[1]
    ir = {name: opfuse("explain", layers, "--ir-after", name).stdout for name in passes.split(", ")}
    assert all(text.startswith("graph(%x0: f32[32,128])") for text in ir.values())
    assert [ir[name].count('"Softmax"') for name in ("import", "lower")] == [5, 0]
    assert [ir[name].count(" add(") for name in ("lower", "simplify")] == [5, 0]
    assert ["fusion(" in ir[name] for name in ("legalize", "fuse")] == [False, True]


@pytest.mark.parametrize("rule", ["scale-into-product", "attention", "product-as-tiles", "fuse"])
def test_a_rule_can_be_turned_off(opfuse, device, mixture, rule):
    flags = ("--disable-rule", rule, *GENERATED)
    assert rule in {step["rule"] for step in decisions(opfuse.json("explain", mixture, *GENERATED))}
    report = opfuse.json("explain", mixture, *flags)
    assert rule not in {step["rule"] for step in decisions(report)}
    assert (rule, "--disable-rule turns it off") in {
        (refusal["rule"], refusal["reason"]) for refusal in report["refused"]
    }
    assert_runs_right(opfuse, device, mixture, *flags)


@pytest.mark.parametrize(
    ("emitter", "products"),
    [
        ("loop", "library"),
        ("row", "library"),
        ("tile", "generated"),
        ("attention", "generated"),
        ("library", "library"),
    ],
)
def test_an_emitter_can_be_turned_off(opfuse, device, mixture, emitter, products):
    def fusions(*flags):
        # A moved node is named after both operators that it came from.
        flags += ("--disable-rule", "monotone-after-extreme")
        kernels = opfuse.json("explain", mixture, "--products", products, *flags)["kernels"]
        own = [kernel["operators"] for kernel in kernels if kernel["emitter"] == emitter]
        # One node by itself still needs a loop or a row kernel, and reads through views for free.
        least = 2 if emitter in ("loop", "row") else 0
        return [ops for ops in own if len(set(ops) - {"Reshape", "Transpose"}) >= least]

    assert fusions() != []
    assert fusions("--disable-emitter", emitter) == []
    assert_runs_right(opfuse, device, mixture, "--products", products, "--disable-emitter", emitter)


@pytest.mark.parametrize("node", ["relu", "scale", "softmax", "residual", "out", "tanh"])
def test_an_isolated_node_has_kernels_of_its_own(opfuse, device, mixture, node):
    def company(*flags):
        kernels = opfuse.json("explain", mixture, *GENERATED, *flags)["kernels"]
        return {name for kernel in kernels if node in kernel["nodes"] for name in kernel["nodes"]}

    assert company() > {node}
    assert company("--isolate", node) == {node}
    assert_runs_right(opfuse, device, mixture, *GENERATED, "--isolate", node)


def test_isolating_one_layer_leaves_the_others_as_they_were(opfuse, layers):
    def kernels(*flags):
        report = opfuse.json("explain", layers, *GENERATED, *flags)
        return [kernel["nodes"] for kernel in report["kernels"]]

    inside = [nodes for nodes in kernels("--isolate", "/layer.2/*") if "layer.2" in nodes[0]]
    assert set(map(len, inside)) == {1}
    assert len({nodes[0] for nodes in inside}) == NODES_IN_LAYER
    assert [nodes for nodes in kernels("--isolate", "/layer.2/*") if nodes not in inside] == [
        nodes for nodes in kernels() if "layer.2" not in nodes[0]
    ]


def test_optimize_keeps_an_isolated_node_out_of_its_groups(opfuse, layers, tmp_path):
    def ungrouped(*flags):
        opfuse("optimize", layers, "-o", tmp_path / "out.onnx", "--functions", *flags)
        return [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]

    assert "Softmax" not in ungrouped()
    assert ungrouped("--isolate", "/layer.2/Softmax").count("Softmax") == 1


def test_stopping_takes_exactly_the_first_decisions(opfuse, device, mixture):
    whole = decisions(opfuse.json("explain", mixture, *GENERATED))
    assert len(whole) > 10
    for count in range(len(whole) + 1):
        flags = (*GENERATED, "--stop-after", count)
        assert decisions(opfuse.json("explain", mixture, *flags)) == whole[:count]
        if device == "cpu" or count % 8 == 0:
            assert_runs_right(opfuse, device, mixture, *flags)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_node_is_kept_in_fp32(opfuse, device, precision, tmp_path):
    model, inputs = save_layers(tmp_path / "model.onnx", count=2), {"x0": normal(32, 32)}
    expected = run_onnxruntime(model, inputs)["x2"]

    def error(*nodes):
        flags = [word for node in nodes for word in ("--keep-fp32", node)]
        outputs = opfuse.run(model, inputs, "--device", device, "--precision", precision, *flags)
        return np.linalg.norm(outputs["x2"] - expected) / np.linalg.norm(expected)

    # The two products are equal but for the switch, so they must not share a kernel.
    assert min(error("/layer.0/MatMul"), error("/layer.1/MatMul")) > 10 * error("*/MatMul")
    assert max(error("/layer.0/MatMul"), error("/layer.1/MatMul")) < error()
    assert error("*/MatMul") < 2e-6


def test_the_library_takes_the_switches_as_options(mixture, tmp_path):
    write_tensors(tmp_path, IMAGE)
    options = {"isolate": "tanh", "disable-emitter": "attention", "stop-after": 3}
    with c_api.Model(mixture, **options) as model:
        report = model.explain(tmp_path)
    assert kernel_of(report, "tanh")["nodes"] == ["tanh"]
    assert "attention" not in {kernel["emitter"] for kernel in report["kernels"]}
    assert len(decisions(report)) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--isolate", "/layer.1/Tahn"], "no node '/layer.1/Tahn'; did you mean '/layer.1/Tanh'?"),
        (["--keep-fp32", "layer.1/matmul"], "did you mean '/layer.1/MatMul'?"),
        (["--node", "Conv*"], "no node 'Conv*'; `opfuse explain --all` names them"),
        (["--isolate", ""], "it is empty"),
        (["--disable-rule", "add-into-prodcut"], "did you mean 'add-into-product'?"),
        (["--disable-rule", "narrow-product"], "cannot be turned off"),
        (["--disable-emitter", "tiles"], "loop, row, tile, attention, library"),
        (["--stop-after", "-1"], "not a whole number"),
        (["--ir-after", "simplfy"], "did you mean 'simplify'?"),
        (["--kernel", "11", "--products", "library"], "the plan has 10"),
        (["--kernel", "1", "--products", "library"], "has no source"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_name_or_number_is_refused(opfuse, layers, flags, message):
    assert message in opfuse("explain", layers, *flags, status=2).stderr


@pytest.mark.parametrize("flags", [["--isolate", "/layer.1/Tahn"], ["--disable-rule", "fues"]])
def test_optimize_suggests_a_name_too(opfuse, layers, flags, tmp_path):
    done = opfuse("optimize", layers, "-o", tmp_path / "out.onnx", *flags, status=2)
    assert "did you mean" in done.stderr
