"""Plan files. The reader and the writer here follow docs/architecture.md, not the library."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from exports import tiny_model
from harness import (
    DATA,
    CommandLine,
    assert_same_tensors,
    normal,
    read_tensors,
    run_onnxruntime,
    save_linear_relu_div,
    save_text,
)

pytestmark = pytest.mark.filterwarnings("error::opfuse.PlanRebuiltWarning")
command_line = CommandLine()
HEADER = struct.Struct("<8sIIQQ")


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def manifest_of(plan):
    return json.loads(plan[HEADER.unpack_from(plan)[4] :])


def with_manifest(plan, **changes):
    """A plan with other entries, and a checksum that fits them."""
    magic, version, _, _, offset = HEADER.unpack_from(plan)
    body = plan[HEADER.size : offset] + json.dumps(manifest_of(plan) | changes).encode()
    checked = struct.pack("<QQ", HEADER.size + len(body), offset) + body
    return magic + struct.pack("<II", version, crc32c(checked)) + checked


@pytest.fixture
def model(tmp_path):
    """Its path, and what it computes."""
    path = tmp_path / "model.onnx"
    expected = save_linear_relu_div(
        path, batch="batch", width=8, save_as_external_data=True, size_threshold=0, location="data"
    )
    return path, expected


@pytest.fixture
def plan(model, tmp_path):
    """The bytes of a plan for the CPU."""
    opfuse.write_plan(model[0], tmp_path / "model.plan", device="cpu", dim={"batch": 3})
    return (tmp_path / "model.plan").read_bytes()


def test_a_plan_holds_the_model_and_its_options(device, model, tmp_path):
    path, expected = model
    plan = tmp_path / "model.plan"
    report = opfuse.write_plan(path, plan, device=device, dim={"batch": (1, 3, 4)})
    assert report["bytes"] == plan.stat().st_size
    path.unlink()
    (tmp_path / "data").unlink()
    for source in (plan, plan.read_bytes()):
        engine = opfuse.compile(source, device=device)
        described = engine.describe()["plan"]
        assert (described["rebuilt"], described["reason"]) == (False, "")
        # The typical shape, batch 1, and a bucket for the rest.
        assert described["stored_plans"] == (3 if device == "cuda" else 0)
        assert engine.describe()["kernels"] == report["kernels"] > 0
        for batch in (3, 1):
            assert_same_tensors(engine.run(normal(batch, 8)), expected(normal(batch, 8)))
        with pytest.raises(opfuse.InvalidInputError, match="outside its range"):
            engine.run(normal(5, 8))
    x = normal(4, 8)
    assert_same_tensors(command_line.run(plan, {"x": x}, "--device", device), expected(x))


def test_the_command_writes_a_plan_that_the_others_take(plan, model, tmp_path):
    path, flags = tmp_path / "own.plan", ("--device", "cpu")
    text = command_line("compile", model[0], "-o", path, "--dim", "batch=3", *flags).stdout
    assert "1 kernel for cpu" in " ".join(text.split())
    assert path.read_bytes() == plan
    assert "rebuilt" not in command_line("run", path, *flags).stderr
    assert len(command_line.json("profile", path, *flags)["kernels"]) == 1
    path.write_bytes(with_manifest(plan, made_with={"device": "NVIDIA A100"}))
    assert "rebuilt: device was 'NVIDIA A100'" in command_line("run", path, *flags).stderr


def test_a_plan_keeps_definitions_and_rules(device, tmp_path):
    header = '<domain: "{}", opset_import: ["": 20]> Wave (x) => (y) {{ y = {}(x) }}\n'
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "acme": 1]>
        g (float[4] x) => (float[4] y) { a = acme.Wave(x)  y = Abs(a) }""")
    defined = opfuse.Model(model).define(header.format("acme", "Sin"))
    # It changes the result, which shows that it ran.
    rules = header.format("pattern", "Abs") + header.format("replacement", "Neg")
    opfuse.write_plan(defined, tmp_path / "model.plan", device=device, rules=rules)
    outputs = opfuse.compile(tmp_path / "model.plan", device=device).run(normal(4))
    assert_same_tensors(outputs, {"y": -np.sin(normal(4))})


