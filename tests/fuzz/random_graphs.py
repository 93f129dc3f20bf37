"""Long random graphs of common operators, with broadcasts, views, shared values and special values.

A node is proposed at random, and kept if ONNX Runtime runs it. Its values then tell which nodes may
read it: a step or a pole takes only values that every runtime computes exactly, so that a
difference between two runtimes is a fault and not rounding.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cases import (
    MAX_ELEMENTS,
    REFUSALS,
    SPECIAL,
    Case,
    Chooser,
    DiscardError,
    Value,
    describe,
    is_on_grid,
    largest_finite,
    require,
)
from harness import run_onnxruntime

IR_VERSIONS = {9: 4, 11: 6, 13: 7, 17: 8, 18: 9, 21: 10}
SIZES = [1, 1, 2, 3, 4, 7, 8, 33]
LARGEST = 256


class Generator(Chooser):
    """With `algebra`, graphs are rich in layers and spelled-out formulas."""

    def __init__(self, seed, algebra=False):
        super().__init__(seed)
        self.algebra = algebra
        self.opset = self.choose(list(IR_VERSIONS))
        self.special = self.chance(0.3)
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self.scale = 1.0

    def model(self, nodes, inputs, outputs, constants=()):
        return helper.make_model(
            helper.make_graph(nodes, "random", inputs, outputs, constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=IR_VERSIONS[self.opset],
        )

    def numbers(self, shape, dtype=np.float32, special=True):
        if dtype != np.float32:
            return np.array(self.random.integers(-4, 5, shape), dtype)
        array = np.array(self.random.integers(-8, 9, shape) / 4, dtype)
        if self.special and special and array.size:
            array.flat[self.random.integers(array.size, size=2)] = self.random.choice(SPECIAL, 2)
        return array

    def constant(self, array, dtype=None):
        self.constants.append(Value(self.name(), np.array(array, dtype)))
        return self.constants[-1]

    def ints(self, values):
        return self.constant(values, np.int64)

    def leaf(self, shape, dtype=np.float32, special=True):
        array = self.numbers(shape, dtype, special)
        if self.chance(0.6):
            return self.constant(array)
        self.inputs.append(Value(self.name(), array))
        return self.inputs[-1]

    def pick(self, kinds="f"):
        """Mostly a recent value, so that chains form, and sometimes an old one, which is shared."""
        fitting = [value for value in self.pool if value.array.dtype.kind in kinds]
        require(fitting)
        return self.choose(fitting[-2:] if self.chance(0.7) else fitting)

    def partner(self, x):
        """A value that broadcasts with x."""
        fitting = [
            value
            for value in self.pool
            if value.array.dtype == x.array.dtype
            and all(
                a == b or 1 in (a, b)
                for a, b in zip(value.shape[::-1], x.shape[::-1], strict=False)
            )
        ]
        if fitting and self.chance(0.4):
            return self.choose(fitting)
        if self.chance(0.4):
            shape = [1] * self.choose([0, 0, 1, x.array.ndim + 1])
            return self.constant(
                np.full(shape, self.choose([0, 1, 1, -1, 2, 3, 0.5])), x.array.dtype
            )
        shape = [self.choose([1, size if size != 1 else 3]) for size in x.shape]
        return self.leaf(shape[self.random.integers(len(shape) + 1) :], x.array.dtype)

    def axis(self, x):
        require(x.array.ndim > 0)
        return int(self.random.integers(-x.array.ndim * (self.opset >= 11), x.array.ndim))

    def add(self, op_type, *operands, rounds=False, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name for x in operands], names, **attributes)
        feeds = {x.name: x.array for x in operands}
        untyped = [helper.make_empty_tensor_value_info(name) for name in names]
        try:
            alone = self.model([node], [describe(*feed) for feed in feeds.items()], untyped)
            results = run_onnxruntime(alone, feeds)
        except REFUSALS as refusal:
            raise DiscardError from refusal
        for name, array in results.items():
            require(array.size <= MAX_ELEMENTS and array.ndim <= 6)
            require(largest_finite(array) <= LARGEST)
            exact = is_on_grid(array) and not rounds and all(x.exact for x in operands)
            self.pool.append(Value(name, array, exact or array.dtype.kind != "f"))
            self.scale = max(self.scale, largest_finite(array))
        self.nodes.append(node)
        return self.pool[-1]

    def add_with_axes(self, op_type, x, axes, input_from, **options):
        if self.opset >= input_from:
            return self.add(op_type, x, self.ints(axes), **options)
        return self.add(op_type, x, axes=axes, **options)

    def unary(self):
        self.add(self.choose(["Relu", "Relu", "Neg", "Abs", "Identity"]), self.pick("fi"))

    def smooth(self):
        x = self.pick()
        require(x.finite)
        options = ["Tanh", "Sigmoid", "Erf", "Sin", "Exp", "Softplus", "Elu", "LeakyRelu", "Gelu"]
        self.add(self.choose([*options, "HardSigmoid", "HardSwish", "Softsign"]), x, rounds=True)

    def step(self):
        x = self.pick()
        require(x.exact)
        self.add(self.choose(["Floor", "Ceil", "Round", "IsNaN", "IsInf"]), x)

    def pole(self):
        x = self.add("Abs", self.pick())
        if not x.exact:
            x = self.add("Add", x, self.constant(1, np.float32))
        self.add(self.choose(["Sqrt", "Log", "Reciprocal"]), x, rounds=True)

    def binary(self):
        x = self.pick("fi")
        a, b = self.random.permutation(np.array([x, self.partner(x)]))
        op_type = self.choose(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"])
        # Infinity times what may or may not round to zero.
        require(op_type != "Mul" or (a.finite and b.finite) or (a.exact and b.exact))
        self.add(op_type, a, b)

    def divide(self):
        x = self.pick("fi")
        divisor = self.partner(x)
        # A rewrite may change the sign of a computed zero.
        by_zero = x.exact and x.array.dtype.kind == "f" and all(divisor is not v for v in self.pool)
        require(divisor.exact and (by_zero or divisor.array.all()))
        self.add("Div", x, divisor, rounds=True)

    def clip(self):
        bounds = [self.constant(self.choose(both), np.float32) for both in [(0, -1), (np.inf, 0.5)]]
        self.add("Clip", self.pick(), *bounds)

    def select(self):
        x = self.pick("fi")
        other = self.partner(x)
        require(x.exact and other.exact)
        condition = self.add(self.choose(["Less", "Greater", "Equal", "LessOrEqual"]), x, other)
        if self.chance(0.3):
            condition = self.add(self.choose(["And", "Or", "Xor"]), condition, self.pick("b"))
        self.add("Where", condition, x, self.partner(x))

    def cast(self):
        x = self.pick("fib")
        require(x.exact and x.finite)
        types = [TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT]
        x = self.add("Cast", x, to=self.choose(types))
        if self.chance(0.5):
            self.add("Cast", x, to=TensorProto.FLOAT)

    def transpose(self):
        x = self.pick("fib")
        require(x.array.ndim > 1)
        self.add("Transpose", x, perm=self.random.permutation(x.array.ndim).tolist())

    def reshape(self):
        x = self.pick("fib")
        if self.chance(0.3):
            size = self.add("Gather", self.add("Shape", x), self.ints([self.axis(x)]))
            self.add("Reshape", x, self.add("Concat", self.ints([-1]), size, axis=0))
            return
        targets = [[-1], [0, -1], [-1, 2], [2, -1, 1], self.random.permutation(x.shape)]
        self.add("Reshape", x, self.ints(self.choose(targets)))

    def change_rank(self):
        x = self.pick("fib")
        if self.chance(0.3):
            self.add("Flatten", x, axis=self.axis(x))
        else:
            self.add_with_axes(self.choose(["Squeeze", "Unsqueeze"]), x, [self.axis(x)], 13)

    def repeat(self):
        x = self.pick("fib")
        if self.chance(0.3):
            self.add("Tile", x, self.ints(self.random.integers(1, 3, x.array.ndim)))
        else:
            self.add("Expand", x, self.ints([2, *(3 if size == 1 else 1 for size in x.shape)]))

    def slice(self):
        x = self.pick("fib")
        step = self.choose([1, 1, 2, -1, -3])
        start, end = self.choose([0, 1, -2, -100]), self.choose([2, -1, 100, 2**62])
        bounds = [start, end] if step > 0 else [end, start]
        self.add("Slice", x, *(self.ints([n]) for n in [*bounds, self.axis(x), step]))
        require(self.pool[-1].array.size > 0)

    def join_or_split(self):
        x = self.pick("fi")
        if self.chance(0.5):
            alike = [v for v in self.pool if (v.shape, v.array.dtype) == (x.shape, x.array.dtype)]
            self.add("Concat", x, self.choose(alike), axis=self.axis(x))
            return
        axis = self.axis(x)
        require(x.shape[axis] % 2 == 0)
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        self.add("Split", x, outputs=2, axis=axis, **count)

    def gather(self):
        x = self.pick("fi")
        axis = self.axis(x)
        indices = self.random.integers(x.shape[axis], size=self.choose([(), (3,), (2, 2)]))
        self.add("Gather", x, self.ints(indices), axis=axis)

    def pad(self):
        x = self.pick()
        self.add("Pad", x, self.ints(self.random.integers(0, 2, 2 * x.array.ndim)))

    def reduce(self, x=None):
        x = x or self.pick()
        kind = self.choose(["Sum", "Sum", "Mean", "Max", "Min", "L1", "SumSquare", "LogSumExp"])
        require(x.finite or kind == "Sum")  # ONNX Runtime's ReduceMax loses NaNs.
        axes = sorted({self.axis(x) % x.array.ndim for _ in range(self.choose([1, 1, 2]))})
        options = {"keepdims": self.choose([0, 1, 1]), "rounds": kind in ("Mean", "LogSumExp")}
        self.add_with_axes(f"Reduce{kind}", x, axes, 13 if kind == "Sum" else 18, **options)

    def normalize(self):
        x = self.pick()
        require(x.finite and x.array.ndim > 0)
        if self.opset < 17 or self.chance(0.6):
            self.add(self.choose(["Softmax", "LogSoftmax"]), x, axis=self.axis(x), rounds=True)
        else:
            scale, bias = (self.leaf(x.shape[-1:], special=False) for _ in range(2))
            self.add("LayerNormalization", x, scale, bias, epsilon=0.5, rounds=True)

    def product(self):
        x = self.pick()
        require(x.array.ndim > 0 and (x.finite or x.exact))
        columns = self.choose(SIZES)
        if x.array.ndim != 2 or self.chance(0.5):
            self.add("MatMul", x, self.leaf((x.shape[-1], columns), special=False))
            return
        weight = self.leaf((columns, x.shape[1]), special=False)
        bias = self.leaf(self.choose([(), (columns,), (x.shape[0], 1)]))
        self.add("Gemm", x, weight, bias, transB=1, alpha=self.choose([1.0, -0.5]), beta=2.0)

    def weights(self, *shape):
        return self.constant(self.numbers(shape, special=False))

    def layer(self, x):
        """A matmul or a convolution with constant weights."""
        require(x.array.ndim > 1 and x.finite)
        outputs = self.choose([1, 2, 4, 8])
        if x.array.ndim not in (3, 4) or self.chance(0.4):
            x = self.add("MatMul", x, self.weights(x.shape[-1], outputs))
            return self.add("Add", x, self.weights(outputs)) if self.chance(0.5) else x
        axes, channels = x.array.ndim - 2, x.shape[1]
        op_type, taps = self.choose(["Conv", "Conv", "ConvTranspose"]), self.choose([1, 1, 2, 3])
        shape = (outputs, channels) if op_type == "Conv" else (channels, outputs)
        operands = [self.weights(*shape, *[taps] * axes), self.weights(outputs)]
        window = {
            "strides": self.random.integers(1, 3, axes).tolist(),
            "pads": self.random.integers(0, taps, 2 * axes).tolist(),
        }
        x = self.add(op_type, x, *operands[: self.choose([1, 2])], **window)
        require(x.array.size > 0)
        return x

    def affine(self, x):
        require(x.array.ndim > 1 and x.finite)
        if self.chance(0.6):
            shape = self.choose([(), x.shape[-1:], (x.shape[1], *[1] * (x.array.ndim - 2))])
            return self.add(self.choose(["Add", "Sub", "Mul"]), x, self.weights(*shape))
        statistics = [self.weights(x.shape[1]) for _ in range(3)]
        variance = self.constant(self.random.uniform(1, 2, x.shape[1]), np.float32)
        return self.add("BatchNormalization", x, *statistics, variance, rounds=True)

    def shrink(self, x):
        require(x.finite)
        if x.array.ndim not in (3, 4) or self.chance(0.5):
            return self.reduce(x)
        window = [min(size, 2) for size in x.shape[2:]]
        op_type = self.choose(["AveragePool", "MaxPool"])
        return self.add(op_type, x, kernel_shape=window, strides=window, rounds=True)

    def linear_run(self):
        """Steps that the rules for linear operations move through each other."""
        x = self.pick()
        for step in (self.affine, self.layer, self.affine, self.layer):
            x = step(x) if self.chance(0.6) else x
        if self.chance(0.3):
            x = self.add(self.choose(["Tanh", "Neg", "Relu"]), x, rounds=True)
        if self.chance(0.7):
            self.shrink(x)

    def spelled_out(self):
        """A formula that `optimize` raises, in any order, and at times with a wrong constant."""
        x = self.pick()
        require(x.finite and x.array.ndim > 0)

        def apply(op_type, *operands):
            if op_type in ("Add", "Mul") and self.chance(0.5):
                operands = operands[::-1]
            values = [v if isinstance(v, Value) else self.constant(v, np.float32) for v in operands]
            return self.add(op_type, *values, rounds=True)

        def mean(value):
            return self.add_with_axes("ReduceMean", value, [x.array.ndim - 1], 18, rounds=True)

        if self.chance(0.5):
            gate = apply("Add", apply("Erf", apply("Div", x, 2**0.5)), self.choose([1, 1, 1, 2]))
            first, second, third = ([x, gate, 0.5][i] for i in self.random.permutation(3))
            apply("Mul", apply("Mul", first, second), third)
            return
        centered = apply("Sub", x, mean(x)) if self.chance(0.6) else x
        spread = apply("Sqrt", apply("Add", mean(apply("Mul", centered, centered)), 0.5))
        apply("Mul", apply("Div", centered, spread), self.weights(x.shape[-1]))

    def grow(self):
        moves = [
            *[self.binary] * 5,
            *[self.unary, self.smooth, self.divide, self.reduce, self.product] * 2,
            *[self.transpose, self.reshape] * 2,
            *[self.step, self.pole, self.clip, self.select, self.cast, self.normalize],
            *[self.change_rank, self.repeat, self.slice, self.join_or_split, self.gather, self.pad],
        ]
        if self.algebra:
            moves += [self.linear_run] * 12 + [self.spelled_out] * 3
        lists = [self.nodes, self.inputs, self.constants, self.pool]
        lengths = [len(items) for items in lists]
        try:
            self.choose(moves)()
        except DiscardError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def case(self):
        shape = [self.choose(SIZES[:-1]) for _ in range(self.choose([0, 1, 1, 2, 3]))]
        x = Value("x", self.numbers([*shape, self.choose(SIZES)]))
        self.pool.append(x)
        count = self.random.integers(2, 25)
        while len(self.nodes) < count:
            self.grow()
        read = {name for node in self.nodes for name in node.input}
        outputs = [v for v in self.pool[1:] if v.name not in read or self.chance(0.1)]
        declared = [f"size{axis}" if self.chance(0.25) else n for axis, n in enumerate(x.shape)]
        model = self.model(
            self.nodes,
            [describe("x", x.array, declared), *(describe(v.name, v.array) for v in self.inputs)],
            [describe(v.name, v.array, [None] * v.array.ndim) for v in outputs],
            [numpy_helper.from_array(v.array, v.name) for v in self.constants],
        )
        inputs = {v.name: v.array for v in [x, *self.inputs]}
        return Case(model, inputs, self.scale, upgrade=23, functions=self.chance(0.5))
