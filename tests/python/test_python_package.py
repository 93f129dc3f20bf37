"""The Python package, as `./dev wheel` leaves it."""

import ast
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import opfuse
from harness import assert_same_tensors, normal, run_onnxruntime, save_linear_relu_div


def model_of(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')


ADD = model_of("g (float[n,2] a, float[2] b) => (float[n,2] y) { y = Add(a, b) }")


@pytest.fixture
def linear(tmp_path):
    """A model's path, and what it computes."""
    path = tmp_path / "model.onnx"
    return path, save_linear_relu_div(path, batch="batch")


@pytest.mark.parametrize(
    "form", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load, opfuse.Model]
)
def test_every_function_takes_every_form_of_model(linear, form, tmp_path):
    path, expected = linear
    model, x = form(path), normal(5, 24)
    assert_same_tensors(opfuse.compile(model, device="cpu").run({"x": x}), expected(x))
    assert opfuse.compare(model, {"x": x}, device="cpu")["passed"]
    assert opfuse.explain(model, x)["kernels"][0]["nodes"] == ["linear", "relu", "div"]
    report = opfuse.optimize(model, tmp_path / "out.onnx")
    assert report["bytes"] == (tmp_path / "out.onnx").stat().st_size
    assert_same_tensors(run_onnxruntime(tmp_path / "out.onnx", {"x": x}), expected(x))


def test_ports():
    model = opfuse.Model(
        model_of("g (float16[n,2] a, string[] s) => (float16[n,2] y) { y = Abs(a) }")
    )
    assert model.inputs == [("a", np.float16, (None, 2)), ("s", None, None)]
    assert model.outputs == [("y", np.float16, (None, 2))]


def test_options_are_the_command_lines(linear):
    path, _ = linear
    assert len(opfuse.explain(path, dim={"batch": 3}, fuse=False, target=None)["kernels"]) == 3
    by_shape = opfuse.explain(path, shape={"x": (3, 24)}, mma_sync=True)
    assert by_shape == opfuse.explain(path, dim=["batch=3"], mma_sync=True)
    engine = opfuse.compile(path, dim={"batch": (1, 2, 4)}, device="cpu")
    with pytest.raises(opfuse.InvalidInputError, match="outside its range of 1 to 4"):
        engine.run(normal(5, 24))


def test_rules_are_text_or_a_file(tmp_path):
    (tmp_path / "rules.txt").write_text("no rule")
    messages = set()
    for rules in ("no rule", tmp_path / "rules.txt", [tmp_path / "rules.txt"]):
        with pytest.raises(opfuse.Error, match="rules") as error:
            opfuse.optimize(ADD, tmp_path / "out.onnx", rules=rules)
        messages.add(str(error.value))
    assert len(messages) == 1
    with pytest.raises(FileNotFoundError):
        opfuse.optimize(ADD, tmp_path / "out.onnx", rules=tmp_path / "absent.txt")


def test_inputs_go_by_name_or_position_and_in_any_layout(device):
    engine = opfuse.compile(ADD, device=device)
    a, b = normal(2, 3).T, normal(4)[::2]
    a.flags.writeable = False
    for inputs in ({"b": b, "a": a}, [a, b], (np.asfortranarray(a), b), [a[:0], b]):
        expected = np.add(*(inputs.values() if isinstance(inputs, dict) else inputs))
        np.testing.assert_array_equal(engine.run(inputs)["y"], expected, strict=True)
    assert engine.output_shapes([a, b]) == [("y", np.float32, (3, 2))]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_every_type_comes_back_as_it_went_in(shape):
    names = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    for dtype in map(np.dtype, [*names.split(), ml_dtypes.bfloat16]):
        name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        model = model_of(f"g ({name}[] x) => ({name}[] y) {{ y = Identity(x) }}")
        x = np.full(shape, 3, dtype)
        y = opfuse.compile(model, device="cpu").run(x)["y"]
        np.testing.assert_array_equal(y, x, strict=True)


