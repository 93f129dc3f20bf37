"""A graph under construction, and the random operands and attributes that generators draw from it.

A generator (see generators/) proposes a node as the newest opset has it. The draft leaves out what
its own opset lacks, and keeps the node if ONNX Runtime runs it.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from string import Template

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from cases import (
    MAX_ELEMENTS,
    REFUSALS,
    SPECIAL,
    Chooser,
    DiscardError,
    Value,
    describe,
    is_on_grid,
    largest_finite,
    require,
    run_on_copies,
)

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {f"tensor({name})": np.dtype(name) for name in ["float16", "double", "bool", *INTEGERS]}
TYPES["tensor(float)"] = np.dtype(np.float32)
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7]
LARGE = [-200, -100, -30, 30, 100, 200]  # Their exponentials overflow or vanish.
LARGEST_FLOAT = 1000


@functools.cache
def runtime_schemas():
    """ONNX Runtime's own operators, by their full names."""
    found = {f"{s.domain}.{s.name}".lstrip("."): s for s in get_all_operator_schema()}
    return {name: s for name, s in found.items() if not onnx.defs.has(s.name, s.domain)}


@dataclass
class Signature:
    attributes: set
    inputs: list  # The name of each one's type constraint.
    outputs: list
    types: dict  # For each constraint, the names of its types.
    max_inputs: int
    max_outputs: int


@functools.cache
def signature(operator, opset):
    """None if the opset lacks the operator."""
    domain, _, name = operator.rpartition(".")
    if schema := runtime_schemas().get(operator):
        inputs, outputs = ([p.typeStr for p in ports] for ports in (schema.inputs, schema.outputs))
    elif onnx.defs.has(name, opset, domain):
        schema = onnx.defs.get_schema(name, opset, domain)
        inputs, outputs = ([p.type_str for p in ports] for ports in (schema.inputs, schema.outputs))
    else:
        return None
    types = {c.type_param_str: sorted(c.allowed_type_strs) for c in schema.type_constraints}
    limits = schema.max_input, schema.max_output
    return Signature(set(schema.attributes), inputs, outputs, types, *limits)


