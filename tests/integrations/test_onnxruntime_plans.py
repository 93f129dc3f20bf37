"""The execution provider in a server: threads in one session, and EPContext models."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from test_onnxruntime_provider import CASES, PICK, Session, model_of

import opfuse.onnxruntime
from harness import assert_same_tensors, normal, run_onnxruntime

# ONNX Runtime keeps the LabelEncoder, so there are two subgraphs.
SPLIT = model_of(CASES["an operator of another domain"][0])
PAIR = model_of("""g (float[n,4] x, float[m] z) => (float[n,4] y, float[m] w) {
    y = Exp(x)
    w = Neg(z)
}""")


def session_of(model, entries=None, **options):
    base = onnxruntime.SessionOptions()
    base.log_severity_level = 2  # Warnings, whatever other tests have made the default.
    for name, value in (entries or {}).items():
        base.add_session_config_entry(f"ep.context_{name}", str(value))
    return onnxruntime.InferenceSession(
        model, opfuse.onnxruntime.session_options(base, **options), enable_fallback=False
    )


def write_context(model, path, embeds=0, **options):
    entries = {"enable": 1, "file_path": path, "embed_mode": embeds}
    return session_of(model.SerializeToString(), entries, **options)


def operators_of(path):
    return sorted(node.op_type for node in onnx.load(path).graph.node)


def assert_computes(session, model, inputs):
    expected = run_onnxruntime(model, inputs)
    outputs = session.run(list(expected), inputs)
    assert_same_tensors(dict(zip(expected, outputs, strict=True)), expected)


@pytest.mark.parametrize("contexts", [1, 3])
def test_more_threads_than_contexts_lose_no_run(device, contexts, tmp_path):
    session = Session(PICK, tmp_path, device=device, contexts=contexts)

    def is_right(seed):
        rng = np.random.default_rng(seed)
        x, indices = rng.random(2000, np.float32), rng.integers(0, 2000, 1000 * (1 + seed % 3))
        if seed % 20 != 7:
            return np.array_equal(session.outputs({"x": x, "i": indices})["y"], x[indices])
        with pytest.raises(Exception, match="out of range"):
            session.outputs({"x": x, "i": indices + 2000})
        return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))


def test_a_bad_number_of_contexts_fails_the_session(tmp_path):
    with pytest.raises(Exception, match="contexts '0': expected a whole number from 1"):
        Session(PICK, tmp_path, device="cpu", contexts=0)


@pytest.mark.parametrize("embeds", [0, 1])
def test_a_session_starts_from_an_ep_context_model(device, embeds, capfd, tmp_path):
    (tmp_path / "first").mkdir()
    writer = write_context(
        SPLIT, tmp_path / "first" / "ctx.onnx", embeds, device=device, dim={"n": (1, 2, 4)}
    )
    assert_computes(writer, SPLIT, {"x": normal(3, 4)})
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    plans = [] if embeds else ["ctx_0.plan", "ctx_1.plan"]
    assert sorted(path.name for path in folder.iterdir()) == ["ctx.onnx", *plans]
    assert operators_of(folder / "ctx.onnx") == ["EPContext", "EPContext", "LabelEncoder"]
    session = Session(folder / "ctx.onnx", tmp_path, device=device)
    for rows in (2, 4, 1):
        assert_computes(session, SPLIT, {"x": normal(rows, 4)})
    with pytest.raises(Exception, match="outside its range"):
        session.outputs({"x": normal(5, 4)})
    assert session.steps() == ["LabelEncoder", "opfuse", "opfuse"]
    assert "rebuilt" not in capfd.readouterr().err


def test_the_model_compiler_writes_one_for_a_target(capfd, tmp_path):
    onnx.save(PAIR, tmp_path / "model.onnx")
    options = opfuse.onnxruntime.session_options(target="t4", dim={"n": 2, "m": 3})
    onnxruntime.ModelCompiler(options, tmp_path / "model.onnx").compile_to_file(
        str(tmp_path / "ctx.onnx")
    )
    assert b"\x7fELF" in (tmp_path / "ctx_0.plan").read_bytes()
    session = session_of(tmp_path / "ctx.onnx", device="cpu")
    assert "rebuilt a plan: its target was 't4'" in capfd.readouterr().err
    assert_computes(session, PAIR, {"x": normal(2, 4), "z": normal(3)})


def test_an_edited_model_may_drop_an_output(tmp_path):
    write_context(PAIR, tmp_path / "ctx.onnx", 1, device="cpu", dim="n=2 m=3")
    model = onnx.load(tmp_path / "ctx.onnx")
    inputs = {"x": normal(2, 4), "z": normal(3)}
    model.graph.value_info.extend(PAIR.graph.output)
    for output in PAIR.graph.output:
        model.graph.ClearField("output")
        model.graph.output.append(output)
        (result,) = session_of(model.SerializeToString(), device="cpu").run(None, inputs)
        np.testing.assert_allclose(result, run_onnxruntime(PAIR, inputs)[output.name], rtol=1e-6)


def test_branches_stay_onnx_in_an_ep_context_model(tmp_path):
    model = model_of("""g (float[n,4] x) => (float[n,4] y) <float zero = {0}> {
        a = Abs(x)
        sum = ReduceSum <keepdims = 0> (a)
        any = Greater(sum, zero)
        y = If(any) <then_branch = t () => (float[n,4] z) { z = Exp(a) },
                     else_branch = e () => (float[n,4] z) { z = Neg(a) }>
    }""")
    write_context(model, tmp_path / "ctx.onnx", device="cpu", dim={"n": 3})
    assert operators_of(tmp_path / "ctx.onnx") == ["Abs", "EPContext", "If"]
    assert_computes(session_of(tmp_path / "ctx.onnx", device="cpu"), model, {"x": normal(3, 4)})


def test_writing_replaces_no_plan_and_a_failure_leaves_none(tmp_path):
    (tmp_path / "ctx_0.plan").write_text("another model's")
    with pytest.raises(Exception, match=r"cannot write an EPContext node: .*x\[0\].* no size"):
        write_context(PAIR, tmp_path / "ctx.onnx", device="cpu")
    write_context(PAIR, tmp_path / "ctx.onnx", device="cpu", dim="x[0]=2 z[0]=3")
    assert sorted(path.name for path in tmp_path.glob("*.plan")) == ["ctx_0.plan", "ctx_1.plan"]
    assert (tmp_path / "ctx_0.plan").read_text() == "another model's"


def test_a_plan_is_found_only_in_the_models_folder(tmp_path):
    path = tmp_path / "ctx.onnx"
    write_context(PAIR, path, device="cpu", dim="n=2 m=3")
    with pytest.raises(Exception, match=r"ep\.context_file_path must say where"):
        session_of(path.read_bytes(), device="cpu")
    session = session_of(path.read_bytes(), {"file_path": path}, device="cpu")
    assert_computes(session, PAIR, {"x": normal(2, 4), "z": normal(3)})
    model = onnx.load(path)
    (name,) = (a for a in model.graph.node[0].attribute if a.name == "ep_cache_context")
    for outside in (tmp_path / "ctx_0.plan", f"../{tmp_path.name}/ctx_0.plan"):
        name.s = str(outside).encode()
        onnx.save(model, path)
        with pytest.raises(Exception, match="outside the model's folder"):
            session_of(path, device="cpu")