def test_outputs_outlive_their_engine_and_later_runs(device):
    engine = opfuse.compile(ADD, device=device)
    a, b = normal(1000, 2), normal(2)
    first = engine.run([a, b])["y"]
    engine.run([-a, b])
    del engine
    gc.collect()
    first += 1
    np.testing.assert_array_equal(first, a + b + 1)


def test_run_into_writes_the_callers_arrays(device):
    engine = opfuse.compile(ADD, device=device)
    a, b, y = normal(3, 2), normal(2), np.zeros((3, 2), np.float32)
    engine.run_into([a, b], {"y": y})
    np.testing.assert_array_equal(y, a + b)
    for wrong, why in (
        (np.zeros((2, 3), np.float32).T, "must be a contiguous array"),
        (np.frombuffer(y.tobytes(), np.float32).reshape(3, 2), "read-only"),
        (y[:2], r"expected f32\[3,2\]"),
    ):
        with pytest.raises(opfuse.InvalidInputError, match=why):
            engine.run_into([a, b], wrong)


class Elsewhere:
    def __init__(self, kind):
        self.kind = kind

    def __dlpack_device__(self):
        return self.kind, 3

    def __dlpack__(self, **_):
        raise AssertionError("it must be refused before this")


def test_bad_input_is_an_error_that_names_it(tmp_path):
    engine = opfuse.compile(ADD, device="cpu")
    a, b = normal(3, 2), normal(2)
    for inputs, why in (
        ({"a": a}, "input 'b' is missing"),
        ({"a": a, "c": b}, "no input 'c'"),
        ([a.astype(np.float64), b], r"'a' is f64\[3,2\], expected f32"),
        ({"a": a.astype(">f4"), "b": b}, "tensor 'a' has the type >f4"),
        ([a, "text"], "tensor 1 has the type <U4"),
        ([Elsewhere(kind=2), b], "is on cuda:3, and must be in host memory"),
        ([Elsewhere(kind=10), b], "neither the host nor a CUDA GPU"),
    ):
        with pytest.raises(ValueError, match=why):
            engine.run(inputs)
    with pytest.raises(opfuse.InvalidInputError, match=r"absent\.onnx"):
        opfuse.compile(tmp_path / "absent.onnx")
    with pytest.raises(opfuse.InvalidInputError, match="colour 'red': there is no such option"):
        opfuse.compile(ADD, colour="red")
    with pytest.raises(
        opfuse.InvalidInputError, match="examples are on cuda:3, and the device is cpu"
    ):
        opfuse.compile(ADD, [Elsewhere(kind=2), b], device="cpu")
    with pytest.raises(opfuse.UnsupportedError, match="MaxRoiPool"):
        opfuse.compile(
            model_of("""g (float[1,1,2,2] x, float[1,5] r) => (float[1,1,1,1] y) {
                y = MaxRoiPool <pooled_shape = [1, 1]> (x, r) }""")
        )
    with pytest.raises(opfuse.DeviceError, match="GPU"):
        opfuse.compile(ADD, device="cuda:4096")
    with pytest.raises(TypeError, match="not int"):
        opfuse.compile(3)


def test_advice_is_in_pythons_terms(tmp_path):
    with pytest.raises(opfuse.InvalidInputError, match=r'give it with dim=\{"n": N}'):
        opfuse.explain(ADD)
    with pytest.raises(opfuse.InvalidInputError, match=r"opfuse\.explain names them"):
        opfuse.explain(ADD, dim={"n": 1}, isolate="absent*")
    with pytest.raises(opfuse.InvalidInputError, match="opset=99 is out of range"):
        opfuse.optimize(ADD, tmp_path / "out.onnx", opset=99)
    fill = model_of("g (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }")
    with pytest.raises(opfuse.InvalidInputError, match=r"so it must be given$"):
        opfuse.explain(fill)


def test_threads_share_an_engine_and_its_contexts(device):
    engine = opfuse.compile(ADD, device=device)
    contexts = [engine, engine.new_context(), engine.new_context()]

    def is_right(run):
        a, b = normal(run % 5, 2) + run, normal(2)
        return np.array_equal(contexts[run % 3].run([a, b])["y"], a + b)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))


