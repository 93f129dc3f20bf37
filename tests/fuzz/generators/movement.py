"""Operators that reshape, cut, join and pad, and those that give shapes and constants."""

import numpy as np
from onnx import numpy_helper

from cases import require
from drafts import type_number
from generators.registry import MOVES, generates

FAR = 2**63 - 1


@generates("Identity", "Size", **MOVES)
def plain(g):
    g.add(g.data())


@generates("Shape", **MOVES)
def shape(g):
    g.add(g.data(), start=g.maybe(g.between(-5, 5)), end=g.maybe(g.between(-5, 5)))


@generates("Dropout", **MOVES)
def dropout(g):
    training = g.maybe(g.chance(0.3))
    ratio = 0.0 if training else g.option(0.0, 0.5)
    # Before opset 12 ONNX Runtime's mask drops everything, although its output does not.
    outputs = g.between(1, 2) if g.opset >= 12 else 1
    operands = g.data(), g.setting(ratio, "f"), g.setting(training, bool)
    g.add(*operands, outputs=outputs, ratio=ratio, seed=g.option(1))


@generates("Reshape", **MOVES)
def reshape(g):
    x = g.data()
    sizes = [*g.random.permutation(x.shape).tolist(), *[1] * g.between(0, 1)]
    if g.chance(0.6):
        sizes = list(x.shape)
    if len(sizes) > 1 and g.chance(0.6):
        at = g.between(0, len(sizes) - 2)
        sizes[at : at + 2] = [sizes[at] * sizes[at + 1]]
    allowzero = g.flag() if g.opset >= 14 else None
    if not allowzero:
        copies = zip(sizes, x.shape, strict=False)
        sizes[: x.rank] = [0 if new == old and g.chance(0.4) else new for new, old in copies]
    if sizes and g.chance(0.5):
        free = g.between(0, len(sizes) - 1)
        sizes[free] = -1
        # Beside an empty axis, any size would fit.
        others = [x.shape[i] if n == 0 and i < x.rank else n for i, n in enumerate(sizes)]
        require(0 not in (sizes if allowzero else others))
    target = g.setting(sizes)
    # `optimize` reads a free size of 0 as exporters mean it, and not as "keep the input's size".
    if not allowzero and any(new == 0 != old for new, old in zip(sizes, x.shape, strict=False)):
        g.literals.add(target.name)
    g.add(x, target, allowzero=allowzero)


@generates("Flatten", **MOVES)
def flatten(g):
    x = g.data(1)
    g.add(x, axis=g.option(g.axis(x.rank), g.axis(x.rank), x.rank))


@generates("Squeeze", **MOVES)
def squeeze(g):
    x = g.data()
    axes = g.maybe([axis for axis in g.axes(x.rank, 0) if x.shape[axis] == 1] or None, 0.9)
    g.add(x, g.setting(axes), axes=axes)


@generates("Unsqueeze", **MOVES)
def unsqueeze(g):
    x, count = g.data(), g.between(1, 2)
    axes = g.axes(x.rank + count, count)[:count]
    g.add(x, g.setting(axes), axes=axes)


@generates("Transpose", **MOVES)
def transpose(g):
    x = g.data(0, 5)
    g.add(x, perm=g.maybe(g.random.permutation(x.rank).tolist(), 0.8))


@generates("Expand", **MOVES)
def expand(g):
    x = g.data()
    g.add(x, g.setting(g.broadcastable(x.shape)))


@generates("Tile", **MOVES)
def tile(g):
    x = g.data(0, 3)
    g.add(x, g.setting(g.several(x.rank, 0 if g.empty_axes else 1, 3)))


@generates("Concat", **MOVES)
def concat(g):
    x = g.data(1)
    axis = g.axis(x.rank)
    parts = [x]
    for _ in range(g.between(0, 2)):
        sizes = list(x.shape)
        sizes[axis] = g.choose([sizes[axis], g.size()])
        parts.insert(g.between(0, len(parts)), g.tensor(sizes, x.dtype))
    g.add(*parts, axis=axis)


@generates("Split", **MOVES)
def split(g):
    x = g.data(1)
    axis, count = g.maybe(g.axis(x.rank)), g.between(1, 4)
    length = x.shape[axis or 0]
    sizes = g.maybe(np.diff([0, *sorted(g.several(count - 1, 0, length)), length]).tolist())
    parts = None if sizes else count
    require(sizes or length >= count)  # From opset 18 ONNX Runtime refuses empty equal parts.
    g.add(x, g.setting(sizes), outputs=count, axis=axis, split=sizes, num_outputs=parts)


