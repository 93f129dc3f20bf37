"""Operators as PyTorch means them when it exports, where ONNX's Python reference differs."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from c_api import run
from graphs import parse, save
from harness import assert_same_tensors, normal, run_onnxruntime


@pytest.fixture
def check(device, tmp_path):
    def check(text, inputs, expected, runtime_agrees=True):
        path = save(parse(text, opset=20), tmp_path)
        expected = {"y": expected.numpy()}
        if runtime_agrees:
            assert_same_tensors(run_onnxruntime(path, inputs), expected)
        assert_same_tensors(run(path, inputs, device=device, tune=False), expected)

    return check


def resize(scale, attributes):
    rows, columns = np.broadcast_to(scale, 2)
    return f"""
        graph (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y)
        <float[4] scales = {{1, 1, {rows}, {columns}}}> {{
            y = Resize <{attributes}> (x, "", scales)
        }}"""


@pytest.mark.parametrize("scale", [0.1, 0.2, 0.4, 0.6, 0.8, 1.1, 1.2, 1.6, 2.2])
def test_nearest_resize_picks_the_same_elements(check, scale):
    side = 10 if scale in (0.6, 1.2) else 33  # Further on, those two differ from each other.
    x = np.arange(side * side, dtype=np.float32).reshape(1, 1, side, side)
    attributes = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    expected = functional.interpolate(torch.tensor(x), scale_factor=scale)
    check(resize(scale, attributes), {"x": x}, expected)


@pytest.mark.parametrize("scale", [0.5, 0.1, 1.7])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_aligns_the_corners_of_its_result(check, mode, scale):
    x = normal(1, 1, 15, 27)
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "align_corners"'
    expected = functional.interpolate(
        torch.tensor(x), scale_factor=scale, mode=f"bi{mode}", align_corners=True
    )
    check(resize(scale, attributes), {"x": x}, expected)


def test_resize_to_the_same_size_copies(check):
    x = normal(1, 1, 6, 9)
    expected = functional.interpolate(torch.tensor(x), scale_factor=1.1, mode="bilinear")
    check(resize(1.1, 'mode = "linear"'), {"x": x}, expected)


def test_max_unpool_counts_indices_in_the_given_shape(check):
    x, indices = functional.max_pool2d(torch.tensor(normal(1, 1, 5, 7)), 2, return_indices=True)
    text = """
        graph (float[1, 1, 2, 3] x, int64[1, 1, 2, 3] indices) => (float[1, 1, ?, ?] y)
        <int64[4] shape = {1, 1, 5, 7}> {
            y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (x, indices, shape)
        }"""
    expected = functional.max_unpool2d(x, indices, 2, output_size=(5, 7))
    check(text, {"x": x.numpy(), "indices": indices.numpy()}, expected)


@pytest.mark.parametrize("scale", [(1.2, 0.5), (0.5, 1.1)])
def test_antialiasing_leaves_an_axis_alone_that_keeps_its_size(check, scale):
    x = normal(1, 1, 4, 8)
    attributes = 'mode = "linear", antialias = 1, exclude_outside = 1'
    expected = functional.interpolate(
        torch.tensor(x), scale_factor=scale, mode="bilinear", antialias=True
    )
    check(resize(scale, attributes), {"x": x}, expected)


def test_grid_sample_gives_the_border_far_outside(check):
    x, grid = normal(1, 1, 3, 4), np.float32([[[[1e8, -1e8], [1e30, 0.25], [0.5, -1e30]]]])
    text = """
        graph (float[1, 1, 3, 4] x, float[1, 1, 3, 2] grid) => (float[1, 1, 1, 3] y) {
            y = GridSample <padding_mode = "border"> (x, grid)
        }"""
    tensors = torch.tensor(x), torch.tensor(grid)
    expected = functional.grid_sample(*tensors, padding_mode="border", align_corners=False)
    check(text, {"x": x, "grid": grid}, expected, runtime_agrees=False)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_affine_grid_centres_a_single_pixel(check):
    theta = normal(1, 2, 3)
    text = """
        graph (float[1, 2, 3] theta) => (float[1, 3, 1, 2] y) <int64[4] size = {1, 1, 3, 1}> {
            y = AffineGrid <align_corners = 1> (theta, size)
        }"""
    expected = functional.affine_grid(torch.tensor(theta), [1, 1, 3, 1], align_corners=True)
    check(text, {"theta": theta}, expected, runtime_agrees=False)
