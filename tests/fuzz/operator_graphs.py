"""Short random graphs of any operators, in any opset and type, spelled in many ways."""

import copy

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cases import NEW_RUNTIME, Case, DiscardError, describe
from drafts import Draft, make_model, signature
from generators import GENERATORS
from local_functions import outline

OPSETS = range(7, 27 if NEW_RUNTIME else 25)
# The IR version from each of these opsets on.
IR_VERSIONS = {7: 4, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13}
PRECISIONS = {TensorProto.FLOAT: 2e-5, TensorProto.FLOAT16: 3e-3, TensorProto.BFLOAT16: 2e-2}
# In a function, ONNX Runtime refuses optionals and mistypes some operators, or dies of them.
NOT_IN_FUNCTIONS = ("Optional", "SimplifiedLayerNorm", "MeanVarianceNorm", "EmbedLayerNorm")
NOT_IN_FUNCTIONS += ("QEmbedLayerNorm", "QLinearConcat")
ATTEMPTS = 200


def has_subgraph(node):
    return any(attribute.HasField("g") for attribute in node.attribute)


def names_read(nodes):
    subgraphs = [attribute.g for node in nodes for attribute in node.attribute]
    inner = [names_read(graph.node) for graph in subgraphs if graph.node]
    return {name for node in nodes for name in node.input}.union(*inner)


def could_be_shape(array):
    """Of a small tensor."""
    if array.dtype != np.int64 or array.ndim > 1 or not 0 < array.size <= 5:
        return False
    return array.min() >= 0 and array.max() < 99 and array.prod() < 2000


class OperatorGraph(Draft):
    """A graph of `operators`. Each comes first in its turn, as the seeds count up."""

    def __init__(self, seed, operators=None):
        super().__init__(seed)
        self.operators = operators or sorted(GENERATORS)
        self.first = GENERATORS[self.operators[seed % len(self.operators)]]
        self.drawn = []
        self.inputs, self.initializers, self.sources = {}, [], []

    def draw(self, generator):
        """Whether it added a node."""
        if self.opset not in generator.opsets or not signature(generator.operator, self.opset):
            return False
        self.generator = generator
        lists = [self.nodes, self.leaves, self.pool]
        lengths = [len(items) for items in lists]
        try:
            generator.propose(self)
        except DiscardError as discard:
            self.last_refusal = str(discard)
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return False
        self.drawn.append(generator.operator)
        return True

    def grow(self):
        self.last_refusal = "no opset has it"
        for _ in range(ATTEMPTS):
            self.opset = self.choose(OPSETS)
            if self.draw(self.first):
                break
        else:
            raise DiscardError(f"{self.first.operator}: {self.last_refusal}")
        for _ in range(self.choose([0, 0, 1, 2, 4])):
            self.draw(GENERATORS[self.choose(self.operators)])

    def place(self, leaf):
        """As an input, an initializer, a Constant node or the shape of another input."""
        array, is_setting = leaf.array, leaf.name in self.settings
        may_be_computed = is_setting and leaf.name not in self.literals
        if may_be_computed and could_be_shape(array) and self.chance(0.25):
            self.inputs[sized := self.name()] = np.zeros(array.reshape(-1), np.float32)
            op_type = "Shape" if array.ndim else "Size"
            self.sources.append(helper.make_node(op_type, [sized], [leaf.name]))
            return
        if self.chance(0.1 if is_setting else 0.65) and leaf.name not in self.constants:
            self.inputs[leaf.name] = array
            return
        tensor = numpy_helper.from_array(array, leaf.name)
        if self.opset >= 9 and self.chance(0.3):
            self.sources.append(helper.make_node("Constant", [], [leaf.name], value=tensor))
        else:
            self.initializers.append(tensor)

    def declare(self, name, array, freedom):
        def size(axis, extent):
            spellings = [f"size_{extent}", f"{name}_{axis}", None]
            return self.choose(spellings) if self.chance(freedom) else extent

        if name in self.settings:
            return describe(name, array)
        return describe(name, array, [size(*pair) for pair in enumerate(array.shape)])

    def outlined(self, nodes):
        """The nodes, some of them now calls, and their functions."""
        functions = []
        for index, node in enumerate(nodes):
            movable = not has_subgraph(node) and not node.op_type.startswith(NOT_IN_FUNCTIONS)
            movable &= (node.domain, node.op_type) != ("com.microsoft", "DequantizeLinear")
            for _ in range(self.choose([0, 1, 1, 2]) if movable else 0):
                node, function = outline(self, node, f"f{len(functions)}", self.opset)
                functions.append(function)
            nodes[index] = node
        return nodes, functions

    def in_branches(self, node):
        """An If that holds the node twice, where that gives only tensors of known types."""
        values = {x.name: x.array for x in self.pool}
        results = list(filter(None, node.output))
        if has_subgraph(node) or not set(results) <= set(values):
            return node
        branches = {}
        for branch in ("then_branch", "else_branch"):
            inner = copy.deepcopy(node)
            inner.output[:] = [name and self.name() for name in node.output]
            outputs = [
                describe(new, values[old], [None] * values[old].ndim)
                for new, old in zip(inner.output, node.output, strict=True)
                if old
            ]
            branches[branch] = helper.make_graph([inner], branch, [], outputs)
        self.place(condition := self.given(self.chance(0.5)))
        return helper.make_node("If", [condition.name], results, **branches)

    def case(self):
        self.grow()
        read = names_read(self.nodes)
        for leaf in self.leaves:
            if leaf.name in read:
                self.place(leaf)
        nodes = [self.in_branches(node) if self.chance(0.04) else node for node in self.nodes]
        nodes, functions = [*self.sources, *nodes], []
        if self.chance(0.15):
            nodes, functions = self.outlined(nodes)
        freedom = self.choose([0, 0, 0.4, 1])
        outputs = [x for x in self.pool if x.name not in read or self.chance(0.2)]
        states_shapes = freedom == 0 and self.chance(0.5)
        graph = helper.make_graph(
            nodes,
            "operators",
            [self.declare(name, array, freedom) for name, array in self.inputs.items()],
            [
                describe(x.name, x.array, None if states_shapes else [None] * x.rank)
                for x in outputs
            ],
            self.initializers,
        )
        version = max(version for first, version in IR_VERSIONS.items() if first <= self.opset)
        model = make_model(graph, self.opset, max(version, 9 if functions else 0), functions)
        newer = [opset for opset in OPSETS if opset > self.opset]
        upgrade = self.choose(newer) if newer else None
        outlines = not any(node.op_type.startswith(NOT_IN_FUNCTIONS) for node in self.nodes)
        return Case(
            model,
            self.inputs,
            self.scale,
            upgrade,
            functions=outlines and self.chance(0.3),
            precision=PRECISIONS[self.coarsest],
            operators=tuple(self.drawn),
        )