def test_examples_give_their_shapes_but_not_their_values(model, tmp_path):
    x, plan = normal(6, 8), tmp_path / "model.plan"
    opfuse.write_plan(model[0], plan, x, device="cpu")
    assert x[0].tobytes() not in plan.read_bytes()
    for flags, batch in (([], 6), (["--dim", "batch=2"], 2)):
        report = command_line.json("run", plan, "--device", "cpu", *flags)
        assert report["outputs"][0]["shape"] == [batch, 8]
    assert opfuse.explain(plan) == opfuse.explain(model[0], x)
    assert_same_tensors(opfuse.compile(plan, x[:2], device="cpu").run(x[:2]), model[1](x[:2]))


def test_values_that_decide_shapes_are_needed_but_not_kept(device, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[2] x, int64[2] shape, float scale = {2}) => (float[a,b] y) {
            wide = Expand(x, shape)
            y = Mul(wide, scale)
        }""")
    plan, inputs = tmp_path / "model.plan", {"x": normal(2), "shape": np.array([3, 2])}
    with pytest.raises(opfuse.InvalidInputError, match="needs an example of every input"):
        opfuse.write_plan(model, plan, {"shape": inputs["shape"]}, device=device)
    opfuse.write_plan(model, plan, inputs, device=device)
    assert not [name for name, array in inputs.items() if array.tobytes() in plan.read_bytes()]
    engine = opfuse.compile(plan, device=device)
    for shape in ([3, 2], [5, 2]):
        other = inputs | {"shape": np.array(shape)}
        assert_same_tensors(engine.run(other), run_onnxruntime(model, other))


def test_an_example_that_overrides_a_default_is_not_kept(device, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[4] x, float[4] bias = {1, 2, 3, 4}) => (float[4] y) { y = Add(x, bias) }""")
    plan, inputs = tmp_path / "model.plan", {"x": normal(4), "bias": normal(4) * 7}
    opfuse.write_plan(model, plan, inputs, device=device)
    assert inputs["bias"].tobytes() not in plan.read_bytes()
    engine = opfuse.compile(plan, device=device)
    assert engine.describe()["kernels"] == 1
    for given in (inputs, {"x": inputs["x"]}):
        assert_same_tensors(engine.run(given), run_onnxruntime(model, given))


def test_a_released_plan_with_example_data_opens_and_renewing_drops_it(tmp_path):
    old = Path(__file__).parent / "plans" / "format-1-with-data.plan"
    x = np.array([0.5, -1.25, 7.75, -3.5, 2.125, -9.5], np.float32)
    assert x.tobytes() in old.read_bytes()
    assert opfuse.compile(old, device="cpu").describe()["kernels"] > 0
    new = tmp_path / "new.plan"
    for source in (old, new):
        opfuse.write_plan(source, new, device="cpu")
        assert x.tobytes() not in new.read_bytes()
    for plan in (old, new):
        for values in (x, -x[::-1], abs(x)):
            # Its definition of acme.Wave is Sin, and its rule turns Abs into Neg.
            expected = {"y": -np.sin(values[values > 0] * 3)}
            assert_same_tensors(opfuse.compile(plan, device="cpu").run(values), expected)


def test_the_same_request_gives_the_same_bytes(plan, tmp_path):
    opfuse.write_plan(plan, tmp_path / "again.plan", device="cpu")
    assert (tmp_path / "again.plan").read_bytes() == plan


def test_its_parts_are_a_standard_model(plan, model, tmp_path):
    for part, name in (("model", "inside.onnx"), ("weights", "weights.bin")):
        offset, size = manifest_of(plan)[part]
        (tmp_path / name).write_bytes(plan[offset : offset + size])
    opfuse.optimize(plan, tmp_path / "optimized.onnx")
    x = normal(5, 8)
    for name in ("inside.onnx", "optimized.onnx"):
        assert_same_tensors(run_onnxruntime(tmp_path / name, {"x": x}), model[1](x))


@pytest.mark.parametrize(("fact", "other"), [("device", "NVIDIA A100"), ("opfuse", "0.0.1")])
def test_a_plan_from_elsewhere_is_rebuilt_and_says_so(plan, model, fact, other, tmp_path):
    moved = with_manifest(plan, made_with=manifest_of(plan)["made_with"] | {fact: other})
    with pytest.warns(opfuse.PlanRebuiltWarning, match=f"{fact} was '{other}' and is"):
        engine = opfuse.compile(moved, device="cpu")
    assert_same_tensors(engine.run(normal(3, 8)), model[1](normal(3, 8)))
    opfuse.write_plan(moved, tmp_path / "renewed.plan", device="cpu")
    assert (tmp_path / "renewed.plan").read_bytes() == plan


