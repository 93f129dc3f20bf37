"""Operators that interpolate images."""

import math

import numpy as np

from cases import NEW_RUNTIME, require
from generators.registry import generates
from generators.windows import Window, image

SCALES = [0.2, 0.3, 0.5, 0.6, 0.75, 1, 1.05, 1.2, 1.5, 2, 2, 2.5, 3]


def coordinate_modes(opset):
    modes = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    modes += ["tf_half_pixel_for_nn"] * (opset < 13) + ["half_pixel_symmetric"] * (opset >= 19)
    return [*modes, "tf_crop_and_resize"] if opset >= 11 else []


def resized(g, mode):
    """An image, and the axes that change."""
    dtype = g.dtype()
    # ONNX Runtime truncates an interpolated integer, where PyTorch and ONNX's reference round.
    require(dtype.kind == "f" or mode in (None, "nearest"))
    spatial = 2 if mode == "cubic" else g.choose([1, 2, 2, 3])
    sizes = g.several(spatial, 1, 16 if spatial < 3 else 5)
    return g.tensor([min(g.size(), 2), g.between(1, 2), *sizes], dtype), range(2, 2 + spatial)


def draw_scales(g, x, changing, choices):
    scales = np.array([g.choose(choices) if i in changing else 1 for i in range(x.rank)], "f")
    # 0.7 of 10 is 7 in PyTorch and in ONNX Runtime 1.24, but 6 in later ones.
    sizes = np.floor(scales * np.float32(x.shape))
    require((sizes == np.floor(scales * np.float64(x.shape))).all())
    return scales.tolist(), sizes.astype(int).tolist()


def nearly_ties(scale, length):
    """Whether a position lies within rounding of a multiple of a half, but not on it."""
    doubled = np.arange(2 * scale * length + 2, dtype="f") / np.float32(scale)
    distances = np.abs(doubled - doubled.round())
    return ((distances > 0) & (distances < 1e-5)).any()


@generates("Upsample", smooth=True, opsets=range(7, 10))
def upsample(g):
    mode = g.option("nearest", "linear")
    x, changing = resized(g, mode)
    scales, _ = draw_scales(g, x, changing, [scale for scale in SCALES if scale >= 1])
    g.add(x, g.setting(scales, "f"), mode=mode, scales=scales)