@generates("Slice", **MOVES)
def slice_(g):
    x = g.data(1)
    axes = g.maybe(g.axes(x.rank), 0.8)
    count = len(axes) if axes else x.rank
    dtype = g.dtype(1) if g.opset >= 10 else np.int64
    far = int(np.iinfo(dtype).max)
    steps = g.maybe([g.choose([1, 1, 2, 3, -1, -2, 9]) for _ in range(count)])
    starts, ends = (
        [g.choose([g.between(-8, 8), g.between(-3, 3), *usual]) for _ in range(count)]
        for usual in ([0, 0, -1, -far], [far, far, 100, -far - 1])
    )
    # Going backward, ONNX Runtime takes the largest integer for the front of the axis.
    ends = [100 if steps and steps[i] < 0 and end == far else end for i, end in enumerate(ends)]
    operands = [g.setting(values, dtype) for values in (starts, ends, axes, steps)]
    g.add(x, *operands, starts=starts, ends=ends, axes=axes)


@generates("DepthToSpace", **MOVES)
def depth_to_space(g):
    block, (batch, *rest) = g.between(1, 3), g.shape(3)
    x = g.tensor([batch, g.between(1, 2) * block**2, *rest], g.dtype())
    g.add(x, blocksize=block, mode=g.option("DCR", "CRD"))


@generates("SpaceToDepth", **MOVES)
def space_to_depth(g):
    block = g.between(1, 3)
    sizes = [*g.shape(2), *(block * n for n in g.several(2, 1, 3))]
    g.add(g.tensor(sizes, g.dtype()), blocksize=block)


@generates("Pad", **MOVES)
def pad(g):
    x = g.data(1)
    axes = g.maybe(g.axes(x.rank)) if g.opset >= 18 else None
    mode = g.option("constant", "reflect", "edge", *["wrap"] * (g.opset >= 19))
    lengths = [x.shape[axis] for axis in axes or range(x.rank)]
    pads = [g.choose([0, 0, 0, 1, 2, 3, -1]) for _ in lengths * 2]
    for length, before, after in zip(lengths, pads, pads[len(lengths) :], strict=False):
        kept = length + min(before, 0) + min(after, 0)
        # Neither PyTorch nor ONNX Runtime repeats an axis more than once.
        reach = {"reflect": kept - 1, "wrap": kept, "edge": 9 * kept}.get(mode, 9)
        require(kept >= 0 and max(before, after) <= reach)
    value = g.option(0.0, 3.0)
    operands = g.setting(pads), g.setting(value, x.dtype), g.setting(axes)
    g.add(x, *operands, mode=mode, pads=pads, value=value)


@generates("CenterCropPad", **MOVES)
def center_crop_pad(g):
    x = g.data(1, 3)
    axes = g.maybe(g.axes(x.rank))
    g.add(x, g.setting(g.shape(len(axes) if axes else x.rank), g.dtype(1)), axes=axes)


@generates("Trilu", **MOVES)
def trilu(g):
    g.add(g.data(2), g.setting(g.maybe(g.between(-4, 4))), upper=g.flag())


@generates("EyeLike", exact=True)
def eye_like(g):
    g.add(g.data(2, 2), k=g.maybe(g.between(-4, 4)), dtype=g.maybe(type_number(g.any_dtype())))


@generates("Constant", exact=True, special=True, extreme=True)
def constant(g):
    forms = {
        "value": numpy_helper.from_array(g.numbers(g.shape(g.between(0, 2)), g.any_dtype())),
        "value_float": 0.75,
        "value_floats": [0.5, -1.0],
        "value_int": -FAR,
        "value_ints": [3, FAR],
    }
    form = g.choose(list(forms)) if g.opset >= 12 else "value"
    refused = ["sparse_value", "value_string", "value_strings"]
    g.add(**dict.fromkeys([*forms, *refused]) | {form: forms[form]})


@generates("ConstantOfShape", exact=True, special=True, extreme=True)
def constant_of_shape(g):
    value = numpy_helper.from_array(g.numbers([1], g.any_dtype()))
    g.add(g.setting(g.shape(g.between(0, 3))), value=g.maybe(value, 0.8))


@generates("Range", exact=True)
def range_(g):
    dtype = g.dtype()
    unit = 0.25 if dtype.kind == "f" else 1
    numbers = [*g.several(2, -4, 20), g.choose([1, 1, 2, 5, -1, -3])]
    g.add(*(g.setting(number * unit, dtype) for number in numbers))
