"""`optimize --precision` writes a mixed-precision file, and keeps in fp32 what has to be."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from graphs import count_operators, parse, save
from harness import normal, optimize_and_check, run_onnxruntime
from rewrites import with_weights


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def scale_weights(model, **factors):
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor) * factors.get(tensor.name, 1)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


class Converted:
    def __init__(self, opfuse, folder, model, samples, *flags, precision="fp16"):
        self.source, self.path = save(model, folder), folder / f"{precision}.onnx"
        if samples:
            (folder / "samples").mkdir(exist_ok=True)
            flags = (*flags, "--samples", folder / "samples")
        for number, sample in enumerate(samples):
            np.savez(folder / "samples" / f"{number}.npz", **sample)
        self.flags = "--precision", precision, *flags
        self.report = optimize_and_check(opfuse, self.source, self.path, *self.flags)["conversion"]
        self.causes = {node["node"]: node["cause"] for node in self.report["kept_fp32"]}
        self.model = onnx.load(self.path)
        self.weights = {tensor.name: tensor.data_type for tensor in self.model.graph.initializer}

    def assert_close(self, opfuse, inputs, tolerance=5e-3):
        """ONNX Runtime skips many roundings on the CPU, and an unfused run skips none."""
        expected = run_onnxruntime(self.source, inputs)
        unfused = opfuse.run(self.path, inputs, "--device", "cpu", "--no-fuse")
        for outputs in (run_onnxruntime(self.path, inputs), unfused):
            for name, wanted in expected.items():
                assert relative_error(outputs[name], wanted) < tolerance


MLP = """graph (float[n, 32] x, float[32, 32] W, float[32] B, float[32, 32] U) => (float[n, 32] y) {
    [first] p = MatMul(x, W)  q = Add(p, B)  [gate] r = Tanh(q)  [second] y = MatMul(r, U) }"""


def test_an_ordinary_model_is_converted_whole(opfuse, tmp_path):
    model = parse(MLP)
    inputs = with_weights(model)
    converted = Converted(opfuse, tmp_path, model, [inputs])
    assert (converted.report["converted"], converted.causes) == (3, {})
    assert set(converted.weights.values()) == {TensorProto.FLOAT16}
    assert count_operators(converted.model)["Cast"] == 2
    converted.assert_close(opfuse, inputs)


def test_bf16_has_the_range_that_fp16_lacks(opfuse, tmp_path):
    model = parse(MLP.replace("Tanh", "Relu"))
    inputs = {"x": with_weights(model)["x"] * 1e6}
    converted = Converted(opfuse, tmp_path, model, [inputs], precision="bf16")
    assert set(converted.weights.values()) == {TensorProto.BFLOAT16}
    y = opfuse.run(converted.path, inputs, "--device", "cpu")["y"]
    assert relative_error(y, run_onnxruntime(converted.source, inputs)["y"]) < 2e-2


def test_an_operator_without_the_type_stays(opfuse, tmp_path):
    model = parse("""graph (float[1, 2, 5] x, float[3, 2, 3] W) => (float[1, 3, 3] y) {
        [conv] c = Conv(x, W)  y = Tanh(c) }""")
    with_weights(model)
    converted = Converted(opfuse, tmp_path, model, [], precision="bf16")
    assert converted.causes == {"conv": "operator"}


def test_a_named_node_stays(opfuse, tmp_path):
    model = parse(MLP)
    inputs = with_weights(model)
    converted = Converted(opfuse, tmp_path, model, [], "--keep-fp32", "sec*")
    assert converted.causes == {"second": "asked"}
    assert (converted.weights["W"], converted.weights["U"]) == (
        TensorProto.FLOAT16,
        TensorProto.FLOAT,
    )
    converted.assert_close(opfuse, inputs)


def rms_norm(x, y):
    return f"""{y}_squares = Pow({x}, two)  {y}_mean = ReduceMean <axes = [-1]> ({y}_squares)
        {y}_padded = Add({y}_mean, epsilon)  {y}_root = Sqrt({y}_padded)
        {y} = Div({x}, {y}_root)"""


def overflowing_language_model():
    """As in T5, a feed-forward layer pushes the residual stream beyond fp16."""
    model = parse(
        f"""graph (int64[n] ids, float[50, 32] E, float[32, 64] UP, float[64, 32] DOWN,
                   float[32, 32] MIX, float[32, 50] HEAD) => (float[n, 50] logits)
        <float two = {{2}}, float epsilon = {{1e-6}}> {{
        x = Gather(E, ids)  {rms_norm("x", "a")}
        [up] wide = MatMul(a, UP)  positive = Relu(wide)  [down] update = MatMul(positive, DOWN)
        [residual] stream = Add(x, update)  {rms_norm("stream", "b")}
        [mix] mixed = MatMul(b, MIX)  [later] last = Add(stream, mixed)  {rms_norm("last", "c")}
        [head] logits = MatMul(c, HEAD) }}""",
        opset=17,
    )
    with_weights(model)
    scale_weights(model, UP=30, DOWN=500)
    return model


def test_a_residual_stream_that_overflows_stays_in_fp32(opfuse, tmp_path):
    model, inputs = overflowing_language_model(), {"ids": np.arange(30, 50)}
    blind = Converted(opfuse, tmp_path, model, [])
    assert not np.isfinite(opfuse.run(blind.path, inputs, "--device", "cpu")["logits"]).all()

    converted = Converted(opfuse, tmp_path, model, [{"ids": np.arange(n, 2 * n)} for n in (4, 9)])
    assert converted.report["samples"] == 2
    assert {converted.causes[node] for node in ("down", "residual", "mix", "later")} == {"overflow"}
    assert not converted.causes.keys() & {"up", "head"}
    converted.assert_close(opfuse, inputs)
    tokens = [
        run_onnxruntime(path, inputs)["logits"].argmax(-1)
        for path in (converted.source, converted.path)
    ]
    np.testing.assert_array_equal(*tokens)


def test_the_text_says_what_stays_and_warns_without_samples(opfuse, tmp_path):
    converted = Converted(opfuse, tmp_path, overflowing_language_model(), [{"ids": np.arange(9)}])
    command = "optimize", converted.source, "-o", converted.path
    assert "down: 'update' reaches" in opfuse(*command, *converted.flags).stdout
    assert "not measured" in opfuse(*command, "--precision", "fp16").stdout


def test_an_epsilon_still_guards_a_row_that_no_sample_had(opfuse, tmp_path):
    model = parse("""graph (float[n, 8] x) => (float[n, 8] y) <float tiny = {1e-12}> {
        t = Tanh(x)  length = ReduceL2(t, last)  safe = Max(length, tiny)  y = Div(t, safe) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1]), "last"))
    converted = Converted(opfuse, tmp_path, model, [{"x": normal(2, 8)}])
    converted.assert_close(opfuse, {"x": normal(2, 8) * np.float32([[0], [1]])})


