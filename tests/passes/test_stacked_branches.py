"""Like branches in front of a Concat become one computation."""

import random

import numpy as np
import pytest
from onnx import helper

import opfuse
from graphs import model_from_nodes
from harness import assert_same_tensors, run_onnxruntime


class Branches:
    def __init__(self, dtype="float32"):
        self.nodes, self.inputs, self.constants = [], {}, {}
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def node(self, operator, *operands, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name

    def _add(self, tensors, array):
        name = f"t{len(self.inputs) + len(self.constants)}"
        tensors[name] = array
        return name

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def input(self, *shape):
        return self._add(self.inputs, self.normal(*shape))

    def ids(self, rows, *shape):
        return self._add(self.inputs, self.rng.integers(-rows, rows, shape))

    def weight(self, *shape):
        return self._add(self.constants, self.normal(*shape) / 4)

    def ints(self, numbers):
        return self._add(self.constants, np.array(numbers, np.int64))

    def model(self, parts, axis):
        self.node("Concat", *parts, axis=axis)
        return model_from_nodes(self.nodes, self.inputs, self.constants)


def bags(g, count):
    ids = g.ids(50, 24, count, 5)
    own = [g.node("Gather", ids, g.ints(i), axis=1) for i in range(count)]
    rows = [g.node("Gather", g.weight(50, 16), x) for x in own]
    return g.model([g.node("ReduceMean", x, g.ints([1])) for x in rows], 1)


def features(g, count):
    """Each has its own input, and an unlike part comes first."""
    parts = [g.node("Gather", g.weight(50, 16), g.ids(50, 24)) for _ in range(count)]
    return g.model([g.node("Relu", g.input(24, 8)), *parts], 1)


def ensemble(g, count):
    x = g.input(24, 32)

    def member():
        hidden = g.node("Relu", g.node("Gemm", x, g.weight(64, 32), g.weight(64), transB=1))
        return g.node("Gemm", hidden, g.weight(64, 16), g.weight(16))

    return g.model([member() for _ in range(count)], 1)


def heads(g, count):
    x = g.input(2, 24, 32)

    def head():
        q, k, v = (g.node("MatMul", x, g.weight(32, 16)) for _ in range(3))
        scores = g.node("MatMul", q, g.node("Transpose", k, perm=[0, 2, 1]))
        return g.node("MatMul", g.node("Softmax", scores), v)

    return g.model([head() for _ in range(count)], 2)


def kernels(model, **options):
    return opfuse.explain(model, target="h100", **options)["kernels"]


def is_stacked(model):
    return any(rule["rule"] == "stack-branches" for rule in opfuse.explain(model)["rewrites"])


@pytest.mark.parametrize("network", [bags, features, ensemble, heads])
def test_more_branches_take_no_more_kernels(network):
    many = kernels(network(Branches("float16"), 12), assemble=True)
    assert len(many) <= 5
    assert network is not heads or "attention" in {kernel["emitter"] for kernel in many}


@pytest.mark.parametrize("products", ["generated", "library"])
@pytest.mark.parametrize("network", [bags, features, ensemble, heads])
def test_each_branch_keeps_its_result(device, network, products):
    model = network(g := Branches(), 5)
    actual = opfuse.compile(model, device=device, products=products, tune=False).run(g.inputs)
    assert_same_tensors(actual, run_onnxruntime(model, g.inputs), 1e-4, 1e-4)


@pytest.mark.parametrize("index", [50, -51])
def test_an_index_does_not_reach_into_the_next_table(device, index):
    model = bags(g := Branches(), 4)
    g.inputs["t0"][3, 1, 2] = index
    with pytest.raises(opfuse.Error, match=r"out of range for an axis of size 50$"):
        opfuse.compile(model, device=device).run(g.inputs)


def test_steps_that_follow_each_other_are_no_branches(device):
    g = Branches()
    states = [g.input(8, 16)]
    for _ in range(6):
        states.append(g.node("Tanh", g.node("MatMul", states[-1], g.weight(16, 16))))
    model = g.model(states[1:], 1)
    assert not is_stacked(model)
    actual = opfuse.compile(model, device=device).run(g.inputs)
    assert_same_tensors(actual, run_onnxruntime(model, g.inputs), 1e-4, 1e-4)


def test_nothing_is_computed_twice_and_no_large_input_is_copied():
    g = Branches()
    x = g.input(8, 16)
    sums = [g.node("MatMul", x, g.weight(16, 16)) for _ in range(4)]
    g.node("Neg", sums[0])
    assert not is_stacked(g.model([g.node("Relu", y) for y in sums], 1))
    g = Branches()
    assert not is_stacked(g.model([g.node("ReduceSum", g.input(8, 16)) for _ in range(4)], 1))


def random_step(g, x, shape, choose, shared):
    """Returns its result and the shape of that."""
    axis = choose.randrange(len(shape))

    def weight(*sizes):
        if choose.random() < 0.7:
            return g.weight(*sizes)
        return shared.setdefault(sizes, g.weight(*sizes))

    def resized(size):
        return [*shape[:axis], size, *shape[axis + 1 :]]

    match choose.choice(["scale", "turn", "sum", "slice", "expand", "matmul", "gemm", "gate"]):
        case "scale":
            return g.node("Mul", x, weight(*shape[axis:])), shape
        case "turn":
            order = choose.sample(range(len(shape)), len(shape))
            return g.node("Transpose", x, perm=order), [shape[i] for i in order]
        case "sum":
            return g.node("ReduceSum", x, g.ints([axis])), resized(1)
        case "slice":
            bounds = map(g.ints, ([-1], [-99], [axis], [-2]))
            return g.node("Slice", x, *bounds), resized((shape[axis] + 1) // 2)
        case "expand":
            return g.node("Expand", x, g.ints([2, *shape])), [2, *shape]
        case "matmul":
            return g.node("MatMul", x, weight(shape[-1], 3)), [*shape[:-1], 3]
        case "gemm":
            rows = int(np.prod(shape[:-1]))
            x = g.node("Reshape", x, g.ints([rows, -1]))
            return g.node("Gemm", x, weight(4, shape[-1]), weight(4), transB=1), [rows, 4]
    return g.node("Mul", x, g.node("Softmax", x, axis=axis)), shape


def random_branches(g, seed):
    whole, table, ids, shared = g.input(10, 3, 4), g.weight(9, 4), g.ids(9, 2, 3), {}
    parts = []
    for branch in range(5):
        choose = random.Random(seed)
        start = choose.randrange(4)
        if start == 0:
            x = g.node("Slice", whole, g.ints([2 * branch]), g.ints([2 * branch + 2]))
        elif start == 1:
            x = g.node("MatMul", g.input(2, 3, 2), g.weight(2, 4))
        else:
            own = (table, g.ids(9, 2, 3)) if start == 2 else (g.weight(9, 4), ids)
            x = g.node("Gather", *own)
        shape = [2, 3, 4]
        for _ in range(choose.randint(1, 5)):
            x, shape = random_step(g, x, shape, choose, shared)
        parts.append(x)
    return g.model(parts, choose.randrange(len(shape)))


def test_random_branches(device):
    stacked, seeds = 0, range(150 if device == "cpu" else 8)
    for seed in seeds:
        model = random_branches(g := Branches(), seed)
        stacked += is_stacked(model)
        actual = opfuse.compile(model, device=device, tune=False).run(g.inputs)
        assert_same_tensors(actual, run_onnxruntime(model, g.inputs), 1e-4, 1e-4)
    assert stacked > len(seeds) / 2
