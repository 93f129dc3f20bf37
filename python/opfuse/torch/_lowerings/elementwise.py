"""Operators that work element by element, with ATen's type promotion."""

import math
from functools import partial
from typing import Any

import torch

from opfuse.torch._builder import Builder, Value, known, lowers, opmath, require


def _fits(number: Any, dtype: torch.dtype) -> bool:
    return isinstance(number, int | float) and (
        torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item() == number
    )


def _operands(g: Builder, *operands: Any) -> list[Value]:
    """In the result's type, or in fp32 where a scalar would lose bits in a 16-bit float."""
    dtype = g.result.dtype
    if opmath(dtype) != dtype and not all(
        x.dtype == dtype if isinstance(x, Value) else _fits(x, dtype) for x in operands
    ):
        dtype = torch.float32
    return [g.cast(x, dtype) for x in operands]


def _widened(g: Builder, *operands: Any) -> list[Value]:
    """For a formula of several steps, which ATen rounds only once."""
    return [g.cast(x, opmath(g.result.dtype)) for x in operands]


def _is_real(g: Builder) -> bool:
    return g.result.dtype.is_floating_point


def _function(operator: str, g: Builder, x: Value) -> Value:
    return g.op(operator, g.cast(x, g.result.dtype))


_FUNCTIONS = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf exp log sigmoid sqrt"
for _name in (*_FUNCTIONS.split(), "reciprocal"):
    lowers(_name)(partial(_function, _name.capitalize()))


def _rounding(operator: str, g: Builder, x: Value) -> Value:
    return g.op(operator, x) if _is_real(g) else x


for _name in ("ceil", "floor", "round"):
    lowers(_name)(partial(_rounding, _name.capitalize()))


def _truncate(g: Builder, x: Value) -> Value:
    return g.where(g.test("Less", x, g.cast(0, x.dtype)), g.op("Ceil", x), g.op("Floor", x))


@lowers("trunc")
def _trunc(g: Builder, x: Value) -> Value:
    return _truncate(g, x) if _is_real(g) else x


@lowers("abs")
def _abs(g: Builder, x: Value) -> Value:
    return g.op("Abs", x)


@lowers("neg")
def _neg(g: Builder, x: Value) -> Value:
    return g.op("Neg", x) if x.dtype.is_signed else g.op("Sub", g.cast(0, x.dtype), x)


@lowers("sign", "sgn")
def _sign(g: Builder, x: Value) -> Value:
    """Of NaN it is 0."""
    above, below = (g.cast(_compare(test, g, x, 0), torch.int32) for test in ("Greater", "Less"))
    return g.op("Sub", above, below)


@lowers("rsqrt")
def _rsqrt(g: Builder, x: Value) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", *_widened(g, x)))


def _logarithm(base: int, g: Builder, x: Value) -> Value:
    # In fp64, so that powers of the base give whole numbers.
    require(g.result.dtype != torch.float64, "opfuse would round it twice in fp64")
    wide = g.cast(x, torch.float64)
    return g.op("Div", g.op("Log", wide), g.cast(math.log(base), torch.float64))


lowers("log2")(partial(_logarithm, 2))
lowers("log10")(partial(_logarithm, 10))


@lowers("log1p")
def _log1p(g: Builder, x: Value) -> Value:
    """In fp64, log(1 + x) keeps fp32's bits until x itself is as good."""
    require(g.result.dtype != torch.float64, "opfuse would lose bits of it in fp64")
    x = g.cast(x, torch.float64)
    is_tiny = g.test("Less", g.op("Abs", x), g.cast(1e-8, x.dtype))
    return g.where(is_tiny, x, g.op("Log", g.op("Add", x, g.cast(1, x.dtype))))


@lowers("expm1")
def _expm1(g: Builder, x: Value) -> Value:
    """In fp64, exp(x) - 1 keeps fp32's bits until x itself is as good."""
    require(g.result.dtype != torch.float64, "opfuse would lose bits of it in fp64")
    x = g.cast(x, torch.float64)
    is_tiny = g.test("Less", g.op("Abs", x), g.cast(1e-8, x.dtype))
    return g.where(is_tiny, x, g.op("Sub", g.op("Exp", x), g.cast(1, x.dtype)))