@generates("Resize", smooth=True)
def resize(g):
    mode = g.option("nearest", "linear", *["cubic"] * (g.opset >= 11))
    x, changing = resized(g, mode)
    scales, sizes = draw_scales(g, x, changing, SCALES)
    if g.opset == 10:
        # No newer Resize can shift an axis that keeps its size, while another rounds up.
        adds = any(size > old for size, old in zip(sizes, x.shape, strict=True))
        require(mode == "linear" or adds or not min(scales) < 1 < max(scales))
        g.add(x, g.setting(scales, "f"), mode=mode)
        return
    coordinates = g.option(*coordinate_modes(g.opset))
    axes = g.maybe(g.random.permutation(changing).tolist(), 0.4) if g.opset >= 18 else None
    named = axes or range(x.rank)
    roi = None
    if coordinates == "tf_crop_and_resize":
        ends = [[0, 0.25, -0.25], [1, 0.75, 1.25]]
        # ONNX Runtime does not crop an axis that keeps its size.
        roi = [g.choose(end) if sizes[i] != x.shape[i] else end[0] for end in ends for i in named]
    by_sizes = g.chance(0.5)
    nearest = g.option("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if NEW_RUNTIME and mode in (None, "nearest") and nearest not in ("floor", "ceil"):
        # Since 1.24 ONNX Runtime has come to take a position within 1e-6 of a tie for one.
        ratios = [sizes[i] / x.shape[i] if by_sizes else scales[i] for i in changing]
        require(not any(nearly_ties(ratio, max(x.shape)) for ratio in ratios if ratio))
        whole = all(ratio * x.shape[i] % 1 == 0 for ratio in ratios for i in changing)
        require(coordinates != "half_pixel_symmetric" or whole)
    scales, sizes = [scales[i] for i in named], [sizes[i] for i in named]
    absent = [] if g.opset < 13 else None
    antialias = g.flag() if mode in ("linear", "cubic") and g.opset >= 18 else None
    policies = ["not_larger", "not_smaller"] if axes and by_sizes and not roi else []
    g.add(
        x,
        g.setting(roi or absent, "f"),
        g.setting(absent if by_sizes else scales, "f"),
        g.setting(sizes if by_sizes else None),
        mode=mode,
        axes=axes,
        antialias=antialias,
        coordinate_transformation_mode=coordinates,
        cubic_coeff_a=g.option(-0.5),
        exclude_outside=g.flag() if mode == "cubic" or antialias else None,
        extrapolation_value=g.option(3.0),
        keep_aspect_ratio_policy=g.option("stretch", *policies),
        nearest_mode=nearest,
    )


@generates("GridSample")
def grid_sample(g):
    x = image(g, ranks=[2, 2, 3] if g.opset >= 20 else [2])
    spatial = x.rank - 2
    shape = [x.shape[0], *(min(size, 4) for size in g.shape(spatial)), spatial]
    grid = g.given(g.random.integers(-20, 21, shape) / 8, x.dtype)
    prefix = "bi" if g.opset < 20 else ""
    mode = g.option("nearest", f"{prefix}linear", f"{prefix}cubic")
    padding = g.option("zeros", "border", "reflection")
    aligned = g.flag()
    # ONNX Runtime then divides by zero.
    require(not (aligned and padding == "reflection" and 1 in x.shape[2:]))
    g.add(x, grid, mode=mode, padding_mode=padding, align_corners=aligned)


@generates("AffineGrid", smooth=True)
def affine_grid(g):
    spatial, batch = g.between(2, 3), g.size()
    aligned = g.flag()
    # ONNX Runtime aligns a single pixel with the far corner, and PyTorch with the centre.
    sizes = g.several(spatial, 2 if aligned else 1, 4)
    theta = g.tensor([batch, spatial, spatial + 1], g.dtype())
    g.add(theta, g.setting([batch, 2, *sizes]), align_corners=aligned)


@generates("DeformConv", smooth=True, needs_new_runtime=True)
def deform_conv(g):
    groups, offset_groups = g.several(2, 1, 2)
    x = image(g, groups * offset_groups * g.between(1, 2), ranks=[2])
    window, filters = Window(g, x.shape[2:]), groups * g.between(1, 2)
    taps = offset_groups * math.prod(window.kernel)
    g.add(
        x,
        g.tensor([filters, x.shape[1] // groups, *window.kernel], x.dtype),
        g.tensor([x.shape[0], 2 * taps, *window.counts()], x.dtype),
        g.maybe(g.tensor([filters], x.dtype)),
        g.maybe(g.tensor([x.shape[0], taps, *window.counts()], x.dtype)),
        group=groups,
        offset_group=offset_groups,
        **window.attributes(),
    )


@generates("RoiAlign", smooth=True)
def roi_align(g):
    x, count = image(g, ranks=[2]), min(g.size(), 4)
    # Odd sixty-fourths keep samples off the edges, beyond which they drop to zero.
    corners = (g.random.integers(-64, 200, (count, 2)) * 2 + 1) / 64
    boxes = np.hstack([corners, corners + g.random.integers(1, 6, (count, 2))])
    g.add(
        x,
        g.given(boxes, x.dtype),
        g.within(0, x.shape[0] - 1, [count]),
        mode=g.option("avg", "max"),
        coordinate_transformation_mode=g.option("half_pixel", "output_half_pixel"),
        output_height=g.option(2, 3),
        output_width=g.option(2, 4),
        sampling_ratio=g.option(0, 1, 2),
        spatial_scale=g.option(0.5, 2.0),
    )
