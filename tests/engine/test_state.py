"""An engine carries outputs to its next run, as a decoder does its cache."""

import runpy

import numpy as np
import pytest
from onnx import numpy_helper

import opfuse
from graphs import parse
from harness import ROOT, assert_same_tensors, run_onnxruntime

CACHE = "float[batch,2,past,16]"
TABLE = ", ".join(f"{x:.3f}" for x in np.random.default_rng(0).normal(size=10 * 32))
DECODER = parse(f"""g (int64[batch,new] ids, {CACHE} past_key, {CACHE} past_value)
        => (float[batch,2,new,16] y, float[batch,2,total,16] present_key,
            float[batch,2,total,16] present_value)
        <float[10,2,16] table = {{{TABLE}}}> {{
    embedded = Gather(table, ids)
    q = Transpose <perm = [0, 2, 1, 3]> (embedded)
    k = Sin(q)
    v = Cos(q)
    present_key = Concat <axis = 2> (past_key, k)
    present_value = Concat <axis = 2> (past_value, v)
    keys = Transpose <perm = [0, 1, 3, 2]> (present_key)
    scores = MatMul(q, keys)
    weights = Softmax(scores)
    y = MatMul(weights, present_value)
}}""")
COUNTER = parse("""g (float[n] x, float[n] before) => (float y, float[n] after) {
    e = Exp(x)
    after = Add(before, e)
    y = ReduceSum <keepdims = 0> (after)
}""")


class Reference:
    def __init__(self, batch):
        self.key = self.value = np.zeros((batch, 2, 0, 16), np.float32)

    def run(self, ids):
        outputs = run_onnxruntime(
            DECODER, {"ids": ids, "past_key": self.key, "past_value": self.value}
        )
        self.key, self.value = outputs["present_key"], outputs["present_value"]
        return {"y": outputs["y"]}


def tokens(batch, count, seed=0):
    return np.random.default_rng(seed).integers(10, size=(batch, count))


def assert_generates(engine, reference, counts):
    for step, count in enumerate(counts):
        ids = tokens(len(reference.key), count, step)
        assert_same_tensors(engine.run({"ids": ids}), reference.run(ids), 1e-4, 1e-5)


@pytest.mark.parametrize("exact", [False, True], ids=["buckets", "exact"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_prompt_and_tokens_share_one_cache(device, batch, exact):
    engine = opfuse.compile(DECODER, device=device, state=True, exact_shapes=exact)
    assert_generates(engine, Reference(batch), [5, 1, 1, 1, 1, 1, 3, 1])
    engine.reset_state()
    assert_generates(engine, Reference(batch), [1, 1, 1])


def test_a_growing_cache_takes_few_plans(device):
    engine = opfuse.compile(DECODER, device=device, state=True)
    assert_generates(engine, Reference(1), [9] + [1] * 100)
    assert engine.describe()["plans"] <= 6


@pytest.mark.parametrize("products", ["auto", "generated"])
def test_large_heads_share_a_growing_cache(device, products):
    new, cache = "float16[2,1,new,{}]", "float16[2,1,past,{}]"
    present = "float16[2,1,total,{}]"
    model = parse(f"""g (float16[2,4,new,320] q, {new.format(320)} k, {new.format(288)} v,
            {cache.format(320)} past_key, {cache.format(288)} past_value)
            => (float16[2,4,new,288] y, {present.format(320)} present_key,
                {present.format(288)} present_value) {{
        present_key = Concat <axis = 2> (past_key, k)
        present_value = Concat <axis = 2> (past_value, v)
        keys = Transpose <perm = [0, 1, 3, 2]> (present_key)
        scores = MatMul(q, keys)  weights = Softmax(scores)  y = MatMul(weights, present_value)
    }}""")
    engine = opfuse.compile(model, device=device, state=True, products=products)
    random = np.random.default_rng(0)
    keys, values = np.zeros((2, 1, 0, 320)), np.zeros((2, 1, 0, 288))
    for count in [125, 1, 1, 1, 1, 3, 1]:
        q, k, v = (
            random.normal(scale=scale, size=(2, heads, count, size)).astype(np.float16)
            for scale, heads, size in [(1 / 16, 4, 320), (1, 1, 320), (1, 1, 288)]
        )
        keys, values = np.concatenate([keys, k], 2), np.concatenate([values, v], 2)
        weights = np.exp(q @ keys.swapaxes(2, 3))
        expected = weights / weights.sum(3, keepdims=True) @ values
        np.testing.assert_allclose(engine.run({"q": q, "k": k, "v": v})["y"], expected, atol=4e-3)


def projecting_decoder(batch):
    """Its keys and values come from matmuls, and the keys are rotated."""
    cache = f"float[{batch},2,past,16]"
    model = parse(f"""g (float[{batch},new,48] x, {cache} past_key, {cache} past_value)
            => (float[{batch},2,new,16] y, float[{batch},2,total,16] present_key,
                float[{batch},2,total,16] present_value) <int64[4] heads = {{0, 0, 2, 16}}> {{
        qp = MatMul(x, qw)  qr = Reshape(qp, heads)  q = Transpose <perm = [0, 2, 1, 3]> (qr)
        kp = MatMul(x, kw)  kr = Reshape(kp, heads)  kh = Transpose <perm = [0, 2, 1, 3]> (kr)
        vp = MatMul(x, vw)  vr = Reshape(vp, heads)  v = Transpose <perm = [0, 2, 1, 3]> (vr)
        low, high = Split <axis = 3, num_outputs = 2> (kh)
        minus = Neg(high)  turned = Concat <axis = 3> (minus, low)  k = Add(kh, turned)
        present_key = Concat <axis = 2> (past_key, k)
        present_value = Concat <axis = 2> (past_value, v)
        keys = Transpose <perm = [0, 1, 3, 2]> (present_key)
        scores = MatMul(q, keys)  weights = Softmax(scores)  y = MatMul(weights, present_value)
    }}""")
    weights = np.random.default_rng(1).normal(size=(3, 48, 32)).astype(np.float32) / 10
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, ["qw", "kw", "vw"]))
    return model