def test_other_threads_go_on_during_a_run():
    model = model_of("g (float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }")
    engine, x = opfuse.compile(model, device="cpu"), normal(512, 512)
    finished = threading.Event()
    worker = threading.Thread(target=lambda: (engine.run(x), finished.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now a thread keeps the GIL until it gives it up.
    try:
        worker.start()
        assert not finished.is_set()
    finally:
        sys.setswitchinterval(interval)
        worker.join()


def test_dlpack_tensors_on_the_host(device):
    import torch

    model = model_of("g (bfloat16[n,2] x) => (bfloat16[n,2] y) { y = Neg(x) }")
    engine = opfuse.compile(model, device=device)
    x = torch.arange(8, dtype=torch.bfloat16).reshape(4, 2)[1:]
    assert engine.run(x)["y"].astype(np.float32).tolist() == (-x).tolist()
    y = torch.empty_like(x)
    engine.run_into(x, y)
    assert torch.equal(y, -x)
    with pytest.raises(opfuse.InvalidInputError, match="'x' is not contiguous"):
        engine.run({"x": x[::2]})


class Exporter:
    """An array that is known by DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_read_only_dlpack_tensor_is_an_input_and_no_output():
    engine = opfuse.compile(ADD, device="cpu")
    a, b = normal(3, 2), normal(2)
    a.flags.writeable = False
    older = Exporter(b)
    older.__dlpack__ = lambda: b.__dlpack__()
    np.testing.assert_array_equal(engine.run([Exporter(a), older])["y"], a + b)
    with pytest.raises(opfuse.InvalidInputError, match="'y' cannot be written"):
        engine.run_into([a, b], {"y": Exporter(a)})


def test_pytorchs_lazy_signs_are_not_lost(device):
    import torch

    engine = opfuse.compile(ADD, device=device)
    a, b = torch.randn(3, 2, device=device), torch.randn(2, device=device)
    for stream in (None, 0):
        y = engine.run([torch._neg_view(a), b], stream=stream)["y"]
        assert torch.equal(torch.from_dlpack(y), b - a)
    with pytest.raises(opfuse.InvalidInputError, match="negative bit"):
        engine.run_into([a, b], torch._neg_view(torch.empty_like(a)))
    with pytest.raises(opfuse.InvalidInputError, match=r"'a' cannot be read .* conjugate"):
        engine.run({"a": a.cfloat().conj(), "b": b})


def test_what_pytorch_will_not_export_is_refused(device):
    import torch

    engine = opfuse.compile(ADD, device=device)
    a, b = torch.randn(3, 2, device=device), torch.randn(2, device=device)
    for wrong, why in ((b.clone().requires_grad_(), "gradient"), (b.to_sparse(), "layout")):
        with pytest.raises(opfuse.InvalidInputError, match=f"'b' cannot be read .* {why}"):
            engine.run({"a": a, "b": wrong})


@pytest.mark.gpu
def test_dlpack_tensors_on_the_gpu_follow_the_callers_stream():
    import torch

    a, b = torch.zeros(1000, 2, device="cuda"), torch.tensor([1.0, 2.0], device="cuda")
    engine = opfuse.compile(ADD, [a, b])
    y, stream = torch.empty_like(a), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Each input arrives late, behind a long kernel.
        for value, handle in ((3, stream.cuda_stream), (5, 0)):
            torch.cuda._sleep(100_000_000)
            a.fill_(value)
            result = torch.from_dlpack(engine.run([a, b], stream=handle)["y"])
            assert result.is_cuda
            assert torch.equal(result, a + b)
        torch.cuda._sleep(100_000_000)
        a.fill_(7)
        engine.run_into([a, b], y, stream=stream.cuda_stream)
        assert torch.equal(y, a + b)


def test_the_stubs_name_all_of_the_extension():
    stubs = ast.parse((Path(opfuse.__file__).parent / "_core.pyi").read_text())
    classes = [node for node in stubs.body if isinstance(node, ast.ClassDef)]
    assert {node.name for node in classes} == {"Engine", "Model", "Tensors"}
    for node in classes:
        bound = {name for name in vars(getattr(opfuse._core, node.name)) if name[0] != "_"}
        assert {method.name for method in node.body} == bound
