"""torch.compile(backend="opfuse"), against PyTorch itself."""

import gc
import weakref

import pytest
import torch
from torch import nn

import opfuse
import opfuse.torch
import zoo
from test_zoo import NAMES


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    """Weak references to the engines that a test compiles, from a clean start."""
    made, compile_engine = [], opfuse.compile

    def record(*args, **options):
        engine = compile_engine(*args, **options)
        made.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(opfuse, "compile", record)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    return made


def compiled(model, device, **settings):
    return torch.compile(model, backend="opfuse", options={"device": device}, **settings)


def small_network(device):
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU()
    return nn.Sequential(*layers).to(device).eval()


# Exporting is slow, so two models stand for the rest where there is no GPU.
@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("bert_base", "cpu"),
        ("llama_135m", "cpu"),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in NAMES),
    ],
)
@torch.no_grad()
def test_the_zoo(name, device, engines):
    model = zoo.build(name, tiny=True).to(device)
    inputs = [tensor.to(device) for tensor in zoo.make_inputs(name, 2, tiny=True)]
    result, expected = compiled(model, device)(*inputs), model(*inputs)
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-5 * expected.abs().max().item())
    assert engines


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_zoo_at_full_size(name, engines):
    model, inputs = zoo.build(name).cuda(), zoo.make_inputs(name, 2, "cuda")
    result, expected = compiled(model, "cuda")(*inputs), model(*inputs)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert engines


@torch.no_grad()
def test_one_engine_serves_all_free_sizes(device, engines):
    def pairs(x, y):
        rows = x.shape[0]
        return (x.reshape(rows * 2, 3) / rows).softmax(1), y > x, rows + 1

    fast = compiled(pairs, device, dynamic=True)
    for rows in (4, 2, 9):
        x = torch.randn(6, rows, device=device).T
        torch.testing.assert_close(fast(x, x + 1), pairs(x, x + 1))
    assert len(engines) == 1


@torch.no_grad()
def test_results_follow_the_weights(device, engines):
    first, second, x = (
        small_network(device),
        small_network(device),
        torch.randn(3, 6, device=device),
    )
    call = compiled(lambda model, x: model(x), device)
    for model in (first, second, first):
        torch.testing.assert_close(call(model, x), model(x))
    assert len(engines) == 2
    second[1].running_mean.add_(1)
    torch.testing.assert_close(call(second, x), second(x))
    del model, first
    gc.collect()
    assert [engine() is not None for engine in engines] == [False, False, True]


def test_weights_made_in_inference_mode_are_read_on_every_run(device):
    with torch.inference_mode():
        model, x = nn.Linear(6, 8, device=device), torch.randn(3, 6, device=device)
        fast = compiled(model, device)
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
            model.weight.mul_(2)


def test_what_it_cannot_do_is_an_error():
    model, x = small_network("cpu"), torch.randn(3, 6)
    result = compiled(model, "cpu")(x)
    torch.testing.assert_close(result, model(x))
    with pytest.raises(opfuse.UnsupportedError, match="computes no gradients"):
        result.sum().backward()
    before = x.clone()
    with pytest.raises(opfuse.UnsupportedError, match="changes an input or a buffer in place"):
        compiled(lambda x: x.add_(1) * 2, "cpu")(x)
    assert torch.equal(x, before)
