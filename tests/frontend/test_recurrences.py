"""A recurrence whose weights fit on chip is one kernel, and any other is unrolled or kept."""

import numpy as np
import pytest
from onnx import helper

import opfuse
from graphs import model_from_nodes, parse
from harness import assert_same_tensors, normal, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# The operator, the steps, the batch, the units, and its attributes.
ON_CHIP = [
    ("LSTM", 40, 16, 256, {"direction": "bidirectional"}),
    ("LSTM", 9, 1, 320, {}),
    ("LSTM", 17, 3, 37, {"direction": "reverse", "clip": 0.7, "input_forget": 1}),
    ("LSTM", 6, 53, 130, {}),
    ("GRU", 33, 5, 200, {"direction": "bidirectional", "linear_before_reset": 1}),
    ("GRU", 12, 1, 2, {"linear_before_reset": 1}),
    ("RNN", 21, 9, 500, {"activations": ["Relu"]}),
]


def recurrence(operator, steps, batch, units, attributes, dtype=np.float32):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    width = GATES[operator] * units
    inputs = {"x": normal(steps, batch, 8), "h": normal(directions, batch, units) / 2}
    weights = {
        "w": normal(directions, width, 8) / 3,
        "r": normal(directions, width, units) / np.float32(np.sqrt(units)),
        "b": normal(directions, 2 * width) / 4,
    }
    names, outputs = ["x", "w", "r", "b", "lengths", "h"], ["y", "last"]
    if operator == "LSTM":
        inputs["c"], weights["p"] = normal(directions, batch, units), normal(directions, 3 * units)
        names, outputs = [*names, "c", "p"], [*outputs, "cell"]
    inputs, weights = (
        {name: x.astype(dtype) for name, x in group.items()} for group in (inputs, weights)
    )
    inputs["lengths"] = np.linspace(steps, 1, batch).astype(np.int32)
    node = helper.make_node(operator, names, outputs, hidden_size=units, **attributes)
    return model_from_nodes([node], inputs, weights), inputs


def emitters(model, **options):
    return [kernel["emitter"] for kernel in opfuse.explain(model, **options)["kernels"]]


@pytest.mark.parametrize("case", ON_CHIP, ids=lambda case: "-".join(map(str, case[:4])))
def test_all_steps_are_one_kernel(device, case):
    model, inputs = recurrence(*case)
    assert emitters(model, target="h100").count("recurrent") == 1
    actual = opfuse.compile(model, device=device, products="generated").run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs), 1e-4, 2e-5)


@pytest.mark.parametrize("units", [64, 256, 500])
def test_in_16_bits(device, units):
    model, _ = recurrence("LSTM", 30, 2, units, {"direction": "bidirectional"}, np.float16)
    assert "recurrent" in emitters(model, target="h100")
    lengths = {"lengths": np.array([30, 11], np.int32)}
    assert opfuse.compare(model, lengths, device=device, products="generated")["passed"]


@pytest.mark.parametrize("target", ["h100", "a100", "t4"])
def test_a_small_one_needs_no_cluster(target):
    model, _ = recurrence("LSTM", 30, 2, 64, {})
    assert "recurrent" in emitters(model, target=target, assemble=True)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (("LSTM", 20, 2, 1024, {}), "do not fit on chip"),
        (("LSTM", 20, 1024, 256, {}), "a GEMM for each step is faster"),
        (("GRU", 20, 2, 16, {}), "not one matmul"),
    ],
)
def test_any_other_is_unrolled(case, reason):
    report = opfuse.explain(recurrence(*case)[0], target="h100")
    assert reason in str(report)
    assert len(report["kernels"]) >= 20
    assert not report["loops"]


@pytest.mark.parametrize(
    "case",
    [
        ("LSTM", 24, {"direction": "bidirectional"}),
        ("GRU", 20, {"direction": "reverse", "linear_before_reset": 1}),
        ("RNN", 9, {}),
    ],
    ids=lambda case: case[0],
)
@pytest.mark.parametrize("free", ["batch", "steps", "batch steps"])
@pytest.mark.parametrize("has_lengths", [True, False])
def test_a_bucket_keeps_the_one_kernel(device, case, free, has_lengths):
    operator, units, attributes = case

    def request(steps, batch):
        sizes = steps if "steps" in free else 30, batch if "batch" in free else 3
        model, inputs = recurrence(operator, *sizes, units, attributes)
        if not has_lengths:
            model.graph.node[0].input[4] = ""
        return model, inputs

    model, _ = request(30, 3)
    for port in model.graph.input:
        names = {"x": ["steps", "batch"], "lengths": ["batch"]}.get(port.name, ["", "batch"])
        for dim, name in zip(port.type.tensor_type.shape.dim, names, strict=False):
            if name in free.split():
                dim.dim_param = name
    for output in model.graph.output:
        output.ClearField("type")
    engine = opfuse.compile(model, device=device, products="generated")
    # The first leaves its elements where the padding of the others is.
    for steps, batch in [(32, 8), (31, 7), (29, 8), (30, 7)]:
        exact, inputs = request(steps, batch)
        assert_same_tensors(engine.run(inputs), run_onnxruntime(exact, inputs), 1e-4, 2e-5)
        assert engine.describe()["bucket"] is not None
        assert engine.describe()["kernels"] < 12
    assert engine.describe()["plans"] == 1


def test_a_recurrence_that_is_unrolled_takes_any_length_too(device):
    model, _ = recurrence("GRU", 8, 3, 16, {"direction": "bidirectional"})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    model.graph.output[0].ClearField("type")
    engine = opfuse.compile(model, device=device)
    for steps in (8, 7, 1):
        inputs = recurrence("GRU", steps, 3, 16, {"direction": "bidirectional"})[1]
        assert_same_tensors(engine.run(inputs), run_onnxruntime(model, inputs), 1e-4, 2e-5)
        assert (engine.describe()["bucket"] is None) == (steps == 1)


def test_planning_does_not_grow_with_the_steps():
    plans = [emitters(recurrence("LSTM", steps, 2, 32, {})[0]) for steps in (100, 10_000)]
    assert len(plans[0]) == len(plans[1]) < 8


def scan(cell):
    return parse(f"""g (float[2000,3,8] x, float[3,8] h, float[16,8] w, float[16] b)
        => (float[3,8] last, float[2000,3,8] y) <float half = {{0.5}}> {{
      last, y = Scan(h, x) <num_scan_inputs = 1, body = c (float[3,8] s, float[3,8] row)
          => (float[3,8] t, float[3,8] seen) {{
          sums = Gemm <transB = 1, alpha = 0.25> (s, w, b)
          gate, value = Split <axis = 1, num_outputs = 2> (sums)
          open = Sigmoid(gate)  mixed = Add(value, row)  {cell}  seen = Mul(t, half) }}>
    }}""")


@pytest.mark.parametrize(
    ("cell", "is_one_kernel"),
    [
        ("bent = Tanh(mixed)  t = Mul(open, bent)", True),
        ("bent = Softmax(mixed)  t = Mul(open, bent)", False),
        ("down = Transpose(open)  shape = Shape(s)  t = Reshape(down, shape)", False),
    ],
)
def test_a_cell_that_is_written_out(device, cell, is_one_kernel):
    model = scan(cell)
    inputs = {"x": normal(2000, 3, 8), "h": normal(3, 8), "w": normal(16, 8), "b": normal(16)}
    assert ("recurrent" in emitters(model)) == is_one_kernel
    actual = opfuse.compile(model, device=device, products="generated").run(inputs)
    assert_same_tensors(actual, run_onnxruntime(model, inputs), 1e-4, 1e-5)
