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
    ],
    ids=["behind a convolution", "in chunks"],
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