def test_values_below_the_range_stay(opfuse, tmp_path):
    model = parse(MLP.replace("Tanh", "Abs"))
    inputs = with_weights(model)
    scale_weights(model, W=1e-7, B=1e-7, U=1e3)
    converted = Converted(opfuse, tmp_path, model, [inputs])
    assert converted.causes["gate"] == "underflow"
    converted.assert_close(opfuse, inputs)


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_the_angles_of_a_position_keep_their_digits(opfuse, kind, tmp_path):
    model = parse(f"""graph ({kind}[n, 1] time, float[32] V, float[32, 32] W) => (float[n, 32] y) {{
        position = Cast <to = 1> (time)  [turn] angle = Mul(position, V)  wave = Sin(angle)
        y = MatMul(wave, W) }}""")
    with_weights(model)
    inputs = {"time": np.array([[3], [999], [4001]], np.float32 if kind == "float" else np.int64)}
    converted = Converted(opfuse, tmp_path, model, [inputs] if kind == "float" else [])
    assert converted.causes["turn"] == ("rounding" if kind == "float" else "integers")
    assert converted.weights["W"] == TensorProto.FLOAT16
    converted.assert_close(opfuse, inputs)


MASKINGS = {
    "add": """open = Cast <to = 1> (visible)  closed = Sub(one, open)  mask = Mul(closed, lowest)
              logits = Add(scores, mask)""",
    "where": "logits = Where(visible, scores, lowest)",
}


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_is_clamped_so_that_attention_converts(opfuse, masking, measured, tmp_path):
    model = parse(f"""graph (float[2, 4, 8] q, float[2, 8, 6] k, float[2, 6, 8] v,
        bool[2, 1, 6] visible) => (float[2, 4, 8] y)
        <float one = {{1}}, float lowest = {{-3.4028234e38}}> {{
        scores = MatMul(q, k)  {MASKINGS[masking]}  weights = Softmax(logits)
        y = MatMul(weights, v) }}""")
    inputs = with_weights(model) | {"visible": np.arange(12).reshape(2, 1, 6) % 6 < 4}
    converted = Converted(opfuse, tmp_path, model, [inputs] if measured else [])
    assert len(converted.report["clamped_masks"]) == 1
    assert not converted.causes.keys() & {"scores", "logits", "weights", "y"}
    # The attention kernel reads any higher mask for each score.
    lowest = min(
        numpy_helper.to_array(weight).min()
        for weight in converted.model.graph.initializer
        if weight.data_type == TensorProto.FLOAT16 or "lowest" in weight.name
    )
    assert lowest < -65000
    converted.assert_close(opfuse, inputs)
    all_padding = inputs | {"visible": np.zeros((2, 1, 6), bool)}
    assert np.isfinite(opfuse.run(converted.path, all_padding, "--device", "cpu")["y"]).all()