@pytest.mark.parametrize("has_state", [True, False], ids=["state", "plain"])
@pytest.mark.parametrize(("batch", "size"), [(1, 1), (2, 2), ("batch", 3)])
def test_a_token_is_stored_into_the_cache_by_its_matmul(device, batch, size, has_state):
    model = projecting_decoder(batch)
    options = {"dim": {"batch": (2, 3, 4)}} if batch == "batch" else {}
    engine = opfuse.compile(model, device=device, state=has_state, products="generated", **options)
    cache = dict.fromkeys(["past_key", "past_value"], np.zeros((size, 2, 0, 16), np.float32))
    # The cache outgrows a bucket, and a few tokens at once come between the single ones.
    for step, count in enumerate([6, 1, 1, 1, 1, 3, 1, 1]):
        x = {"x": np.random.default_rng(step).normal(size=(size, count, 48)).astype(np.float32)}
        expected = run_onnxruntime(model, x | cache)
        actual = engine.run(x if has_state else x | cache)
        assert_same_tensors(actual, {"y": expected["y"]} if has_state else expected, 1e-4, 1e-5)
        cache = {"past_key": expected["present_key"], "past_value": expected["present_value"]}
    # The matmuls, the range of keys, and attention. A free batch also has its mask.
    assert engine.describe()["kernels"] <= (4 if batch == "batch" else 3)


def test_a_failed_run_leaves_the_state_as_it_was(device):
    engine, reference = opfuse.compile(DECODER, device=device, state=True), Reference(1)
    assert_generates(engine, reference, [10, 1])
    with pytest.raises(opfuse.Error, match="out of range"):
        engine.run({"ids": np.array([[10]])})
    with pytest.raises(opfuse.Error, match="'batch' = 2"):
        engine.run({"ids": tokens(2, 1)})
    assert_generates(engine, reference, [1, 2, 1])


def test_a_cache_can_be_read_and_given_to_another_context(device):
    engine, reference = opfuse.compile(DECODER, device=device, state=True), Reference(2)
    assert_generates(engine, reference, [4, 1])
    ids = tokens(2, 1)
    outputs = {
        port.name: np.empty(port.shape, np.float32) for port in engine.output_shapes({"ids": ids})
    }
    engine.run_into({"ids": ids}, outputs)
    reference.run(ids)
    np.testing.assert_allclose(outputs["present_value"], reference.value, atol=1e-6)

    context = engine.new_context()
    assert_generates(context, Reference(1), [3])
    cache = {"past_key": outputs["present_key"], "past_value": outputs["present_value"]}
    assert_same_tensors(context.run({"ids": ids} | cache), reference.run(ids), 1e-4, 1e-5)
    assert_generates(context, reference, [1, 1])


def test_the_example_gives_the_tokens_of_onnxruntime(device):
    model = parse(f"""g (int64[1,new] input_ids, int64[1,total] attention_mask,
            int64[1,new] position_ids, float[1,past,32] past_0)
            => (float[1,new,10] logits, float[1,total,32] present_0)
            <float[10,32] table = {{{TABLE}}}, int64[1] last = {{-1}}> {{
        words = Gather(table, input_ids)
        places = Cast <to = 1> (position_ids)
        angles = Unsqueeze(places, last)
        turned = Mul(words, angles)
        q = Sin(turned)
        present_0 = Concat <axis = 1> (past_0, q)
        keys = Transpose <perm = [0, 2, 1]> (present_0)
        scores = MatMul(q, keys)
        kept = Cast <to = 1> (attention_mask)
        bias = Log(kept)
        masked = Sub(bias, scores)
        weights = Softmax(masked)
        mixed = MatMul(weights, present_0)
        vocabulary = Transpose(table)
        logits = MatMul(mixed, vocabulary)
    }}""")

    class Runtime:
        def reset_state(self):
            self.cache = np.zeros((1, 0, 32), np.float32)

        def run(self, inputs):
            outputs = run_onnxruntime(model, inputs | {"past_0": self.cache})
            self.cache = outputs["present_0"]
            return outputs

    generate = runpy.run_path(ROOT / "examples" / "python" / "generate_text.py")["generate"]
    engine = opfuse.compile(model, device=device, state=True)
    expected = list(generate(Runtime(), [3, 1, 4], 40))
    assert list(generate(engine, [3, 1, 4], 40)) == expected
    assert len(set(expected)) > 2
    assert engine.describe()["bucket"] is not None


def test_any_pair_can_be_named(device):
    engine = opfuse.compile(COUNTER, device=device, state={"before": "after"})
    sums = [engine.run({"x": np.zeros(3, np.float32)})["y"] for _ in range(3)]
    assert sums == [3, 6, 9]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (True, "name each pair"),
        ({"before": "later"}, "no output 'later'"),
        ({"before": "y"}, "cannot be carried"),
        ({"before": "after", "x": "after"}, "'after' is in two pairs"),
    ],
)
def test_a_bad_pair_is_named(state, message):
    with pytest.raises(opfuse.Error, match=message):
        opfuse.compile(COUNTER, device="cpu", state=state)
