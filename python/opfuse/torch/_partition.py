"""Splits an ATen graph into regions for opfuse, and the nodes between them for PyTorch.

A region gives only new, dense tensors. A view that is used outside is made by PyTorch from its
base, and PyTorch also writes mutated inputs back, so aliasing and strides stay as they were traced.
"""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opfuse.torch._builder import Builder, NoLoweringError, require
from opfuse.torch._region import Region, warn_of_fallback
from opfuse.torch._sizes import SYMBOLIC, Symbols, evaluate, memory_order
from opfuse.torch._translate import tensors_of, translate

aten = torch.ops.aten
# They return their operand or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def _is_view(node: Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and (
        op.is_view or op.overloadpacket in _UNDECLARED_VIEWS
    )


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _used_results(node: Node) -> list[Node]:
    return [node] if torch.is_tensor(node.meta["val"]) else list(node.users)


def _device(node: Node) -> torch.device:
    return tensors_of(node.meta["val"])[0].device


def _is_on_host(node: Node) -> bool:
    return bool(tensors_of(node.meta.get("val"))) and _device(node).type == "cpu"


class _Partitioner:
    def __init__(
        self, module: GraphModule, frozen: Collection[Node], options: Mapping[str, Any]
    ) -> None:
        self.module, self.options = module, options
        self.frozen = {*frozen, *(node for node in module.graph.nodes if node.op == "get_attr")}
        for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
            if not node.users:
                module.graph.erase_node(node)
        self.symbols = Symbols(module.graph)
        self.symbols.rewrite_sizes()
        self.translations: dict[Node, Builder] = {}
        # Size arithmetic and views stay in PyTorch's graph, and each region has its own copies.
        self.copied: set[Node] = set()
        # By operator.
        self.fallbacks: dict[str, str] = {}
        self.graph = Graph()
        self.moved: dict[Node, Node] = {}

    def classify(self) -> set[Node]:
        """The nodes that only opfuse computes."""
        nodes = [node for node in self.module.graph.nodes if node.op == "call_function"]
        on_gpu = any(
            tensor.is_cuda for node in nodes for tensor in tensors_of(node.meta.get("val"))
        )
        computed: set[Node] = set()
        has_mutated = False
        for node in nodes:
            has_mutated |= _mutates(node)
            if node in self.symbols.nodes.values() or node.target is aten.copy_.default:
                continue
            if node.target is operator.getitem:
                for group in (computed, self.copied):
                    if node.args[0] in group:
                        group.add(node)
            elif self.is_size_arithmetic(node):
                self.copied.add(node)
            # Beside work on a GPU, the host computes little, and PyTorch does that best.
            elif not (on_gpu and _is_on_host(node)):
                try:
                    require(not has_mutated, "it writes in place, or follows such a write")
                    require(self.has_its_numbers(node), "its sizes or numbers depend on data")
                    self.translations[node] = translate(node, self.symbols)
                except NoLoweringError as error:
                    if not (_is_view(node) or isinstance(node.meta.get("val"), SYMBOLIC)):
                        self.fallbacks.setdefault(str(node.target), str(error))
                    continue
                is_new = not _is_view(node) and all(
                    map(self.fills_its_storage, _used_results(node))
                )
                (computed if is_new else self.copied).add(node)
        return computed

    def has_its_numbers(self, node: Node) -> bool:
        """Whether a region could compute all operands that are not tensors."""
        return all(
            source in self.copied or source in self.symbols.nodes.values()
            for source in node.all_input_nodes
            if not torch.is_tensor(source.meta.get("val"))
        )

    def is_size_arithmetic(self, node: Node) -> bool:
        values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
        is_operator = isinstance(node.target, torch._ops.OperatorBase)
        return not is_operator and not tensors_of(values) and self.has_its_numbers(node)

    def fills_its_storage(self, node: Node) -> bool:
        """A functional write to a view gives a tensor with the whole storage of that view."""
        tensor, hints = node.meta["val"], self.symbols.hints
        spare = tensor.untyped_storage().nbytes() - tensor.numel() * tensor.element_size()
        return (
            self.symbols.decide(spare)
            and evaluate([spare], hints) == (0,)
            and memory_order(tensor, hints) is not None
        )

    def needed_by_pytorch(self, computed: set[Node]) -> set[Node]:
        """The nodes whose values exist outside of their region."""
        needed: set[Node] = set()
        for node in reversed(self.module.graph.nodes):
            if node not in computed and (node not in self.copied or node in needed):
                needed.update([node, *node.all_input_nodes])
        return needed

    def group(self, computed: set[Node]) -> list[Node | list[Node]]:
        """PyTorch's nodes, which keep their order, and the regions in their places among them."""
        steps: list[Node | list[Node]] = []
        region: list[Node] = []
        # The open region and the copied nodes that read it.
        pending: dict[Node, None] = {}

        def close() -> None:
            steps.extend([list(region)] if region else [])
            steps.extend(node for node in pending if node not in computed)
            region.clear()
            pending.clear()

        for node in self.module.graph.nodes:
            waits = any(source in pending for source in node.all_input_nodes)
            if node in computed:
                if node.target is operator.getitem:
                    continue
                if region and _device(region[0]) != _device(node):
                    close()
                members = dict.fromkeys([node, *_used_results(node)])
                region.extend(members)
                pending.update(members)
            elif node in self.copied and waits:
                pending[node] = None
            else:
                if waits or _mutates(node) or node.op == "output":
                    close()
                steps.append(node)
        return steps

    def with_copies(self, region: list[Node]) -> list[Node]:
        members, stack = set(region), list(region)
        while stack:
            for source in stack.pop().all_input_nodes:
                if source in self.copied and source not in members:
                    members.add(source)
                    stack.append(source)
        return sorted(members)

    def call(self, members: list[Node], outputs: list[Node]) -> None:
        inside, sizes = set(members), list(self.symbols.nodes.values())
        read = dict.fromkeys(source for node in members for source in node.all_input_nodes)
        tensors = [node for node in read if node not in inside and node not in sizes]
        inputs = [node for node in tensors if node not in self.frozen]
        weights = [node for node in tensors if node in self.frozen]
        region = Region(
            members=members,
            translations=[self.translations[n] for n in members if n in self.translations],
            inputs=inputs,
            weights=weights,
            outputs=outputs,
            symbols=self.symbols,
            options=self.options,
        )
        arguments = map_arg((inputs, weights, tuple(sizes)), self.moved.__getitem__)

        def opfuse_region(*args: Any) -> list[torch.Tensor]:
            return region.run(*args)

        results = self.graph.call_function(opfuse_region, tuple(arguments))
        for index, node in enumerate(outputs):
            self.moved[node] = self.graph.call_function(operator.getitem, (results, index))

    def build(self) -> GraphModule:
        computed = self.classify()
        needed = self.needed_by_pytorch(computed)
        steps = self.group(computed)
        regions = [self.with_copies(step) for step in steps if isinstance(step, list)]
        for members in regions:
            needed |= {source for node in members for source in node.all_input_nodes} - {*members}
        for step in steps:
            if isinstance(step, list):
                members = regions.pop(0)
                if outputs := [node for node in step if node in needed]:
                    self.call(members, outputs)
            elif step in needed:
                self.moved[step] = self.graph.node_copy(step, self.moved.__getitem__)
        if self.fallbacks:
            warn_of_fallback("; ".join(f"{op} ({why})" for op, why in self.fallbacks.items()))
        return GraphModule(self.module, self.graph)


def partition(
    module: GraphModule, frozen: Collection[Node], options: Mapping[str, Any]
) -> GraphModule:
    """A graph that computes the same. The inputs `frozen` become constants of the regions."""
    return _Partitioner(module, frozen, options).build()
