"""The symbolic sizes of a traced graph, and the memory layout of its tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Values = Mapping[sympy.Symbol, int]


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def evaluate(sizes: Sequence[Any], values: Values) -> tuple[int, ...]:
    known = {symbol: sympy.Integer(value) for symbol, value in values.items()}
    return tuple(
        size if isinstance(size, int) else int(expression(size).xreplace(known)) for size in sizes
    )


def symbols_of(value: object) -> set[sympy.Symbol]:
    """Those of a number, of a tensor's sizes and strides, or of a list of them."""
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided
        value = (*value.shape, *value.stride(), value.storage_offset()) if is_strided else ()
    if isinstance(value, list | tuple):
        return set().union(*map(symbols_of, value))
    return set(expression(value).free_symbols) if isinstance(value, SYMBOLIC) else set()


def _numbers(node: Node) -> Iterator[tuple[object, Any, tuple[int, ...]]]:
    """An input's numbers, each with the operator and the arguments that read it."""
    value, aten = node.meta.get("val"), torch.ops.aten
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield from ((size, aten.sym_size.int, (axis,)) for axis, size in enumerate(value.shape))
        yield from (
            (step, aten.sym_stride.int, (axis,)) for axis, step in enumerate(value.stride())
        )
        yield value.storage_offset(), aten.sym_storage_offset.default, ()
    else:
        yield value, None, ()


def _measures_a_tensor(node: Node) -> bool:
    """But not one whose size data decides: an assert may be all that makes that size known."""
    aten = torch.ops.aten
    readers = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
    return getattr(node.target, "overloadpacket", None) in readers and not any(
        source.meta.get("unbacked_bindings") for source in node.all_input_nodes
    )


class Symbols:
    """The symbols that a graph's inputs decide, with the node and the traced value of each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[sympy.Symbol, Node] = {}
        self.hints: dict[sympy.Symbol, int] = {}
        inputs = graph.find_nodes(op="placeholder")
        self.body = next(node for node in graph.nodes if node.op != "placeholder")
        # A number that is an input of its own costs nothing to read.
        for node in sorted(inputs, key=lambda node: torch.is_tensor(node.meta.get("val"))):
            for number, reader, arguments in _numbers(node):
                if not (isinstance(number, torch.SymInt) and number.node.has_hint()):
                    continue
                if (symbol := expression(number)).is_Symbol and symbol not in self.nodes:
                    with graph.inserting_before(self.body):
                        read = graph.call_function(reader, (node, *arguments)) if reader else node
                    read.meta["val"] = number
                    self.nodes[symbol], self.hints[symbol] = read, int(number.node.hint)

    def decide(self, value: object) -> bool:
        return symbols_of(value) <= self.nodes.keys()

    def rewrite_sizes(self) -> None:
        """Computes sizes from the symbols alone, so no tensor is stored only to be measured."""
        tracer = GraphAppendingTracer(self.graph)
        proxies = {symbol: Proxy(node, tracer) for symbol, node in self.nodes.items()}
        for node in list(self.graph.nodes):
            size = node.meta.get("val")
            if type(size) not in (torch.SymInt, int) or not self.decide(size):
                continue
            is_input = node.op == "placeholder"
            if node in self.nodes.values() or not (is_input or _measures_a_tensor(node)):
                continue
            formula = expression(size)
            with self.graph.inserting_before(self.body if is_input else node):
                if formula.is_number:
                    computed = self.graph.call_function(int, (int(formula),))
                else:
                    computed = sympy_interp(PythonReferenceAnalysis, proxies, formula).node
            computed.meta["val"] = size
            node.replace_all_uses_with(computed)
            if not is_input:
                self.graph.erase_node(node)


def memory_order(tensor: torch.Tensor, values: Values) -> list[int] | None:
    """The axes from outermost to innermost. None if the elements overlap or leave gaps."""
    shape, strides = evaluate(tensor.shape, values), evaluate(tensor.stride(), values)
    order = list(range(len(shape)))
    if 0 in shape:
        return order
    # An axis of one element may have any stride, so it stays where it is.
    places = [axis for axis in order if shape[axis] > 1]
    for place, axis in zip(places, sorted(places, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    return order if is_dense(shape, strides, order) else None


def is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != step:
            return 0 in shape
        step *= shape[axis]
    return True
