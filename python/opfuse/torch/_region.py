"""Runs a part of an ATen graph as one engine."""

import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.dlpack import to_dlpack

import opfuse
from opfuse.torch._builder import Builder
from opfuse.torch._region_model import Port, RegionModel
from opfuse.torch._sizes import Symbols, evaluate, is_dense, memory_order

_Tensors = list[torch.Tensor]
_Sizes = tuple[int, ...]
# An output's shape, strides and type.
_Layout = tuple[_Sizes, _Sizes, torch.dtype]
_REMEMBERED_SIZES = 1024


class FallbackWarning(UserWarning):
    """PyTorch runs a part of a graph, because opfuse cannot."""


class _BadIndexError(IndexError, RuntimeError):
    """PyTorch raises either, by operator."""


def warn_of_fallback(what: str) -> None:
    warnings.warn(f"opfuse leaves to PyTorch: {what}", FallbackWarning, stacklevel=2)


def _port(node: Node, symbols: Symbols) -> Port:
    tensor = node.meta["val"]
    order = memory_order(tensor, symbols.hints) or list(range(tensor.dim()))
    return Port(node.name, tensor.dtype, list(tensor.shape), list(tensor.stride()), order)


def _permuted(ports: Sequence[Port]) -> list[tuple[int, list[int]]]:
    return [(i, port.order) for i, port in enumerate(ports) if port.order != sorted(port.order)]


def _extract(members: Sequence[Node], inputs: Sequence[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule({}, graph)


class _Variant:
    """The engine for one set of frozen weights."""

    def __init__(self) -> None:
        self.engine: opfuse.Engine | None = None
        # By the values of the symbols. Empty where PyTorch runs the region.
        self.layouts: dict[_Sizes, list[_Layout]] = {}


class Region:
    def __init__(
        self,
        *,
        members: Sequence[Node],
        translations: Sequence[Builder],
        inputs: Sequence[Node],
        weights: Sequence[Node],
        outputs: list[Node],
        symbols: Symbols,
        options: Mapping[str, Any],
    ) -> None:
        self.in_pytorch = _extract(members, [*inputs, *weights, *symbols.nodes.values()], outputs)
        self.device = outputs[0].meta["val"].device
        self.on_gpu = self.device.type == "cuda"
        self.options = {"device": str(self.device), **options} if self.on_gpu else options
        self.symbols = list(symbols.nodes)
        self.weight_names = [node.name for node in weights]
        ports = [_port(node, symbols) for node in inputs]
        self.outputs = [_port(node, symbols) for node in outputs]
        self.model = RegionModel(translations, ports, self.outputs)
        self.permuted_inputs, self.permuted_outputs = _permuted(ports), _permuted(self.outputs)
        self.host_scalars = [
            i for i, node in enumerate(inputs) if node.meta["val"].device != self.device
        ]
        self.carried = [self.symbols.index(symbol) for symbol in self.model.carried]
        # One graph serves all modules of a class. Their variants go when their weights do.
        self.variants: dict[_Sizes, _Variant] = {}
        self.lock = threading.Lock()

    def run(self, inputs: _Tensors, weights: _Tensors, sizes: _Sizes) -> _Tensors:
        stream = torch._C._cuda_getCurrentRawStream(self.device.index) if self.on_gpu else 0
        variant = self.variants.get(tuple(map(id, weights))) or self.variant_for(weights)
        layouts = variant.layouts.get(sizes)
        if layouts != []:
            try:
                stored = self.stored(inputs, sizes)
                layouts = layouts or self.plan(variant, stored, weights, sizes, stream)
                return self.launch(variant, stored, layouts, stream)
            except opfuse.DeviceError:
                raise
            except opfuse.Error as error:
                if "is out of range for an axis" in str(error):
                    raise _BadIndexError("an index is out of range") from error
                warn_of_fallback(f"the part of a graph that gives {self.outputs[0].name} ({error})")
                variant.layouts[sizes] = []
        return self.in_pytorch(*inputs, *weights, *sizes)

    def launch(
        self, variant: _Variant, stored: _Tensors, layouts: list[_Layout], stream: int
    ) -> _Tensors:
        assert variant.engine is not None
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for shape, strides, dtype in layouts
        ]
        written = outputs.copy()
        for i, order in self.permuted_outputs:
            written[i] = written[i].permute(order)
        if self.model.checks_indices:
            written.append(torch.empty((), dtype=torch.int32, device=self.device))
        # Engine.run_into would ask each tensor for its device and its stream, which for the
        # weights of a network takes longer than the run.
        variant.engine._engine.run_into(
            [("", to_dlpack(tensor), self.on_gpu, False) for tensor in stored],
            [("", to_dlpack(tensor), self.on_gpu, False) for tensor in written],
            stream,
        )
        return outputs

    def stored(self, inputs: _Tensors, sizes: _Sizes) -> _Tensors:
        """The model's inputs. Only one with gaps or repeats in memory is copied."""
        stored = list(inputs)
        for i, order in self.permuted_inputs:
            stored[i] = stored[i].permute(order)
        for i in self.host_scalars:
            # A copy from the host would wait for the stream.
            stored[i] = torch.full((), stored[i].item(), dtype=stored[i].dtype, device=self.device)
        for i in self.carried:
            shape = (0, max(sizes[i], 0), max(-sizes[i], 0))
            stored.append(torch.empty(shape, dtype=torch.float32, device=self.device))
        return [(t.resolve_neg() if t.is_neg() else t).contiguous() for t in stored]

    def variant_for(self, weights: _Tensors) -> _Variant:
        key = tuple(map(id, weights))
        for weight in weights:
            weakref.finalize(weight, _forget, weakref.ref(self), key)
        return self.variants.setdefault(key, _Variant())

    def plan(
        self, variant: _Variant, stored: _Tensors, weights: _Tensors, sizes: _Sizes, stream: int
    ) -> list[_Layout]:
        """Prepares the engine for these sizes, and checks its outputs against the traced ones."""
        examples = [tensor.detach() for tensor in stored]
        with self.lock, torch.cuda.device(self.device.index if self.on_gpu else -1):
            if variant.engine is None:
                model = self.model.load(dict(zip(self.weight_names, weights, strict=True)))
                variant.engine = opfuse.compile(model, examples, **self.options)
            planned = variant.engine.output_shapes(examples, stream=stream)
        values = dict(zip(self.symbols, sizes, strict=True))
        layouts = []
        for port, given in zip(self.outputs, planned, strict=False):
            shape, strides = evaluate(port.shape, values), evaluate(port.strides, values)
            stored_shape = tuple(shape[axis] for axis in port.order)
            if given.shape != stored_shape or not is_dense(shape, strides, port.order):
                raise opfuse.UnsupportedError(f"{port.name} has another layout at these sizes")
            layouts.append((shape, strides, port.dtype))
        if len(variant.layouts) >= _REMEMBERED_SIZES:
            variant.layouts.clear()
        variant.layouts[sizes] = layouts
        return layouts


def _forget(reference: "weakref.ref[Region]", key: _Sizes) -> None:
    if (region := reference()) is not None:
        region.variants.pop(key, None)