def test_every_cut_and_every_changed_byte_is_an_error(plan):
    for size in range(1, len(plan)):
        with pytest.raises(opfuse.InvalidInputError, match="the plan is truncated"):
            opfuse.Model(plan[:size])
    for at in range(len(plan)):
        with pytest.raises(opfuse.Error, match=r"corrupt|truncated|newer"):
            opfuse.Model(plan[:at] + bytes([plan[at] ^ 1]) + plan[at + 1 :])
    with pytest.raises(opfuse.InvalidInputError, match="its checksum does not match"):
        opfuse.Model(plan + b"\n")


def test_a_newer_format_is_an_error_that_names_the_file(plan, tmp_path):
    (tmp_path / "new.plan").write_bytes(plan[:8] + struct.pack("<I", 2) + plan[12:])
    message = command_line("run", tmp_path / "new.plan", status=2).stderr
    assert "new.plan': the plan has format 2" in message
    assert "needs a newer opfuse" in message


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"model": [64, 2**64 - 1]}, "a part lies past its end"),
        ({"model": [0, 32]}, "ONNX model"),
        ({"weights": [0, 0]}, "tensor 'w'"),
        ({"kernels": [{}]}, "manifest is not valid"),
        ({"made_with": 3}, "manifest is not valid"),
        ({"options": [{"name": "colour", "value": [0, 0]}]}, "no such option"),
        ({"examples": [{"input": 1, "shape": [3, 8]}]}, "an example fits no input"),
        ({"examples": [{"input": 0, "shape": [-3, 8]}]}, "an example fits no input"),
        ({"examples": [{"input": 0, "shape": [3, 8], "data": [0, 4]}]}, "does not fit its shape"),
    ],
)
def test_a_wrong_manifest_is_an_error(plan, changes, why):
    with pytest.raises(opfuse.InvalidInputError, match=why):
        opfuse.compile(with_manifest(plan, **changes), device="cpu")


def test_a_failure_leaves_the_old_plan(plan, model, tmp_path):
    with pytest.raises(opfuse.InvalidInputError, match="'batch' of input 'x' has no size"):
        opfuse.write_plan(model[0], tmp_path / "model.plan", device="cpu")
    with pytest.raises(opfuse.InvalidInputError, match="cannot write"):
        opfuse.write_plan(plan, tmp_path / "absent" / "model.plan", device="cpu")
    for own in (model[0], tmp_path / "data"):
        with pytest.raises(opfuse.InvalidInputError, match="the model's own file"):
            opfuse.write_plan(model[0], own, device="cpu", dim={"batch": 3})
    assert (tmp_path / "model.plan").read_bytes() == plan
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "model.onnx", "model.plan"]


@pytest.mark.parametrize("sample", sorted((DATA / "plans").glob("*.plan")), ids=lambda p: p.name)
def test_the_sample_of_each_format_still_runs(device, sample, model):
    x = normal(2, 8)
    assert_same_tensors(command_line.run(sample, {"x": x}, "--device", device), model[1](x))
    assert "outside its range" in command_line("run", sample, "--shape", "x=9,8", status=2).stderr


def test_the_current_format_has_a_sample(plan):
    assert (DATA / "plans" / f"format-{HEADER.unpack_from(plan)[1]}.plan").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("resnet50", "--dim batch=2"),
        ("resnet50", "--dim batch=2 --products library"),
        ("bert_base", "--dim batch=2 --dim seq=1:16:24"),
        ("gpt2", "--dim batch=1:2:4 --dim seq=16 --precision fp16"),
    ],
)
def test_loading_compiles_and_tunes_nothing(name, flags, tmp_path):
    plan, cache = tmp_path / "model.plan", tmp_path / "cache"
    model = tiny_model(name, "torchscript", dynamic=True)
    # Not in this process, where PyTorch may have loaded another cuDNN than the system's.
    written = command_line.json("compile", model, "-o", plan, "--device", "cuda", *flags.split())
    assert written["cubins"] > 0
    results = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        environment = os.environ | {"OPFUSE_CACHE_DIR": str(cache)}
        report = command_line.json("run", plan, "--outputs", folder, env=environment)
        assert (report["plan"]["rebuilt"], report["plan"]["reason"]) == (False, "")
        results.append((folder / "output_0.pb").read_bytes())
    assert results[0] == results[1]
    command_line.json("profile", plan, env=environment)
    assert not cache.exists()  # Any new kernel or choice would be in it.
    assert command_line.json("compare", plan, "--device", "cuda")["passed"]


