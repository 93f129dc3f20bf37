"""Runs on the GPU among a framework's own work: on its current stream, and in its CUDA graphs."""

import ctypes
import gc
import threading

import onnx
import pytest
import torch

import opfuse
from exact_linear import LINEAR, LONG, linear, numbers

pytestmark = pytest.mark.gpu


def engine_of(text, *examples, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    return opfuse.compile(model, list(examples) or None, device="cuda", **options)


class Anonymous:
    """A tensor of a framework that does not tell its stream."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Anonymous], ids=["known", "unknown"])
def test_run_into_goes_between_the_work_on_the_current_stream(wrap):
    x, w, y = numbers(256, 64), numbers(64, 64), numbers(256, 64)
    engine, stream = engine_of(LINEAR, x, w), torch.cuda.Stream()
    engine.run_into([x, w], y)
    fresh = numbers(256, 64)
    torch.cuda.synchronize()
    torch.cuda._sleep(3 * LONG)  # A run on the default stream would be late.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        x.copy_(fresh)
        engine.run_into([wrap(x), wrap(w)], wrap(y))
        read = y.clone()
    torch.cuda.synchronize()
    assert torch.equal(read, linear(fresh, w))


def test_cupys_current_stream_is_followed_without_waiting():
    cupy = pytest.importorskip("cupy")
    x, w, y = numbers(256, 64), numbers(64, 64), numbers(256, 64)
    engine, stream = engine_of(LINEAR, x, w), torch.cuda.Stream()
    arrays = [cupy.from_dlpack(tensor) for tensor in (x, w, y)]
    engine.run_into(arrays[:2], arrays[2])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        engine.run_into(arrays[:2], arrays[2])
    x.copy_(numbers(256, 64))
    graph.replay()
    assert torch.equal(y, linear(x, w))


@pytest.mark.parametrize("products", ["library", "generated"])
@pytest.mark.parametrize("start", ["warm", "new shape", "new context", "nothing compiled"])
def test_a_captured_run_replays_after_its_engine_is_gone(start, products, monkeypatch):
    monkeypatch.setenv("OPFUSE_PLANS_MB", "0")
    x, w = numbers(256, 64), numbers(64, 64)
    examples = {"new shape": (x[:8], w), "nothing compiled": ()}.get(start, (x, w))
    engine = engine_of(LINEAR, *examples, products=products)
    y, z = torch.empty_like(x), torch.empty_like(x[:100])
    if start == "warm":
        engine.run_into([x, w], y)
    if start == "new context":
        engine = engine.new_context()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twice = 2 * x
        assert engine.output_shapes([twice, w])[0].shape == (256, 64)
        engine.run_into([twice, w], y)
        engine.run_into([x[:100], w], z)
        total = y + torch.from_dlpack(engine.run([x, w])["y"])
    for replay in range(3):
        if replay == 1:
            for rows in range(1, 20):  # These push the captured plans out of the engine.
                result = torch.from_dlpack(engine.run([x[:rows], w])["y"])
                assert torch.equal(result, linear(x[:rows], w))
        if replay == 2:
            del engine
            gc.collect()
        x.copy_(numbers(256, 64))
        graph.replay()
        assert torch.equal(total, 3 * linear(x, w))
        assert torch.equal(z, linear(x[:100], w))


def test_a_captured_convolution():
    text = "g (float[2,8,9,9] x, float[8,8,3,3] w) => (float[2,8,7,7] y) { y = Conv(x, w) }"
    x, w, y = numbers(2, 8, 9, 9), numbers(8, 8, 3, 3), numbers(2, 8, 7, 7)
    engine, graph = engine_of(text, products="library").new_context(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine.run_into([x, w], y)
    graph.replay()
    assert torch.equal(y.cpu(), torch.conv2d(x.cpu(), w.cpu()))


def allocated_bytes(address):
    size = ctypes.c_size_t()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuMemGetAddressRange_v2(None, ctypes.byref(size), ctypes.c_uint64(address))
    return size.value


def test_a_graph_keeps_the_outputs_of_a_run_until_it_goes():
    engine, x = engine_of("g (float[n] x) => (float[n] y) { y = Neg(x) }"), numbers(1 << 22)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        address = torch.from_dlpack(engine.run(x)["y"]).data_ptr()
    engine.run(x[:1])
    assert allocated_bytes(address) == x.nbytes
    del graph
    for _ in range(10_000):  # CUDA reports the end of a graph on a thread of its own.
        engine.run(x[:1])
        if allocated_bytes(address) != x.nbytes:
            return
    pytest.fail("the output was never freed")


def test_runs_and_replays_take_turns_on_any_streams():
    x, w, y = numbers(256, 64), numbers(64, 64), numbers(256, 64)
    z, last = torch.empty_like(y), torch.empty_like(y)
    engine, graph = engine_of(LINEAR, x, w), torch.cuda.CUDAGraph()
    first, second, branch = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.graph(graph):
        branch.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(LONG)
        engine.run_into([x, w], y)
        with torch.cuda.stream(branch):
            engine.run_into([y, w], z)
        torch.cuda.current_stream().wait_stream(branch)
    fresh = numbers(256, 64)
    torch.cuda.synchronize()
    # Only the engine's order makes each of these see the one before it.
    with torch.cuda.stream(first):
        torch.cuda._sleep(3 * LONG)
        engine.run_into([fresh, torch.eye(64, device="cuda")], x)
    with torch.cuda.stream(second):
        graph.replay()
    engine.run_into([z, torch.eye(64, device="cuda")], last)
    engine.wait()
    torch.testing.assert_close(last, linear(linear(fresh.abs(), w), w).abs())


def test_a_bad_index_in_a_replay_is_reported():
    engine = engine_of("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    x, i = torch.tensor([5.0, 6, 7], device="cuda"), torch.tensor([2], device="cuda")
    y, graph = torch.empty(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine.run_into([x, i], y)
    graph.replay()
    engine.wait()
    assert y.item() == 7
    i.fill_(3)
    graph.replay()
    with pytest.raises(opfuse.InvalidInputError, match="out of range"):
        engine.wait()


def test_a_replay_does_not_overflow_fp16():
    x, w, y = numbers(256, 64), numbers(64, 64), numbers(256, 64)
    engine, graph = engine_of(LINEAR, x, w, precision="fp16"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine.run_into([x, w], y)
    x *= 1 << 20
    graph.replay()
    assert torch.equal(y, linear(x, w))


@pytest.mark.parametrize(
    ("text", "device", "why"),
    [
        ("g (float[4] x) => (float[4] y) { y = Neg(x) }", "cpu", "in host memory"),
        ("g (float[4] x) => (int64[1,n] y) { y = NonZero(x) }", "cuda", "data decides"),
    ],
)
def test_a_run_that_needs_the_host_is_refused_and_the_capture_goes_on(text, device, why):
    engine, x, count = engine_of(text), torch.ones(4, device=device), torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(opfuse.UnsupportedError, match=why):
            engine.run(x, stream=torch.cuda.current_stream().cuda_stream)
        count += 1
    graph.replay()
    assert count.item() == 1
    assert torch.from_dlpack(engine.run(x)["y"]).numel() == 4


def test_another_thread_loads_a_plan_during_a_capture():
    x, w = numbers(256, 64), numbers(64, 64)
    engine, y, stream = engine_of(LINEAR, x[:8], w), torch.empty_like(x), torch.cuda.Stream()
    worker = threading.Thread(
        target=engine.run_into, args=([x, w], y), kwargs={"stream": stream.cuda_stream}
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twice = 2 * w
        worker.start()
        worker.join()
    graph.replay()
    engine.wait()
    assert torch.equal(y, linear(x, w))
    assert torch.equal(twice, 2 * w)


@pytest.mark.parametrize("products", ["generated", "library"])
def test_another_thread_may_wait_for_the_device_while_graphs_are_built(products):
    done, failures = threading.Event(), []

    def wait_again_and_again():
        while not done.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                failures.append(error)
                return

    waiter = threading.Thread(target=wait_again_and_again)
    waiter.start()
    try:
        w = numbers(64, 64)
        engine = engine_of(LINEAR, numbers(256, 64), w, products=products)
        for rows in range(5, 2000, 37):
            x, y = numbers(rows, 64), numbers(rows, 64)
            engine.run_into([x, w], y)
            assert torch.equal(y, linear(x, w))
    finally:
        done.set()
        waiter.join()
    assert not failures