def _scaled_sum(operator: str, g: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    if g.result.dtype == torch.bool:
        require(known(alpha == 1), "it scales a bool")
        return g.op("Or", *_operands(g, x, y))
    if known(alpha == 1):
        return g.op(operator, *_operands(g, x, y))
    x, y, alpha = _widened(g, x, y, alpha)
    return g.op(operator, x, g.op("Mul", y, alpha))


lowers("add.Tensor", "add.Scalar")(partial(_scaled_sum, "Add"))
lowers("sub.Tensor", "sub.Scalar")(partial(_scaled_sum, "Sub"))


@lowers("rsub.Tensor", "rsub.Scalar")
def _rsub(g: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    return _scaled_sum("Sub", g, y, x, alpha)


@lowers("mul.Tensor", "mul.Scalar")
def _mul(g: Builder, x: Any, y: Any) -> Value:
    return g.op("And" if g.result.dtype == torch.bool else "Mul", *_operands(g, x, y))


def _integer_division(g: Builder, x: Any, y: Any) -> list[Value]:
    # On the CPU, ATen raises an error for a divisor of zero.
    limit = torch.iinfo(g.result.dtype).max
    is_safe = (
        not isinstance(y, Value) and known(y > 0) and (limit >= 2**63 - 1 or known(y <= limit))
    )
    require(is_safe, "its integer divisor may be zero")
    return _operands(g, x, y)


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _div(g: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return g.op("Div", *_operands(g, x, y))
    require(not _is_real(g), "it rounds a quotient of floats")
    x, y = _integer_division(g, x, y)
    return g.op("Div", x, y) if rounding_mode == "trunc" else g.floor_divide(x, y)


lowers("floor_divide", "floor_divide.Scalar")(partial(_div, rounding_mode="floor"))


@lowers("fmod.Tensor", "fmod.Scalar")
def _fmod(g: Builder, x: Any, y: Any) -> Value:
    if _is_real(g):
        return g.op("Mod", *(g.cast(v, g.result.dtype) for v in (x, y)), fmod=1)
    return g.op("Mod", *_integer_division(g, x, y), fmod=1)


@lowers("remainder.Tensor", "remainder.Scalar")
def _remainder(g: Builder, x: Any, y: Any) -> Value:
    if not _is_real(g):
        return g.op("Mod", *_integer_division(g, x, y))
    x, y, zero = (g.cast(v, g.result.dtype) for v in (x, y, 0))
    rest = g.op("Mod", x, y, fmod=1)
    signs_differ = g.op("Xor", g.test("Less", rest, zero), g.test("Less", y, zero))
    wraps = g.op("And", signs_differ, g.op("Not", g.test("Equal", rest, zero)))
    return g.where(wraps, g.op("Add", rest, y), rest)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _pow(g: Builder, x: Any, y: Any) -> Value:
    is_number = isinstance(y, int | float)
    if not _is_real(g):
        require(is_number and 1 <= y <= 8 and g.result.dtype != torch.bool, "it is of integers")
        return g.fold("Mul", _operands(g, x) * int(y))
    # ATen takes these as roots, which differ from powers at -inf.
    if is_number and abs(y) == 0.5:
        return _rsqrt(g, x) if y < 0 else g.op("Sqrt", *_widened(g, x))
    return g.op("Pow", *_operands(g, x, y))


@lowers("exp2")
def _exp2(g: Builder, x: Value) -> Value:
    return _pow(g, 2, x)


def _extreme(operator: str, logical: str, g: Builder, x: Any, y: Any) -> Value:
    dtype = g.result.dtype
    return g.op(logical if dtype == torch.bool else operator, g.cast(x, dtype), g.cast(y, dtype))


_maximum = lowers("maximum", "clamp_min", "clamp_min.Tensor")(partial(_extreme, "Max", "Or"))
_minimum = lowers("minimum", "clamp_max", "clamp_max.Tensor")(partial(_extreme, "Min", "And"))


@lowers("clamp", "clamp.Tensor")
def _clamp(g: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _maximum(g, x, min)
    return x if max is None else _minimum(g, x, max)


@lowers("hardtanh")
def _hardtanh(g: Builder, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    require(_is_real(g), "it is of integers")
    return _clamp(g, x, min_val, max_val)


def _common_type(*operands: Any) -> torch.dtype:
    """It follows from the operands' types, and from which of them are scalars."""
    samples = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    x, y = (
        torch.empty([1] * min(v.rank, 1), dtype=v.dtype, device="cpu")
        if isinstance(v, Value)
        else samples.get(type(v), v)
        for v in operands
    )
    return torch.result_type(x, y)


def _compare(operator: str, g: Builder, x: Any, y: Any) -> Value:
    dtype = _common_type(x, y)
    dtype = torch.uint8 if dtype == torch.bool else dtype
    return g.test(operator, g.cast(x, dtype), g.cast(y, dtype))


for _name, _operator in {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}.items():
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _operator))


@lowers("ne.Tensor", "ne.Scalar")
def _ne(g: Builder, x: Any, y: Any) -> Value:
    return g.op("Not", _compare("Equal", g, x, y))


def _logical(operator: str, g: Builder, *operands: Any) -> Value:
    return g.op(operator, *(g.cast(x, torch.bool) for x in operands))


def _bitwise(operator: str, g: Builder, *operands: Any) -> Value:
    prefix = "" if g.result.dtype == torch.bool else "Bitwise"
    return g.op(prefix + operator, *_operands(g, *operands))


for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(partial(_logical, _name.capitalize()))
    for _overload in ["default"] if _name == "not" else ["Tensor", "Scalar"]:
        lowers(f"bitwise_{_name}.{_overload}")(partial(_bitwise, _name.capitalize()))


def _classify(operator: str, g: Builder, x: Value) -> Value:
    return g.test(operator, x if x.dtype.is_floating_point else g.cast(x, torch.float32))


lowers("isnan")(partial(_classify, "IsNaN"))
lowers("isinf")(partial(_classify, "IsInf"))


@lowers("where.self", "prims::where")
def _where(g: Builder, condition: Value, x: Any, y: Any) -> Value:
    dtype = g.result.dtype
    return g.where(g.cast(condition, torch.bool), g.cast(x, dtype), g.cast(y, dtype))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(g: Builder, x: Value, mask: Value, value: Any) -> Value:
    return _where(g, mask, g.filler(value), x)


@lowers("relu")
def _relu(g: Builder, x: Value) -> Value:
    return g.op("Relu", x) if _is_real(g) else _maximum(g, x, 0)


@lowers("gelu")
def _gelu(g: Builder, x: Value, approximate: str = "none") -> Value:
    return g.op("Gelu", x, approximate=approximate)


@lowers("leaky_relu")
def _leaky_relu(g: Builder, x: Value, negative_slope: Any = 0.01) -> Value:
    if isinstance(negative_slope, float) and x.dtype != torch.float64:
        return g.op("LeakyRelu", x, alpha=negative_slope)
    x, slope, zero = _widened(g, x, negative_slope, 0)
    return g.where(g.test("Greater", x, zero), x, g.op("Mul", x, slope))


@lowers("mish")
def _mish(g: Builder, x: Value) -> Value:
    return g.op("Mish", x)


@lowers("softplus")
def _softplus(g: Builder, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    x, beta, threshold = _widened(g, x, beta, threshold)
    scaled = g.op("Mul", x, beta)
    smooth = g.op("Div", g.op("Softplus", scaled), beta)
    return g.where(g.test("Greater", scaled, threshold), x, smooth)


@lowers("elu")
def _elu(g: Builder, x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    require(known(input_scale > 0), "its input's scale may not be positive")
    x, factor, scale, input_scale, zero = _widened(g, x, alpha * scale, scale, input_scale, 0)
    # Below zero, Elu is exp(x) - 1 without the cancellation.
    negative = g.op("Mul", g.op("Elu", g.op("Mul", x, input_scale)), factor)
    return g.where(g.test("Greater", x, zero), g.op("Mul", x, scale), negative)
