"""Fourier transforms and determinants that are too large for one step."""

import numpy as np
import pytest
from onnx import helper

import opfuse
from graphs import model_from_nodes
from harness import normal


def run_node(node, x, device, weights=None):
    model = model_from_nodes([node], {"x": x}, weights or {})
    assert not opfuse.explain(model)["host_steps"]
    return opfuse.compile(model, device=device, tune=False).run(x)["y"]


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("length", [513, 1024, 1031, 2 * 521, 48000])
def test_a_long_transform_is_as_numpy_has_it(device, length, parts):
    x = normal(2, length - 5, parts)
    signal = x[..., 0] + (1j * x[..., 1].astype(np.float64) if parts == 2 else 0j)
    for inverse, transform in enumerate([np.fft.fft, np.fft.ifft]):
        node = helper.make_node("DFT", ["x", "length"], ["y"], inverse=inverse)
        y = run_node(node, x, device, {"length": np.array(length)})
        expected = transform(signal.astype(np.complex128), length)
        np.testing.assert_allclose(
            y[..., 0] + 1j * y[..., 1], expected, atol=2e-7 * abs(expected).max()
        )


def test_the_work_of_a_transform_grows_little_faster_than_its_length():
    def flops(length):
        x = np.zeros((1, length, 2), np.float32)
        model = model_from_nodes([helper.make_node("DFT", ["x"], ["y"])], {"x": x})
        return opfuse.explain(model)["summary"]["flops"]

    assert flops(1 << 22) < 16 * 2 * flops(1 << 18)


@pytest.mark.parametrize("size", [1, 5, 40])
def test_determinants_are_as_numpy_has_them(device, size):
    x = normal(3, size, size)
    x[1, :, 0] = 0
    x[2] = np.roll(np.eye(size), 1, axis=0)
    y = run_node(helper.make_node("Det", ["x"], ["y"]), x, device)
    np.testing.assert_allclose(y, np.linalg.det(x.astype(np.float64)), rtol=1e-6)
