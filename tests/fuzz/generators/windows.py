"""Convolutions and pools."""

import math

import numpy as np

from cases import NEW_RUNTIME, require
from drafts import signature
from generators.registry import generates


def image(g, channels=None, dtype=None, ranks=(1, 2, 2, 3)):
    """At times with an empty batch."""
    spatial = g.choose(ranks)
    sizes = g.several(spatial, 1, 9 if spatial < 3 else 5)
    dtype = g.dtype() if dtype is None else dtype
    return g.tensor([min(g.size(), 3), channels or g.between(1, 3), *sizes], dtype)


class Window:
    def __init__(self, g, sizes):
        rank, known = len(sizes), signature(g.op, g.opset).attributes
        self.sizes = np.array(sizes)
        self.kernel = g.several(rank, 1, 3)
        self.strides = g.maybe(g.several(rank, 1, 3))
        self.dilations = g.maybe(g.several(rank, 1, 2), 0.4) if "dilations" in known else None
        automatic = ["SAME_UPPER", "SAME_LOWER", "VALID"] if "auto_pad" in known else []
        self.auto_pad = g.option(None, "NOTSET", *automatic)
        pads = [g.between(0, size - 1) for size in self.kernel * 2]
        self.pads = None if self.auto_pad in automatic else g.maybe(pads)

    @property
    def same(self):
        return self.auto_pad in ("SAME_UPPER", "SAME_LOWER")

    @property
    def steps(self):
        return np.array(self.strides or [1] * len(self.kernel))

    @property
    def spans(self):
        return (np.array(self.kernel) - 1) * (self.dilations or 1) + 1

    @property
    def padding(self):
        """Of both ends together."""
        return np.reshape(self.pads or [0] * 2 * len(self.kernel), (2, -1)).sum(0)

    def counts(self):
        """Of the windows on each axis. Discards a window that does not fit."""
        room = self.sizes + self.padding - self.spans
        require(self.same or (room >= 0).all())
        if not self.same:
            return (room // self.steps + 1).tolist()
        counts = -(-self.sizes // self.steps)
        # Where windows leave much of an axis over, ONNX Runtime centres them by negative pads.
        # TensorFlow, whose padding this is, does not.
        require((room - (counts - 1) * self.steps < 2).all())
        return counts.tolist()

    def attributes(self):
        names = ["strides", "dilations", "auto_pad", "pads"]
        return {"kernel_shape": self.kernel} | {name: getattr(self, name) for name in names}


def convolution(g, dtype=None):
    """An image, the shape of its weights, and the attributes."""
    groups, channels, filters = g.choose([1, 1, 2, 3]), g.between(1, 3), g.between(1, 3)
    x = image(g, groups * channels, dtype)
    window = Window(g, x.shape[2:])
    window.counts()
    attributes = window.attributes() | {"kernel_shape": g.maybe(window.kernel)}
    attributes["group"] = groups if groups > 1 else g.option(1)
    return x, [groups * filters, channels, *window.kernel], attributes


@generates("Conv", exact=True, smooth=True)
def conv(g):
    x, shape, attributes = convolution(g)
    g.add(x, g.tensor(shape, x.dtype), g.maybe(g.tensor(shape[:1], x.dtype)), **attributes)


@generates("ConvTranspose", exact=True, smooth=True)
def conv_transpose(g):
    groups, channels, filters = g.choose([1, 1, 2]), g.between(1, 3), g.between(1, 3)
    x = image(g, groups * channels)
    window = Window(g, x.shape[2:])
    extra = g.maybe([g.between(0, step - 1) for step in window.steps], 0.4)
    full = (window.sizes - 1) * window.steps + window.spans + (extra or 0)
    wanted = g.maybe((full - g.several(len(full), -1, 3)).tolist(), 0.25)
    require(min(wanted or full - window.padding) > 0)
    # ONNX Runtime misplaces the rows of a result that has room for one more window.
    require(not wanted or (wanted - full + (extra or 0) < window.steps).all())
    # ONNX's inference drops an axis that is smaller than the input's.
    require(not wanted or (np.array(wanted) >= window.sizes).all())
    attributes = window.attributes() | {"kernel_shape": g.maybe(window.kernel), "group": groups}
    weights = g.tensor([groups * channels, filters, *window.kernel], x.dtype)
    bias = g.maybe(g.tensor([groups * filters], x.dtype))
    g.add(x, weights, bias, output_padding=extra, output_shape=wanted, **attributes)


@generates("Col2Im", exact=True, smooth=True)
def col2im(g):
    window = Window(g, g.several(g.between(1, 3), 1, 6))
    # On other than two axes, ONNX Runtime misplaces blocks that do not simply slide.
    require(len(window.kernel) == 2 or not (window.pads or window.dilations or window.strides))
    rows = g.between(1, 2) * math.prod(window.kernel)
    x = g.tensor([min(g.size(), 2), rows, math.prod(window.counts())], g.dtype())
    g.add(x, g.setting(window.sizes), g.setting(window.kernel), **window.attributes())


def pool(g):
    """An image, and the attributes that all pools have."""
    x = image(g)
    window = Window(g, x.shape[2:])
    window.counts()
    # Dilated taps could all miss so short an axis, and lie in the pads.
    require((window.sizes >= (window.dilations or 1)).all())
    # ONNX Runtime leaves the dilations out of automatic pads.
    require(not (window.same and window.dilations))
    return x, window.attributes() | {"ceil_mode": g.flag()}


@generates("MaxPool", exact=True)
def max_pool(g):
    x, attributes = pool(g)
    # ONNX Runtime finds no index in a window of nothing but the type's lowest value.
    is_lowest = x.dtype.kind != "f" and (x.array == np.iinfo(x.dtype).min).any()
    g.add(x, outputs=g.between(1, 1 if is_lowest else 2), storage_order=g.flag(), **attributes)


@generates("AveragePool", smooth=True)
def average_pool(g):
    x, attributes = pool(g)
    # Before opset 19 ONNX Runtime counts what `ceil_mode` adds as pads too. PyTorch does not.
    counts_pads = g.option(0) if attributes["ceil_mode"] and g.opset < 19 else g.flag()
    # From there on, its 1.24 mixes up the pads of different axes.
    uneven = len(set(attributes["pads"] or [0])) > 1 or "SAME" in (attributes["auto_pad"] or "")
    require(NEW_RUNTIME or not (counts_pads and uneven))
    # That includes the pads below zero of windows that skip elements.
    skips = (np.array(attributes["strides"] or 1) > attributes["kernel_shape"]).any()
    require(not (skips and "SAME" in (attributes["auto_pad"] or "")))
    g.add(x, count_include_pad=counts_pads, **attributes)


@generates("LpPool", smooth=True)
def lp_pool(g):
    x, attributes = pool(g)
    g.add(x, p=g.option(1, 2, 3), **attributes)


@generates("GlobalAveragePool", smooth=True)
@generates("GlobalMaxPool", exact=True, smooth=True)
def global_pool(g):
    g.add(g.data(3, 5))


@generates("GlobalLpPool", smooth=True)
def global_lp_pool(g):
    g.add(g.data(3, 5), p=g.option(1, 2, 3))


@generates("MaxUnpool", exact=True, smooth=True)
def max_unpool(g):
    x = image(g)
    window = Window(g, x.shape[2:])
    sizes = (window.sizes - 1) * window.steps + window.spans - window.padding
    require(sizes.min() > 0)
    larger = g.maybe(g.several(len(sizes), 0, 1))
    shape = [*x.shape[:2], *(sizes + (larger or 0)).tolist()]
    indices = g.within(0, math.prod(shape) - 1, x.shape)
    g.add(x, indices, larger and g.setting(shape), **window.attributes())