def type_number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(graph, opset, ir_version=10, functions=()):
    nodes = [*graph.node, *(node for function in functions for node in function.node)]
    domains = sorted({node.domain for node in nodes} - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(
        graph, opset_imports=imports, ir_version=ir_version, functions=functions
    )


class Draft(Chooser):
    def __init__(self, seed):
        super().__init__(seed)
        self.opset = None
        self.generator = None  # The one that is drawing.
        self.empty_axes = self.chance(0.2)
        self.special = self.chance(0.2)
        self.extreme = self.chance(0.2)
        self.nodes = []
        self.leaves = []  # Values that no node computes.
        self.settings = set()  # The names of the leaves that exporters would write as constants.
        self.literals = set()  # Those among them that are never another tensor's shape.
        self.constants = set()  # Those among them that are never inputs.
        self.pool = []  # Values that nodes compute.
        self.scale = 1.0
        self.coarsest = TensorProto.FLOAT
        self.unvaried = set()  # The attributes that a generator has forgotten.

    @property
    def op(self):
        return self.generator.operator

    # Attributes

    def between(self, least, most):
        return int(self.random.integers(least, most + 1))

    def several(self, count, least, most):
        return self.random.integers(least, most + 1, count).tolist()

    def maybe(self, value, probability=0.6):
        """None leaves out an attribute or an operand."""
        return value if self.chance(probability) else None

    def option(self, *choices):
        return self.choose([None, *choices])

    def flag(self):
        return self.option(0, 1, 1)

    def factor(self):
        return self.option(1.0, 0.5, 2.0, -0.75, 0.3)

    def signed(self, axis, rank):
        """The same axis, at times counted from the end."""
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def axis(self, rank):
        require(rank > 0)
        return self.signed(self.between(0, rank - 1), rank)

    def axes(self, rank, least=1):
        require(rank >= least)
        chosen = self.random.permutation(rank)[: self.between(least, rank)]
        return [self.signed(axis, rank) for axis in chosen.tolist()]

    # Operands

    def size(self):
        if self.empty_axes and self.chance(0.25):
            return 0
        return self.choose([15, 17, 33] if self.chance(0.05) else SIZES)

    def shape(self, rank):
        while math.prod(shape := [self.size() for _ in range(rank)]) > 1000:
            pass
        return shape

    def broadcastable(self, shape, grow=True):
        """Without `grow`, a shape that broadcasts to `shape` itself."""
        sizes = [self.size() if n == 1 and grow else self.choose([n, n, 1]) for n in shape]
        if grow and self.chance(0.1):
            return [self.size(), *sizes]
        return sizes[self.choose([0, self.between(0, len(sizes))]) :]

    def types(self, index=0):
        known = signature(self.op, self.opset)
        constraint = known.inputs[index]
        return [TYPES[name] for name in known.types.get(constraint, [constraint]) if name in TYPES]

    def dtype(self, index=0):
        """One of those that an input takes."""
        types = self.types(index)
        return np.dtype("f") if np.dtype("f") in types and self.chance(0.55) else self.choose(types)

    def any_dtype(self):
        return self.choose(list(TYPES.values()))

    def numbers(self, shape, dtype):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            array = np.array(self.random.integers(-8, 9, shape) / 4, dtype)
            rare = SPECIAL if self.special and self.generator.special else []
            rare = [*rare, *(LARGE if self.extreme and self.generator.large else [])]
        else:
            least, most = {"b": (0, 1), "u": (0, 9), "i": (-5, 5)}[dtype.kind]
            array = np.array(self.random.integers(least, most + 1, shape), dtype)
            wide = self.extreme and self.generator.extreme and dtype.kind != "b"
            rare = [np.iinfo(dtype).min, np.iinfo(dtype).max] if wide else []
        for _ in range(2 if rare and array.size else 0):
            array.flat[self.random.integers(array.size)] = self.choose(rare)
        return array

    def given(self, array, dtype=None):
        """An operand with these elements."""
        self.leaves.append(Value(self.name(), np.array(array, dtype)))
        return self.leaves[-1]

    def setting(self, values, dtype=np.int64):
        """An operand such as a list of axes. None stays None."""
        if values is None:
            return None
        value = self.given(values, dtype)
        self.settings.add(value.name)
        return value

    def constant(self, value):
        """The same operand, which is now always a constant. None stays None."""
        if value is not None:
            for names in (self.settings, self.literals, self.constants):
                names.add(value.name)
        return value

    def within(self, least, most, shape, dtype=np.int64):
        """Whole numbers, such as indices."""
        require(least <= most or 0 in shape)
        return self.given(self.random.integers(least, max(least, most) + 1, shape), dtype)

    def positive(self, shape, dtype):
        return self.given(self.random.integers(1, 9, shape) / 4, dtype)

    def _computed(self, fits):
        """Mostly a value of an earlier node, where one fits and the generator can take it."""
        traits = self.generator
        found = [
            value
            for value in self.pool
            if fits(value)
            and (value.exact or traits.smooth)
            and (traits.special or value.finite)
            and (traits.extreme or largest_finite(value.array) <= 16)
        ]
        return self.choose(found) if found and self.chance(0.8) else None

    def tensor(self, shape, dtype):
        found = self._computed(lambda x: (x.shape, x.dtype) == (tuple(shape), dtype))
        return found or self.given(self.numbers(shape, dtype))

    def data(self, least=0, most=4, dtype=None):
        """A first operand with `least` to `most` axes, which is the generator's to fit."""
        types = self.types() if dtype is None else [dtype]
        found = self._computed(lambda x: least <= x.rank <= most and x.dtype in types)
        shape = self.shape(self.between(least, most))
        return found or self.given(self.numbers(shape, self.dtype() if dtype is None else dtype))

    # Nodes

    def add(self, *operands, outputs=1, **attributes):
        """Adds the generator's operator. `outputs` is a count, or says for each if it is wanted."""
        known = signature(self.op, self.opset)
        self.unvaried |= {f"{self.op}.{name}" for name in known.attributes - set(attributes)}
        operands = list(operands[: known.max_inputs])
        while operands and operands[-1] is None:
            operands.pop()
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        results = [self.name() if want else "" for want in wanted[: known.max_outputs]]
        while results and not results[-1]:
            results.pop()
        require(results)
        domain, _, op_type = self.op.rpartition(".")
        names = [x.name if x else "" for x in operands]
        node = helper.make_node(op_type, names, results, domain=domain)
        for name, value in attributes.items():
            if name in known.attributes and value is not None and value != []:
                node.attribute.append(helper.make_attribute(name, value))
        nodes = [node]
        if self.generator.moves and operands and operands[0].dtype == "f" and self.chance(0.1):
            nodes = self._in_bfloat16(node, known)
        return self._run(nodes, [x for x in operands if x], [name for name in results if name])

    def add_text(self, text, **operands):
        """Adds nodes in ONNX's text form. They give `$y`, and other `$names` are local."""
        names = defaultdict(self.name, {key: x.name for key, x in operands.items()})
        nodes = onnx.parser.parse_graph(f"g () => () {{ {Template(text).substitute(names)} }}").node
        return self._run(nodes, operands.values(), [names["y"]])

    def _in_bfloat16(self, node, known):
        """NumPy has no such type, so casts surround the node."""
        main = known.inputs[0]
        if "tensor(bfloat16)" not in known.types.get(main, ()):
            return [node]

        def rename(names, constraints):
            for i, name in enumerate(names):
                if name and constraints[min(i, len(constraints) - 1)] == main:
                    names[i] = self.name()
                    yield name, names[i]

        before = [
            helper.make_node("Cast", [wide], [narrow], to=TensorProto.BFLOAT16)
            for wide, narrow in rename(node.input, known.inputs)
        ]
        after = [
            helper.make_node("Cast", [narrow], [wide], to=TensorProto.FLOAT)
            for wide, narrow in rename(node.output, known.outputs)
        ]
        self.coarsest = TensorProto.BFLOAT16
        return [*before, node, *after]

    def _run(self, nodes, operands, outputs):
        feeds = {x.name: x.array for x in operands}
        inputs = [describe(*feed) for feed in feeds.items()]
        untyped = [helper.make_empty_tensor_value_info(name) for name in outputs]
        model = make_model(helper.make_graph(nodes, "step", inputs, untyped), self.opset)
        try:
            results = run_on_copies(model, feeds)
        except REFUSALS as refusal:
            raise DiscardError(str(refusal)) from refusal
        traits = self.generator
        arrays = [*feeds.values(), *results.values()]
        halves = any(array.dtype == np.float16 for array in arrays)
        # ONNX Runtime computes most of fp16 in fp32, and does not round between two such nodes.
        exact = all(x.exact for x in operands) and (traits.moves or (traits.exact and not halves))
        exact = exact and self.coarsest != TensorProto.BFLOAT16
        scale = max([largest_finite(a) for a in results.values() if a.dtype.kind == "f"], default=0)
        require(scale <= LARGEST_FLOAT)
        require(all(a.size <= MAX_ELEMENTS and a.ndim <= 6 for a in results.values()))
        self.scale = max(self.scale, scale)
        if halves and self.coarsest == TensorProto.FLOAT:
            self.coarsest = TensorProto.FLOAT16
        self.nodes.extend(nodes)
        self.pool.extend(
            Value(name, array, array.dtype.kind != "f" or (exact and is_on_grid(array)))
            for name, array in results.items()
        )
        return self.pool[-len(results)]
