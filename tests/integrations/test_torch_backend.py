"""torch.compile(backend="opfuse"), against PyTorch itself."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_harness import assert_same, compiled, watch_opfuse

import opfuse
import zoo
from test_zoo import NAMES


@pytest.fixture(autouse=True)
def usage():
    """Each test must run opfuse, and account for all that is left to PyTorch."""
    torch.manual_seed(0)
    with watch_opfuse() as watched:
        yield watched
    assert watched.runs
    assert watched.fallbacks == []


def expect_fallback(usage, *words):
    assert usage.fallbacks
    assert all(word in message for word in words for message in usage.fallbacks), usage.fallbacks
    usage.fallbacks.clear()


def small_network(device):
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU()
    return nn.Sequential(*layers).to(device).eval()


def check_zoo_model(model, inputs, device, tolerance, freezing):
    result, expected = compiled(model, device, freezing)(*inputs), model(*inputs)
    largest = expected.abs().max().item()
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * largest)


# Tracing is slow, so two models stand for the rest where there is no GPU.
@pytest.mark.parametrize(
    ("name", "device", "freezing"),
    [
        ("bert_base", "cpu", True),
        ("llama_135m", "cpu", False),
        *(
            pytest.param(name, "cuda", freezing, marks=pytest.mark.gpu)
            for name in NAMES
            for freezing in (False, True)
        ),
    ],
)
@torch.no_grad()
def test_the_zoo(name, device, freezing):
    inputs = [tensor.to(device) for tensor in zoo.make_inputs(name, 2, tiny=True)]
    check_zoo_model(zoo.build(name, tiny=True).to(device), inputs, device, 5e-5, freezing)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_zoo_at_full_size(name, freezing):
    model, inputs = zoo.build(name).cuda(), zoo.make_inputs(name, 2, "cuda")
    check_zoo_model(model, inputs, "cuda", 1e-4, freezing)


@torch.no_grad()
def test_pytorch_computes_nothing_of_a_network(device, usage):
    model, x = small_network(device), torch.randn(3, 6, device=device)
    fast = compiled(model, device)
    fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = fast(x)
    assert_same(result, model(x))
    assert {e.name for e in profile.events() if "aten::" in e.name} == {"aten::empty_strided"}
    assert usage.runs == 2


# Weights.


def test_every_change_of_a_weight_is_seen(device, usage):
    model, x = small_network(device), torch.randn(3, 6, device=device)
    fast = compiled(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def train():
        model.train()(x).square().sum().backward()
        optimizer.step()
        model.eval()

    def replace():
        model[0].weight.data = torch.randn(8, 6, device=device)

    for change in (train, lambda: model[0].bias.data.add_(1), replace, train):
        change()
        with torch.no_grad():
            assert_same(fast(x), model(x))
    assert len(usage.engines) == 1


def test_weights_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = nn.Linear(6, 8, device=device), torch.randn(3, 6, device=device)
        fast = compiled(model, device)
        for _ in range(2):
            assert_same(fast(x), model(x))
            model.weight.mul_(2)


@torch.no_grad()
def test_freezing_keeps_each_modules_first_weights(device, usage):
    first, second = small_network(device), small_network(device)
    x, call = torch.randn(3, 6, device=device), compiled(lambda m, x: m(x), device, freezing=True)
    for model in (first, second, first):
        assert_same(call(model, x), model(x))
    before = second(x)
    second[0].weight.add_(1)
    second[1].running_mean.add_(1)
    assert_same(call(second, x), before)
    del model, first
    gc.collect()
    assert [engine() is not None for engine in usage.engines] == [False, True]


@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_running_statistics_are_updated(freezing, device):
    ours = nn.InstanceNorm1d(3, affine=True, track_running_stats=True, device=device)
    theirs, fast = copy.deepcopy(ours), compiled(ours, device, freezing)
    for _ in range(2):
        x = torch.randn(2, 3, 5, device=device) + 4
        assert_same(fast(x), theirs(x))
        assert_same(ours.state_dict(), theirs.state_dict())


def test_training_follows_eager(device):
    layers = nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)
    ours = nn.Sequential(*layers).to(device)
    theirs, fast = copy.deepcopy(ours), compiled(ours, device)
    for rows in (4, 5, 7):
        x = torch.randn(rows, 6, device=device)
        for model in (fast, theirs):
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close((mine, mine.grad), (other, other.grad))


def test_gradients_through_a_norm_in_eval_mode(device):
    model, x = small_network(device), torch.randn(3, 6, device=device)
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(1, 2)
    ours, theirs = (
        torch.autograd.grad(call(x).square().sum(), list(model.parameters()))
        for call in (compiled(model, device), model)
    )
    torch.testing.assert_close(ours, theirs)


# Sizes.


@torch.no_grad()
def test_one_engine_serves_all_free_sizes(device, usage):
    def pairs(x, y, shift):
        rows = x.shape[0]
        scaled = x.reshape(rows * 2, -1) / math.sqrt(rows) + shift
        return scaled.softmax(1), y[: rows // 2] > shift, rows + 1

    fast = compiled(pairs, device, dynamic=True)
    for rows, shift in ((4, 3), (8, -2), (9, 2**40)):
        x = torch.randn(6, rows, device=device).T
        torch.testing.assert_close(fast(x, x + 1, shift), pairs(x, x + 1, shift))
    assert len(usage.engines) == 1


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_no_size_is_baked_in(dynamic, device):
    pool = nn.AdaptiveAvgPool2d(7)
    fast = compiled(pool, device, dynamic=dynamic)
    for side in (7, 14, 28, 10, 5):
        x = torch.randn(2, 3, side, side, device=device)
        assert_same(fast(x), pool(x))


@torch.no_grad()
def test_float_attributes_with_dynamic_sizes(device):
    layers = nn.LayerNorm(6), nn.Dropout(0.3), nn.BatchNorm1d(6), nn.LeakyReLU(0.2)
    model = nn.Sequential(*layers).to(device).eval()
    fast = compiled(lambda x, factor: model(x) * factor, device, dynamic=True)
    for rows, factor in ((3, 0.5), (5, 1.25)):
        x = torch.randn(rows, 6, device=device)
        assert_same(fast(x, factor), model(x) * factor)


def test_sizes_that_depend_on_data_are_left_to_pytorch(device, usage):
    def positives(x):
        return (x + 1)[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(positives, device, fullgraph=True)
        for x in torch.randn(2, 9, device=device):
            assert_same(fast(x.clone()), positives(x))
    expect_fallback(usage, "depend on data")


# Memory.


def write_through_a_view(x):
    y = x + 1
    row = y[0]
    torch._dynamo.graph_break()
    row.mul_(2)
    return y, row


def view_after_a_break(x):
    y = (x + 1).t()
    torch._dynamo.graph_break()
    return y.t().view(-1)


def write_to_the_input(x):
    before = x.clone()
    x[1:].add_(1)
    return before, x.t(), x * 2


def equal_results(x):
    y = x.sin()
    return y, y, y.clone(), x.sin(), y[:, :1].expand(3, 4)


def strided_reads(x):
    y = x.t() * 2
    y[1:, ::2] = 5
    return y.as_strided((2, 2), (1, 3), 2) + 1, y.unfold(0, 2, 1)


@pytest.mark.parametrize(
    "program",
    [write_through_a_view, view_after_a_break, write_to_the_input, equal_results, strided_reads],
)
def test_aliasing_and_strides(program, device):
    ours = torch.randn(3, 4, device=device)
    theirs = ours.clone()
    assert_same((compiled(program, device)(ours), ours), (program(theirs), theirs))


@torch.no_grad()
def test_channels_last(device, usage):
    def pooled(x):
        y = conv(x)
        return y, functional.adaptive_avg_pool2d(y, 1) + 1

    conv = nn.Conv2d(4, 8, 3, device=device).to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 6, 6, device=device).to(memory_format=torch.channels_last)
    assert_same(compiled(pooled, device)(x), pooled(x))
    assert usage.runs == 1


# Checks.


@pytest.mark.parametrize(
    ("read", "bad"),
    [
        (lambda table, index: functional.embedding(index, table), -1),
        (lambda table, index: functional.embedding(index, table)[:1] + 1, 4),
        (lambda table, index: table.index_select(0, index), -1),
        (lambda table, index: table.gather(0, index[None]), -1),
        (lambda table, index: table[index], -5),
        (lambda table, index: table[index * 0, index], 4),
    ],
)
def test_a_bad_index_is_an_error(read, bad, device):
    table, fast = torch.randn(4, 4, device=device), compiled(read, device)
    wrong, right = torch.tensor([[0, bad], [3, 1]], device=device).unbind()
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            fast(table, wrong.clone())
        assert_same(fast(table, right.clone()), read(table, right))


# On a GPU, a failed assert ends the process's use of it.
def test_asserts_on_data_are_kept(usage):
    def root(x):
        torch._assert_async((x >= 0).all(), "a negative number")  # As `assert` is traced.
        return x.sqrt()

    fast, x = compiled(root, "cpu", fullgraph=True), torch.rand(5)
    assert_same(fast(x), x.sqrt())
    with pytest.raises(RuntimeError, match="a negative number"):
        fast(-x)
    expect_fallback(usage, "_assert_async")


def test_a_check_that_fixes_a_size_is_kept(usage):
    def repeated(x):
        times = x.sum().item()
        torch._check(times == 2)
        return x.repeat(times) + 1

    x = torch.tensor([1, 0, 1])
    fast = compiled(repeated, "cpu", fullgraph=True)
    assert_same(fast(x), repeated(x))
    with pytest.raises(RuntimeError, match="assertion failed"):
        fast(x + 1)
    expect_fallback(usage, "_assert_scalar")


def test_control_flow_and_custom_operators_stay_in_pytorch(device, usage):
    @torch.library.custom_op("opfuse_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def branches(x):
        y = x + 1
        double_(y[0])
        return torch.cond(y.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (y,)) * 2

    fast = compiled(branches, device, fullgraph=True)
    for x in (torch.rand(2, 3, device=device), torch.rand(2, 3, device=device) - 9):
        assert_same(fast(x), torch.compile(branches, backend="aot_eager")(x))
    expect_fallback(usage, "cond", "auto_functionalized")


@torch.no_grad()
def test_autocast(device):
    model, x = small_network(device), torch.randn(3, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(compiled(model, device)(x), model(x), rtol=2e-2, atol=1e-2)


def test_an_integer_division_by_zero_is_an_error(usage):
    fast, x = compiled(lambda x, y: (x // 3) // y, "cpu"), torch.arange(-7, 7)
    assert_same(fast(x, x * 0 - 2), x // 3 // -2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, x * 0)
    expect_fallback(usage, "may be zero")


# Values.


def test_random_numbers_are_pytorchs(device, usage):
    def noisy(x):
        return functional.dropout(x + 1, 0.5) * 2 + torch.rand_like(x)

    x, results = torch.randn(64, device=device), []
    for program in (compiled(noisy, device), torch.compile(noisy, backend="aot_eager")):
        torch.manual_seed(1)
        results.append([program(x), program(x)])
    assert_same(*results)
    expect_fallback(usage, "random numbers")


def test_special_values(device):
    def several(x):
        pointwise = x.relu(), x.sign(), x.clamp(-1, 1), x.expm1(), x.log1p(), x**0.5, x % 3
        return *pointwise, x.max(1), x.argmin(0), functional.max_pool2d(x[None], 2), x.bool()

    rows = [[math.nan, 1e-20, -0.0, 2], [math.inf, -math.inf, -1, math.nan], [5, 5, -7, -7]]
    x = torch.tensor(rows, device=device)
    assert_same(compiled(several, device)(x), several(x), rtol=1e-6, atol=0)


def test_a_negative_float_wraps_to_uint8(device):
    x = torch.tensor([-1.0, -2.5, 3.9], device=device)
    assert compiled(lambda x: x.byte(), device)(x).tolist() == [255, 254, 3]


def test_scalars_are_not_rounded_to_half(device):
    def scaled(x):
        return x * 1e5, x * 1024 * 1e-8

    x = torch.tensor([0.01, -0.25, 0.5], dtype=torch.float16, device=device)
    assert_same(compiled(scaled, device)(x), scaled(x), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["causal", "masked", "grouped", "unbatched"])
def test_attention(kind, device):
    query, key, value = torch.randn(3, 2, 4, 8, 16, device=device).unbind()
    mask = torch.rand(8, 8, device=device) > 0.3
    mask[2] = False

    def attend(query, key, value):
        call = functional.scaled_dot_product_attention
        if kind == "grouped":
            return call(query, key[:, :2], value[:, :2], enable_gqa=True, scale=0.3)
        if kind == "unbatched":
            return call(query[0], key[0], value[0], attn_mask=mask)
        if kind == "masked":
            return call(query, key, value, attn_mask=mask)
        return call(query[:, :, :5], key, value, is_causal=True)

    result = compiled(attend, device)(query, key, value)
    assert_same(result, attend(query, key, value), rtol=1e-5, atol=1e-5)


# Settings and streams.


@pytest.mark.filterwarnings("ignore:.*GPU")
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
@torch.no_grad()
def test_modes(mode, device):
    model, x = small_network(device), torch.randn(3, 6, device=device)
    assert_same(torch.compile(model, backend="opfuse", mode=mode)(x), model(x))


def test_a_wrong_setting_is_an_error():
    x = torch.randn(3)
    for settings, message in (
        ({"mode": "quick"}, "quick"),
        ({"options": {"precison": "tf32"}}, "precison"),
        ({"options": {"freezing": "no"}}, "freezing is True or False"),
    ):
        with pytest.raises(RuntimeError, match=message):
            torch.compile(lambda x: x + 1, backend="opfuse", **settings)(x)
    assert_same(compiled(lambda x: x + 1, "cpu")(x), x + 1)


def test_a_region_that_opfuse_refuses_runs_in_pytorch(usage, monkeypatch):
    def refuse(*_args, **_options):
        raise opfuse.UnsupportedError("it is too long")

    x = torch.randn(3, 4)
    assert_same(compiled(equal_results, "cpu")(x), equal_results(x))
    monkeypatch.setattr(opfuse, "compile", refuse)
    assert_same(compiled(write_through_a_view, "cpu")(x), write_through_a_view(x))
    expect_fallback(usage, "it is too long")


@pytest.mark.gpu
@torch.no_grad()
def test_it_runs_on_the_current_stream():
    model, x = small_network("cuda"), torch.randn(3, 6, device="cuda")
    fast, expected = compiled(model, "cuda"), model(x + 1)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = fast(x + 1).clone()
    torch.cuda.synchronize()
    assert_same(result, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_it_runs_in_the_callers_cuda_graph():
    model = nn.Sequential(nn.Embedding(9, 6, device="cuda"), small_network("cuda")).eval()
    fast, index = compiled(model, "cuda"), torch.tensor([1, 2, 3], device="cuda")
    fast(index)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(index)
    index.add_(2)
    model[0].weight.mul_(2)
    graph.replay()
    assert_same(result, model(index))
