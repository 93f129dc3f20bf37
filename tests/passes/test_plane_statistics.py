"""Statistics of large fp16 planes, which one kernel takes and a later one applies."""

import numpy as np
import pytest
from onnx import numpy_helper

from c_api import Model
from graphs import parse, save
from harness import read_tensors, write_tensors

CHANNELS = 24


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16)


BIAS, GAIN, SHIFT = (normal(CHANNELS, seed=seed) for seed in (1, 2, 3))
CONSTANTS = {
    "w": normal(CHANNELS, 2, 3, 1),
    "bias": BIAS,
    "gain": GAIN,
    "shift": SHIFT,
    "plane_gain": GAIN.reshape(-1, 1, 1),
    "style_weights": np.abs(normal(CHANNELS, 1, 3, 3)),
}


def convolved(x):
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), 3, axis=2)
    return np.einsum("nchwt,kct->nkhw", windows, CONSTANTS["w"][..., 0]) + BIAS.reshape(-1, 1, 1)


def run_planes(folder, device, nodes, in_bucket=False, **inputs):
    def sizes(array):
        return ",".join(map(str, [*array.shape[:2], "H", "W"] if in_bucket else array.shape))

    ports = ", ".join(f"float16[{sizes(array)}] {name}" for name, array in inputs.items())
    model = parse(f"g ({ports}) => (float16[?,?,?,?] y) {{ {nodes} }}", 20)
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in CONSTANTS.items())
    write_tensors(folder, inputs)
    with Model(save(model, folder), device=device, products="generated", tune=False) as loaded:
        loaded.run(folder, folder, has_examples=not in_bucket)
    return read_tensors(folder, "output")["y"]


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        (
            (7, 2, 206, 192),
            """c = Conv(x, w, bias) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            h = Mul(p, plane_gain) n = InstanceNormalization(h, gain, shift)
            y = ReduceMax(n, channels)""",
        ),
        (
            (1, CHANNELS, 380, 360),
            """s = Sigmoid(x) h = Mul(s, plane_gain) e = Exp(h)
            n = InstanceNormalization(e, gain, shift) y = ReduceMax(n, channels)""",
        ),
        (
            (7, 2, 206, 192),
            """c = Conv(x, w, bias) r = Abs(c) h = Mul(r, plane_gain)
            p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (h) zero = Sub(p, p)
            n = InstanceNormalization(h, gain, shift) s = Add(n, zero)
            y = ReduceMax(s, channels)""",
        ),
    ],
    ids=["behind a convolution", "in chunks", "beside another reader"],
)
def test_a_norm_of_a_blank_image_leaves_only_its_shift(tmp_path, device, shape, nodes):
    nodes = f"channels = Constant <value_ints = [1]> () {nodes}"
    y = run_planes(tmp_path, device, nodes, x=np.zeros(shape, np.float16))
    np.testing.assert_allclose(y, SHIFT.max(), rtol=2e-3)


@pytest.mark.parametrize(
    ("shape", "in_bucket"), [((3, 2, 97, 613), False), ((1, 2, 381, 359), True)]
)
def test_a_second_norm_of_a_blank_image_centres_every_channel(tmp_path, device, shape, in_bucket):
    nodes = """c = Conv(x, w, bias) t = Tanh(c) n = InstanceNormalization(t, gain, bias)
        h = Mul(n, plane_gain) zero = Sub(shift, shift) m = InstanceNormalization(h, gain, zero)
        a = Abs(m) channels = Constant <value_ints = [1]> () y = ReduceMax(a, channels)"""
    y = run_planes(tmp_path, device, nodes, in_bucket, x=np.zeros(shape, np.float16))
    np.testing.assert_allclose(y, 0, atol=2e-3)


def test_an_infinite_gain_keeps_the_sign_of_each_element(tmp_path, device):
    nodes = """f = Conv(style, style_weights) c = Conv(x, w, bias)
        n = InstanceNormalization(c, gain, shift) y = Mul(n, f)"""
    x, style = normal(7, 2, 206, 192), np.ones((7, 1, 3, 3), np.float16)
    finite = run_planes(tmp_path, device, nodes, x=x, style=style)[0]
    style[0] = np.inf
    y = run_planes(tmp_path, device, nodes, x=x, style=style)[0]
    np.testing.assert_array_equal(y[finite != 0], np.copysign(np.inf, finite[finite != 0]))


def test_an_infinite_mean_scales_a_plane_to_infinities(tmp_path, device):
    nodes = "c = Conv(x, w, bias) r = Abs(c) m = GlobalAveragePool(r) y = Mul(c, m)"
    x = normal(7, 2, 206, 192)
    finite = run_planes(tmp_path, device, nodes, x=x)[0, :, 1:]
    x[0, 0, 0, 0] = np.inf
    y = run_planes(tmp_path, device, nodes, x=x)[0, :, 1:]
    np.testing.assert_array_equal(y[finite != 0], np.copysign(np.inf, finite[finite != 0]))


@pytest.mark.parametrize("where", [(0, 0), (100, 7)], ids=["first", "inner"])
def test_a_mean_beside_a_variance_keeps_an_infinity(tmp_path, device, where):
    nodes = """c = Conv(x, w, bias) r = Abs(c) f = Cast <to = 1> (r) m = GlobalAveragePool(f)
        d = Sub(f, m) s = Mul(d, d) v = GlobalAveragePool(s) both = Concat <axis = 2> (m, v)
        y = Cast <to = 10> (both)"""
    x = normal(2, 2, 206, 192)
    x[0, 0, *where] = np.inf
    y = run_planes(tmp_path, device, nodes, x=x)
    assert np.isposinf(y[0, :, 0]).all()
    assert np.isnan(y[0, :, 1]).all()
    planes = np.abs(convolved(x[1:]))[0]
    np.testing.assert_allclose(y[1, :, 0, 0], planes.mean((1, 2)), rtol=1e-3)
    np.testing.assert_allclose(y[1, :, 1, 0], planes.var((1, 2)), rtol=1e-3)


@pytest.mark.parametrize("limit", [30.0, 3000.0])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_softmax_over_clipped_planes_sums_to_one(tmp_path, device, limit, is_stored):
    nodes = f"""c = Conv(x, w, bias) most = Constant <value_float = {limit}> ()
        high = Cast <to = 10> (most) low = Neg(high) b = Clip(c, low, high)
        rows = Constant <value_ints = [0, 0, 1, -1]> () r = Reshape(b, rows) p = Softmax(r)
        {"y = Concat <axis = 0> (p, r)" if is_stored else "y = Identity(p)"}"""
    x = normal(7, 2, 206, 192)
    x[:, 0, 50, 60] = 25
    y = run_planes(tmp_path, device, nodes, x=x)[:7]
    # Those that fp16 flushes to zero add up to less than this.
    np.testing.assert_allclose(y.sum(-1, dtype=np.float64), 1, atol=2e-3)