def test_a_mask_meets_very_low_scores_in_fp32(opfuse, tmp_path):
    model = parse(f"""graph (float[4, 6] scores, bool[6] visible) => (float[4, 6] y)
        <float one = {{1}}, float lowest = {{-3.4028234e38}}> {{
        {MASKINGS["add"]}  y = Softmax(logits) }}""")
    inputs = {"scores": normal(4, 6) - 900, "visible": np.arange(6) < 4}
    converted = Converted(opfuse, tmp_path, model, [inputs])
    all_padding = inputs | {"visible": np.zeros(6, bool)}
    outputs = opfuse.run(converted.path, all_padding, "--device", "cpu", "--no-fuse")
    np.testing.assert_allclose(outputs["y"], 1 / 6, rtol=1e-3)


def test_a_huge_constant_that_is_no_mask_is_not_clamped(opfuse, tmp_path):
    model = parse("""graph (float[8] x) => (float[8] y) <float huge = {-1e9}> {
        t = Tanh(x)  [shift] y = Add(t, huge) }""")
    converted = Converted(opfuse, tmp_path, model, [])
    assert (converted.causes, converted.report["clamped_masks"]) == ({"shift": "overflow"}, [])
    converted.assert_close(opfuse, {"x": normal(8)})


def test_only_a_branch_that_a_sample_takes_is_converted(opfuse, tmp_path):
    model = parse("""graph (bool flag, float[n, 32] x, float[32, 32] W, float[32, 32] U)
        => (float[n, 32] y) {
        t = Tanh(x)
        y = If (flag) <
            then_branch = first () => (float[n, 32] a) { p = MatMul(t, W)  a = Relu(p) },
            else_branch = second () => (float[n, 32] b) { p = MatMul(t, U)  b = Abs(p) }> }""")
    inputs = with_weights(model)
    cases = [inputs | {"flag": np.array(flag)} for flag in (True, False)]
    converted = Converted(opfuse, tmp_path, model, cases[:1])
    assert list(converted.causes.values()) == ["unreached"] * 2
    assert converted.weights == {"W": TensorProto.FLOAT16, "U": TensorProto.FLOAT}
    for case in cases:
        converted.assert_close(opfuse, case)
    assert Converted(opfuse, tmp_path, model, cases).causes == {}


def test_a_loop_whose_state_outgrows_the_range(opfuse, tmp_path):
    model = parse("""graph (int64 count, float[4] x) => (float[4] y) <float ten = {10}> {
        y = Loop (count, "", x) <body = step (int64 i, bool go, float[4] old)
        => (bool on, float[4] new) {
            on = Identity(go)  [small] wave = Tanh(x)  [grow] more = Mul(old, ten)
            new = Add(more, wave) }> }""")
    inputs = {"count": np.array(7), "x": normal(4)}
    converted = Converted(opfuse, tmp_path, model, [inputs])
    assert converted.causes["grow"] == "overflow"
    assert "small" not in converted.causes
    converted.assert_close(opfuse, inputs)


def test_converting_again_keeps_what_was_kept(opfuse, tmp_path):
    inputs = {"ids": np.arange(20)}
    once = Converted(opfuse, tmp_path, overflowing_language_model(), [inputs])
    Converted(opfuse, tmp_path, once.model, []).assert_close(opfuse, inputs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--precision", "tf32"), "no type tf32"),
        (("--samples", "x.npz"), "--precision fp16"),
        (("--precision", "fp16", "--samples", "x.npz"), "sample 'x.npz': input 'x'"),
    ],
)
def test_bad_requests_are_explained(opfuse, flags, message, tmp_path):
    model = parse(MLP)
    with_weights(model)
    np.savez(tmp_path / "x.npz", x=normal(3, 5))
    command = "optimize", save(model, tmp_path), "-o", "out.onnx", *flags
    assert message in opfuse(*command, status=2, cwd=tmp_path).stderr
