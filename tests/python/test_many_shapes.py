"""One engine on the GPU, with shapes and addresses that change from run to run."""

import ctypes
import random

import numpy as np
import onnx
import pytest
import torch

import opfuse

pytestmark = pytest.mark.gpu

# Small whole numbers make every result exact. There is a temporary between its matmuls.
MLP = """g (float16[n,k] x, float16[k,k] w) => (float16[n,k] y) {
    p = MatMul(x, w)
    s = Sign(p)
    y = MatMul(s, w)
}"""
# Like BERT's segments, what it adds is the same in each run of a shape, and as large as the output.
EMBEDDING = f"""g (float[9,256] words, int64[n] ids) => (float[n,256] y)
        <int64[1] zero = {{0}}, int64[4000] all_kinds = {{{", ".join(["0", "1"] * 2000)}}},
         float[2,256] table = {{{", ".join(map(str, range(512)))}}}> {{
    n = Shape(ids)
    kinds = Slice(all_kinds, zero, n)
    segments = Gather(table, kinds)
    tokens = Gather(words, ids)
    y = Add(tokens, segments)
}}"""


def engine_of(text, *examples, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    return opfuse.compile(model, list(examples) or None, device="cuda", **options)


def numbers(*shape, dtype=torch.float16):
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def mlp(x, w):
    return ((x.float() @ w.float()).sign() @ w.float()).half()


def poisoned_like(x):
    return torch.full_like(x, torch.nan)


def pool_bytes():
    """What this process uses of CUDA's pool, which unlike the GPU's free memory is its own."""
    driver, pool, used = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0) == 0
    used_now = 7
    assert driver.cuMemPoolGetAttribute(pool, used_now, ctypes.byref(used)) == 0
    return used.value


def bytes_kept_by(make_and_use_engine):
    """Counted as the engine goes, since its runs also free what earlier tests have left."""
    engine = make_and_use_engine()
    engine.wait()
    with_engine = pool_bytes()
    del engine
    return with_engine - pool_bytes()


@pytest.mark.parametrize("products", ["library", "generated"])
@pytest.mark.parametrize("megabytes", ["2048", "0"], ids=["kept", "dropped"])
def test_random_shapes_and_addresses_in_flight(products, megabytes, monkeypatch):
    monkeypatch.setenv("OPFUSE_PLANS_MB", megabytes)
    choose = random.Random(0)
    w, streams = numbers(256, 256), [torch.cuda.Stream() for _ in range(2)]
    engine = engine_of(MLP, products=products)
    sizes = [choose.randrange(1, 6000) for _ in range(50)]
    inputs = [numbers(choose.choice(sizes), 256) for _ in range(400)]
    outputs = [poisoned_like(x) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        engine.run_into([x, w], y, stream=choose.choice(streams).cuda_stream)
    engine.wait()
    assert all(torch.equal(y, mlp(x, w)) for x, y in zip(inputs, outputs, strict=True))


def test_kernels_in_clusters_get_new_addresses():
    x, w = numbers(4096, 1024), numbers(1024, 1024)
    engine, kept = engine_of(MLP, x, w, products="generated", tune=False), []
    for _ in range(4):
        kept.append((numbers(4096, 1024), numbers(1024, 1024), poisoned_like(x)))
        engine.run_into(kept[-1][:2], kept[-1][2])
    assert all(torch.equal(y, mlp(x, w)) for x, w, y in kept)


def test_kernels_with_partial_sums_get_new_addresses_and_a_new_arena():
    engine = engine_of("""g (float16[1,4,1,64] q, float16[1,4,n,64] k) => (float16[1,4,1,64] y) {
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul(q, t)
        p = Softmax(s)
        y = MatMul(p, k)
    }""")
    kept = []
    for keys in (2048, 2048, 16384, 2048, 2048, 16384):
        q, k = numbers(1, 4, 1, 64), numbers(1, 4, keys, 64)
        kept.append((q, k, poisoned_like(q)))
        engine.run_into([q, k], kept[-1][2])
    for q, k, y in kept:
        expected = (q.float() @ k.float().mT).softmax(-1) @ k.float()
        torch.testing.assert_close(y.float(), expected, atol=2e-3, rtol=2e-3)


def test_a_captured_run_keeps_the_arena_that_it_had():
    x, w = numbers(64, 256), numbers(256, 256)
    engine, y, graph = engine_of(MLP, x, w), poisoned_like(x), torch.cuda.CUDAGraph()
    larger = numbers(1024, 256)
    z = poisoned_like(larger)
    with torch.cuda.graph(graph):
        engine.run_into([x, w], y)
        engine.run_into([larger, w], z)
    for rows in (4096, 64, 65536):
        other = numbers(rows, 256)
        assert torch.equal(torch.from_dlpack(engine.run([other, w])["y"]), mlp(other, w))
        x.copy_(numbers(64, 256))
        graph.replay()
        assert torch.equal(y, mlp(x, w))
        assert torch.equal(z, mlp(larger, w))


# Buckets also keep a padded output, which the largest shape is too large to get.
@pytest.mark.parametrize(("exact_shapes", "most"), [(True, 1.07), (False, 1.15)])
def test_many_shapes_take_the_memory_of_the_largest(exact_shapes, most):
    # A narrower layer would stay on chip.
    w, x = numbers(512, 512), numbers(40_000, 512)

    def run(sizes):
        engine = engine_of(MLP, products="generated", exact_shapes=exact_shapes)
        for rows in sizes:
            engine.run([x[:rows].cpu(), w])
        return engine

    largest = bytes_kept_by(lambda: run([40_000]))
    assert largest >= 2 * x.nbytes
    assert bytes_kept_by(lambda: run(range(400, 40_001, 400))) <= most * largest


def test_a_constant_of_each_shapes_size_is_not_kept():
    words, ids = numbers(9, 256, dtype=torch.float32), torch.randint(9, (4000,), device="cuda")
    expected = words[ids] + torch.arange(512, device="cuda").view(2, 256).repeat(2000, 1)

    def run():
        engine = engine_of(EMBEDDING)
        for rows in [*range(2000, 4001, 50)] * 2:
            y = poisoned_like(expected[:rows])
            engine.run_into([words, ids[:rows]], y)
            assert torch.equal(y, expected[:rows])
        return engine

    assert expected.nbytes <= bytes_kept_by(run) < 3 * expected.nbytes


def test_outputs_on_the_gpu_are_aligned_and_apart():
    engine = engine_of("""g (float[n] x) => (float[n] a, bool[n] b, float[n] c) {
        a = Neg(x)
        b = IsNaN(x)
        c = Abs(x)
    }""")
    for size in (0, 3, 1001):
        x = numbers(size, dtype=torch.float32)
        outputs = {name: torch.from_dlpack(array) for name, array in engine.run(x).items()}
        assert all(output.data_ptr() % 256 == 0 for output in outputs.values())
        for name, expected in {"a": -x, "b": x.isnan(), "c": x.abs()}.items():
            np.testing.assert_array_equal(outputs[name].cpu(), expected.cpu(), strict=True)
