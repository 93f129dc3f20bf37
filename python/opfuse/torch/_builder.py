"""Writes ONNX nodes for the lowerings of ATen operators."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from onnx import NodeProto, TensorProto, helper
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opfuse.torch._sizes import SYMBOLIC, expression

OPSET = 23
DTYPES = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}


class NoLoweringError(Exception):
    """Why a node is left to PyTorch."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoLoweringError(otherwise)


def known(condition: Any) -> bool:
    """Whether it holds for all sizes. Unlike `if`, this never specializes the graph."""
    return statically_known_true(condition)


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that ATen computes in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().data


class Value:
    """An ONNX value. Those that stand for an ATen tensor have its shape."""

    def __init__(self, name: str, dtype: torch.dtype, shape: Sequence[Any] = ()) -> None:
        self.name, self.dtype, self.shape = name, dtype, tuple(shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


Lowering = Callable[..., Any]
LOWERINGS: dict[object, Lowering] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Registers the lowering of operators such as "add.Tensor", "relu" or "prims::iota".

    It takes a `Builder` and the operator's arguments, and returns a value for each result.
    """

    def register(lowering: Lowering) -> Lowering:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            packet, _, overload = rest.partition(".")
            operators = getattr(getattr(torch.ops, namespace or "aten"), packet)
            LOWERINGS[getattr(operators, overload or "default")] = lowering
        return lowering

    return register


# By the name of the function in a size's formula.
_SIZE_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "ToFloat": "Identity",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "FloatPow": "Pow",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}
_SIZE_ROUNDINGS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "TruncToInt": "Identity"}


class Builder:
    """The ONNX nodes of one node of a traced graph."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        # Each is a scalar of that name, which the region defines.
        self.symbols: set[sympy.Symbol] = set()
        # Scalars that are 1 if an index is out of range.
        self.faults: list[Value] = []
        # The traced operands and result of the operator that is being lowered.
        self.operands: Sequence[Any] = ()
        self.result: Any = None

    def outputs(self, operator: str, count: int, *inputs: Value | None, **attrs: Any) -> list[str]:
        name = f"{self.prefix}/{len(self.nodes)}"
        results = [f"{name}.{index}" for index in range(count)]
        operands = ["" if value is None else value.name for value in inputs]
        self.nodes.append(helper.make_node(operator, operands, results, name, **attrs))
        return results

    def op(
        self, operator: str, *inputs: Value | None, dtype: torch.dtype | None = None, **attrs: Any
    ) -> Value:
        """The result has the type of the first input, unless `dtype` says otherwise."""
        if dtype is None:
            assert inputs[0] is not None
            dtype = inputs[0].dtype
        return Value(self.outputs(operator, 1, *inputs, **attrs)[0], dtype)

    def name_as(self, name: str, value: Value) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name], f"{name}/name"))

    def test(self, operator: str, *inputs: Value) -> Value:
        return self.op(operator, *inputs, dtype=torch.bool)

    def where(self, condition: Value, chosen: Value, other: Value) -> Value:
        return self.op("Where", condition, chosen, other, dtype=chosen.dtype)

    def constant(self, numbers: Any, dtype: torch.dtype) -> Value:
        """Of a number or a list, converted as ATen converts: rounded, or wrapped."""
        first = numbers[0] if isinstance(numbers, list) and numbers else numbers
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            exact = torch.float64 if isinstance(first, float) else torch.int64
            require(
                not isinstance(first, int) or -(2**63) <= first < 2**63, "a number is too large"
            )
            tensor = torch.tensor(numbers, dtype=exact, device="cpu").to(dtype)
            data = bytes(raw_bytes(tensor))
        proto = TensorProto(data_type=DTYPES[dtype], dims=tensor.shape, raw_data=data)
        return self.op("Constant", dtype=dtype, value=proto)

    def cast(self, operand: Any, dtype: torch.dtype) -> Value:
        """Of a value, a number or a symbolic number."""
        if isinstance(operand, SYMBOLIC):
            operand = self.formula(expression(operand))
        if not isinstance(operand, Value):
            require(isinstance(operand, int | float), "it takes a complex number")
            return self.constant(operand, dtype)
        if operand.dtype == dtype:
            return operand
        if operand.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            # These wrap in ATen, and ONNX leaves it undefined.
            operand = self.cast(operand, torch.int64)
        converted = self.op("Cast", operand, dtype=dtype, to=DTYPES[dtype])
        return Value(converted.name, dtype, operand.shape)

    def filler(self, operand: Any) -> Value:
        """An element of the result. ATen refuses a number that overflows the type."""
        dtype = self.result.dtype
        if isinstance(operand, int | float) and dtype != torch.bool:
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            is_special = dtype.is_floating_point and not math.isfinite(operand)
            require(
                is_special or limits.min <= operand <= limits.max, "a number overflows its type"
            )
        return self.cast(operand, dtype)

    def formula(self, size: Any) -> Value:
        dtype = torch.int64 if size.is_integer else torch.float64
        if size.is_number:
            return self.constant(int(size) if size.is_integer else float(size), dtype)
        if size.is_Symbol:
            self.symbols.add(size)
            return Value(size.name, dtype)
        function = type(size).__name__
        if function in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return self.fold("Mul", [self.formula(size.args[0])] * int(size.args[1]))
        if function in _SIZE_ROUNDINGS:
            real = self.cast(self.formula(size.args[0]), torch.float64)
            return self.cast(self.op(_SIZE_ROUNDINGS[function], real), torch.int64)
        is_division = function in ("FloorDiv", "CleanDiv")
        require(is_division or function in _SIZE_OPERATORS, f"a size is computed by {function}")
        if function in ("ToFloat", "IntTrueDiv"):
            dtype = torch.float64
        operands = [self.cast(self.formula(argument), dtype) for argument in size.args]
        if is_division:
            return self.floor_divide(*operands)
        if len(operands) == 1:
            return self.op(_SIZE_OPERATORS[function], *operands)
        return self.fold(_SIZE_OPERATORS[function], operands)

    def fold(self, operator: str, operands: Iterable[Value]) -> Value:
        return functools.reduce(lambda left, right: self.op(operator, left, right), operands)

    def floor_divide(self, left: Value, right: Value) -> Value:
        """Of integers."""
        quotient, zero = self.op("Div", left, right), self.constant(0, left.dtype)
        exact = self.test("Equal", self.op("Mul", quotient, right), left)
        negative = self.op("Xor", self.test("Less", left, zero), self.test("Less", right, zero))
        rounded_up = self.op("And", negative, self.op("Not", exact))
        return self.op("Sub", quotient, self.cast(rounded_up, left.dtype))

    def ints(self, sizes: Iterable[Any]) -> Value:
        formulas = [expression(size) for size in sizes]
        if all(formula.is_number for formula in formulas):
            return self.constant([int(formula) for formula in formulas], torch.int64)
        first = self.constant([0], torch.int64)
        entries = [self.op("Unsqueeze", self.formula(formula), first) for formula in formulas]
        return self.op("Concat", *entries, axis=0)

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        return Value(self.op("Reshape", x, self.ints(shape), allowzero=1).name, x.dtype, shape)

    def expand(self, x: Value, shape: Sequence[Any]) -> Value:
        return Value(self.op("Expand", x, self.ints(shape)).name, x.dtype, shape)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        moved = self.op("Transpose", x, perm=list(order))
        return Value(moved.name, x.dtype, [x.shape[axis] for axis in order])

    def slice(self, x: Value, axis: int, start: Any, end: Any, step: Any = 1) -> Value:
        return self.op("Slice", x, *(self.ints([number]) for number in (start, end, axis, step)))

    def checked_index(self, index: Value, low: Any, high: Any) -> Value:
        """`index`, of which one outside [low, high) fails the run, even if nothing reads it."""
        index = self.cast(index, torch.int64)
        below = self.test("Less", index, self.cast(low, torch.int64))
        above = self.test("GreaterOrEqual", index, self.cast(high, torch.int64))
        outside = self.cast(self.op("Or", below, above), torch.int32)
        self.faults.append(self.op("ReduceMax", outside, keepdims=0))
        return index
