"""The execution provider with tensors that stay on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from test_onnxruntime_provider import model_of

import opfuse.onnxruntime
from exact_linear import LINEAR, LONG, linear, numbers

pytestmark = pytest.mark.gpu

# The CUDA provider has this operator, and opfuse does not.
SPLIT_BY_A_SEQUENCE = """g (float[n,64] x, float[64,64] w) => (float[m,64] y) {
    p = MatMul(x, w)
    a = Abs(p)
    both = SequenceConstruct(a, x)
    joined = ConcatFromSequence <axis = 0> (both)
    y = MatMul(joined, w)
}"""


def session_of(options, text=LINEAR):
    source = model_of(text).SerializeToString()
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)


def bind(session, x, w, y=None):
    binding = session.io_binding()
    for name, tensor in {"x": x, "w": w}.items():
        binding.bind_input(name, "cuda", 0, np.float32, tensor.shape, tensor.data_ptr())
    if y is None:
        binding.bind_output("y", "cuda")
    else:
        binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    return binding


@pytest.mark.parametrize("own_stream", [False, True], ids=["default stream", "caller's stream"])
def test_bound_tensors_are_read_in_place_and_in_the_order_of_the_stream(own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    session = session_of(
        opfuse.onnxruntime.session_options(stream=stream.cuda_stream if own_stream else None)
    )
    x, w, y, fresh = numbers(256, 64), numbers(64, 64), numbers(256, 64), numbers(256, 64)
    binding = bind(session, x, w, y)
    torch.cuda.synchronize()
    session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        x.copy_(fresh)
    session.run_with_iobinding(binding)
    assert torch.equal(y, linear(fresh, w))


def test_an_output_stays_on_the_gpu_and_feeds_the_next_run():
    session = session_of(opfuse.onnxruntime.session_options())
    x, w = numbers(5, 64), torch.eye(64, device="cuda") * -2
    first = bind(session, x, w)
    session.run_with_iobinding(first)
    (kept,) = first.get_outputs()
    assert kept.device_name() == "cuda"
    second = bind(session, x, w)
    second.bind_ortvalue_input("x", kept)
    session.run_with_iobinding(second)
    np.testing.assert_array_equal(second.copy_outputs_to_cpu()[0], linear(linear(x, w), w).cpu())


@pytest.mark.parametrize("beside_cuda", [False, True], ids=["alone", "beside the CUDA provider"])
def test_threads_run_one_session_with_nodes_of_another_provider(beside_cuda):
    options = opfuse.onnxruntime.session_options()
    if beside_cuda:
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("this is the CPU build of ONNX Runtime")
        options.add_provider("CUDAExecutionProvider", {})
    session, w = session_of(options, SPLIT_BY_A_SEQUENCE), numbers(64, 64)

    def is_right(rows):
        x = numbers(rows, 64)
        expected = torch.cat([(x.double() @ w.double()).abs(), x]) @ w.double()
        y = torch.empty(2 * rows, 64, device="cuda")
        torch.cuda.current_stream().synchronize()
        session.run_with_iobinding(bind(session, x, w, y))
        return torch.equal(y.double(), expected)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, [1, 7, 64, 300, 2048] * 40))
