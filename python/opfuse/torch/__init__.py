"""The backend of `torch.compile(model, backend="opfuse")`.

AOTAutograd turns each graph into ATen operators without mutation. Runs of those that have a
lowering to ONNX become regions, each one engine, and PyTorch runs whatever lies between them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx.parser
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

import opfuse
from opfuse.torch._partition import partition
from opfuse.torch._region import FallbackWarning

__all__ = ["FallbackWarning", "backend"]

_IDENTITY = """<ir_version: 11, opset_import: ["" : 23]>
    identity (float[1] x) => (float[1] y) { y = Identity(x) }"""


def _weights(traced: GraphModule, examples: Sequence[Any], graph: GraphModule) -> list[Node]:
    """The inputs of `graph` that are parameters or buffers in `traced`, and that it only reads."""
    sources = [node._dynamo_source for node in traced.graph.find_nodes(op="placeholder")]
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata is not None
    inputs = [
        node
        for node in graph.graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("desc"), PlainAOTInput)
    ]
    # With aliased or repeated inputs the two lists do not line up.
    if len(inputs) != len(metadata.input_info):
        return []
    return [
        node
        for node, effects in zip(inputs, metadata.input_info, strict=True)
        for index in [node.meta["desc"].idx]
        if isinstance(examples[index], torch.nn.Parameter)
        or (torch.is_tensor(examples[index]) and "._buffers[" in sources[index].name)
        if not (effects.mutates_data or effects.mutates_metadata)
    ]


def backend(
    graph: GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options`, from `torch.compile`, are `freezing` and those of `opfuse.compile`.

    Every mode means the same, since opfuse always tunes its kernels and replays CUDA graphs.
    """
    if mode is not None:
        torch._inductor.list_mode_options(mode)  # It refuses an unknown mode.
    settings = dict(options or {})
    freezing = settings.pop("freezing", False)
    if not isinstance(freezing, bool):
        raise opfuse.InvalidInputError(f"freezing is True or False, not {freezing!r}")
    if settings:
        # A wrong option must be an error here. Later it would only leave regions to PyTorch.
        opfuse.explain(onnx.parser.parse_model(_IDENTITY), **settings)

    def compile_graph(aten: GraphModule, frozen: Collection[Node] = ()) -> Callable[..., Any]:
        return make_boxed_func(partition(aten, frozen, settings).forward)

    def for_training(aten: GraphModule, _examples: object) -> Callable[..., Any]:
        return compile_graph(aten)

    def for_inference(aten: GraphModule, _examples: object) -> Callable[..., Any]:
        return compile_graph(aten, _weights(graph, examples, aten) if freezing else ())

    return aot_autograd(
        fw_compiler=for_training,
        inference_compiler=for_inference,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(graph, examples)