@pytest.mark.gpu
@pytest.mark.parametrize("products", ["auto", "library"])
def test_contexts_keep_the_tuning_without_a_cache(products, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPFUSE_CACHE_MB", "0")
    monkeypatch.setenv("OPFUSE_LOG_TUNING", "1")
    save_linear_relu_div(tmp_path / "model.onnx", batch="batch", width=1024)
    x = normal(512, 1024)
    engine = opfuse.compile(tmp_path / "model.onnx", x, device="cuda", products=products)
    assert "tuning" in capfd.readouterr().err
    kernels = engine.describe()["loaded_kernels"]
    context = engine.new_context()
    np.testing.assert_array_equal(context.run(x)["y"], engine.run(x)["y"])
    assert "tuning" not in capfd.readouterr().err
    assert context.describe()["loaded_kernels"] == kernels


@pytest.mark.gpu
def test_the_choices_of_whole_runs_reach_contexts_and_plan_files(monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OPFUSE_LOG_TUNING", "1")
    layers = " ".join(f"p{i} = MatMul(x{i}, w) x{i + 1} = Tanh(p{i})" for i in range(12))
    path = tmp_path / "model.onnx"
    model = onnx.load(
        save_text(path, f"g (float16[200, 768] x0) => (float16[200, 768] x12) {{ {layers} }}")
    )
    weights = (normal(768, 768) / 28).astype(np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    x = normal(200, 768).astype(np.float16)
    engine = opfuse.compile(path, x, device="cuda")
    assert "whole run" in capfd.readouterr().err
    expected = engine.run(x)["x12"]
    np.testing.assert_array_equal(engine.new_context().run(x)["x12"], expected)
    assert "whole run" not in capfd.readouterr().err

    command_line("compile", path, "-o", tmp_path / "model.plan", "--device", "cuda")
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "empty"))
    (loaded,) = command_line.run(tmp_path / "model.plan", {"x0": x}).values()
    np.testing.assert_array_equal(loaded, expected)
    assert not (tmp_path / "empty").exists()


@pytest.mark.gpu
def test_a_plan_whose_data_decides_a_shape_compiles_and_tunes_nothing(tmp_path):
    model = save_text(
        tmp_path / "model.onnx",
        """g (float[512, 512] x, bool[512] keep) => (float[n, 512] y) {
            square = MatMul(x, x)
            rows = Compress <axis = 0> (square, keep)
            y = MatMul(rows, x)
        }""",
    )
    x, keep = normal(512, 512) / 16, np.arange(512) % 2 == 0
    np.savez(tmp_path / "in.npz", x=x, keep=keep)
    plan, cache = tmp_path / "model.plan", tmp_path / "cache"
    flags = ("--inputs", tmp_path / "in.npz", "--device", "cuda")
    assert command_line.json("compile", model, "-o", plan, *flags)["choices"] > 0
    assert x[0].tobytes() not in plan.read_bytes()
    environment = os.environ | {"OPFUSE_CACHE_DIR": str(cache), "OPFUSE_LOG_TUNING": "1"}
    done = command_line("run", plan, *flags, "--outputs", tmp_path, env=environment)
    assert done.stderr == ""
    assert not cache.exists()
    assert_same_tensors(read_tensors(tmp_path, "output"), {"y": (x @ x)[keep] @ x}, atol=1e-4)


@pytest.mark.gpu
def test_plans_move_between_the_cpu_and_the_gpu(plan, model, tmp_path):
    opfuse.write_plan(plan, tmp_path / "gpu.plan", device="cuda")
    for source, device in ((plan, "cuda"), (tmp_path / "gpu.plan", "cpu")):
        with pytest.warns(opfuse.PlanRebuiltWarning, match="device was"):
            engine = opfuse.compile(source, device=device)
        assert_same_tensors(engine.run(normal(3, 8)), model[1](normal(3, 8)))
