"""The backend of `torch.compile(model, backend="opfuse")`, for inference.

Each graph is exported to ONNX when it first runs. Parameters and buffers become its weights, so it
is exported again for other weights.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch

import opfuse

__all__ = ["backend"]

_Args = Sequence[Any]


def _is_weight(value: object) -> bool:
    is_static = isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    # A tensor made in inference mode does not count its changes.
    return isinstance(value, torch.Tensor) and is_static and not value.is_inference()


class _Signature:
    """What each argument of a graph is, by its position."""

    def __init__(self, graph: torch.fx.GraphModule, examples: _Args) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta["example_value"] for node in nodes]
        self.weights = [i for i, value in enumerate(examples) if _is_weight(value)]
        self.inputs = [
            i for i, value in enumerate(traced) if torch.is_tensor(value) and i not in self.weights
        ]
        # As (input, axis).
        self.free_axes = {
            (i, axis): str(size)
            for i in self.inputs
            for axis, size in enumerate(traced[i].shape)
            if isinstance(size, torch.SymInt)
        }
        axis_of = {symbol: place for place, symbol in self.free_axes.items()}
        scalars = [i for i, value in enumerate(traced) if not torch.is_tensor(value)]
        self.sizes = {i: axis_of[str(traced[i])] for i in scalars if str(traced[i]) in axis_of}
        self.constants = [i for i in scalars if i not in self.sizes and nodes[i].users]
        results: Any = graph.graph.output_node().args[0]
        self.results = [node.meta["example_value"] for node in results]


class _Exported(torch.nn.Module):
    """The graph as a function of its inputs alone."""

    def __init__(self, graph: Callable[..., Any], signature: _Signature, args: _Args) -> None:
        super().__init__()
        self.graph, self.signature = graph, signature
        self.scalars = [None if torch.is_tensor(value) else value for value in args]
        for i in signature.weights:
            self.register_buffer(f"weight{i}", args[i].detach())

    def forward(self, *inputs: torch.Tensor) -> Any:
        args: list[Any] = list(self.scalars)
        for i in self.signature.weights:
            args[i] = self.get_buffer(f"weight{i}")
        for i, tensor in zip(self.signature.inputs, inputs, strict=True):
            args[i] = tensor
        for i, (source, axis) in self.signature.sizes.items():
            args[i] = args[source].shape[axis]
        return self.graph(*args)


def _export(module: _Exported, inputs: list[torch.Tensor]) -> opfuse.Model:
    signature = module.signature
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for source, axis in signature.free_axes if source == i}
        for i in signature.inputs
    )
    program = torch.onnx.export(
        module.eval(),
        # The exporter would take one tensor that is given twice for one input.
        tuple(tensor.clone() for tensor in inputs),
        dynamic_shapes=(shapes,) if signature.free_axes else None,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    assert program.exported_program is not None
    effects = program.exported_program.graph_signature
    if effects.user_inputs_to_mutate or effects.buffers_to_mutate:
        raise opfuse.UnsupportedError(
            "the graph changes an input or a buffer in place, which opfuse does not do; "
            "is the model in eval mode?"
        )
    # The weights are mapped, so they outlive their file.
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.onnx", external_data=True)
        return opfuse.Model(Path(folder) / "model.onnx")


class _Variant:
    """An engine for one state of the weights, and for the sizes that its export left free."""

    def __init__(self, model: opfuse.Model, engine: opfuse.Engine, state: object) -> None:
        self.shapes = [port.shape or () for port in model.inputs]
        self.engine, self.state = engine, state

    def takes(self, inputs: list[torch.Tensor]) -> bool:
        return all(
            fixed in (None, size)
            for shape, tensor in zip(self.shapes, inputs, strict=True)
            for fixed, size in zip(shape, tensor.shape, strict=True)
        )


class _Compiled:
    def __init__(
        self, graph: torch.fx.GraphModule, examples: _Args, options: dict[str, Any]
    ) -> None:
        self.graph, self.options = graph, options
        self.signature = _Signature(graph, examples)
        places = (
            value.device for value in (*examples, *self.signature.results) if torch.is_tensor(value)
        )
        self.gpu = next((place.index for place in places if place.type == "cuda"), None)
        # One graph serves all modules of a class. Their variants go when their weights do.
        self.variants: dict[object, list[_Variant]] = {}
        self.lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        if torch.is_grad_enabled():
            return _WithoutGradient.apply(self.run, *args)
        return self.run(args)

    def run(self, args: _Args) -> tuple[Any, ...]:
        inputs = [args[i].detach().contiguous() for i in self.signature.inputs]
        with torch.cuda.device(-1 if self.gpu is None else self.gpu):
            stream = 0 if self.gpu is None else torch.cuda.current_stream().cuda_stream
            with self.lock:
                engine = self.engine_for(args, inputs)
            ports = engine.output_shapes(inputs, stream=stream)
            outputs = list(map(_allocate, ports, self.signature.results))
            engine.run_into(inputs, outputs, stream=stream)
        return tuple(
            output if torch.is_tensor(traced) else output.item()
            for output, traced in zip(outputs, self.signature.results, strict=True)
        )

    def engine_for(self, args: _Args, inputs: list[torch.Tensor]) -> opfuse.Engine:
        weights = [args[i] for i in self.signature.weights]
        key = (*map(id, weights), *(args[i] for i in self.signature.constants))
        state = [(weight.data_ptr(), weight._version) for weight in weights]
        if key not in self.variants:
            for weight in weights:
                weakref.finalize(weight, _forget, weakref.ref(self), key)
        variants = self.variants[key] = [v for v in self.variants.get(key, []) if v.state == state]
        variant = next((variant for variant in variants if variant.takes(inputs)), None)
        if variant is None:
            model = _export(_Exported(self.graph.forward, self.signature, args), inputs)
            device = {} if self.gpu is None else {"device": f"cuda:{self.gpu}"}
            variant = _Variant(model, opfuse.compile(model, inputs, **device | self.options), state)
            variants.append(variant)
        return variant.engine


def _forget(reference: "weakref.ref[_Compiled]", key: object) -> None:
    if (compiled := reference()) is not None:
        compiled.variants.pop(key, None)


def _allocate(port: opfuse.Port, traced: object) -> torch.Tensor:
    device = traced.device if isinstance(traced, torch.Tensor) else "cpu"
    shape = cast(tuple[int, ...], port.shape)
    return torch.empty(shape, dtype=getattr(torch, str(port.dtype)), device=device)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, run: Callable[[_Args], Any], *args: Any) -> Any:
        return run(args)

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> Any:
        raise opfuse.UnsupportedError("opfuse is for inference, and computes no gradients")


def backend(
    graph: torch.fx.GraphModule, examples: _Args, *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`options`, from `torch.compile`, are those of `opfuse.compile`."""
    if not graph.graph.output_node().args[0]:
        return graph.forward
    return _Compiled(graph, examples, options or {})
