"""Arithmetic, logic, casts and activations."""

import numpy as np
from onnx import TensorProto

from cases import require
from drafts import type_number
from generators.registry import MOVES, generates

WRAPS = {"exact": True, "smooth": True, "special": True, "extreme": True}
SATURATES = {"smooth": True, "large": True}
STEPS = {"exact": True, "special": True, "extreme": True}


def partner(g, x, dtype=None):
    return g.tensor(g.broadcastable(x.shape), x.dtype if dtype is None else dtype)


def operands(g, count=2):
    x = g.data()
    found = [x, *(partner(g, x) for _ in range(count - 1))]
    return [found[i] for i in g.random.permutation(count)]


@generates("Neg", "Abs", "Relu", "Not", "BitwiseNot", **WRAPS)
@generates("Floor", "Ceil", "Round", "IsNaN", **STEPS)
@generates("Sign", exact=True, extreme=True)
@generates("Tanh", "Sigmoid", "Sin", "Cos", "Atan", "Asinh", **SATURATES, special=True)
@generates("Softplus", "Softsign", "HardSwish", "Mish", **SATURATES)
@generates("Erf", smooth=True)  # ONNX Runtime's loses NaN.
@generates("Exp", "Sinh", "Cosh", "Tan", "Asin", "Acos", "Acosh", "Atanh", special=True)
@generates("Sqrt", "Log", special=True)
def unary(g):
    g.add(g.data())


def nonzero(g, shape, dtype):
    """A rewrite may change the sign of a zero, and integers cannot be divided by one."""
    array = g.numbers(shape, dtype)
    return g.given(np.where(array == 0, 3, array), dtype)


@generates("Reciprocal", special=True)
def reciprocal(g):
    g.add(nonzero(g, g.shape(g.between(0, 3)), g.dtype()))


@generates("Add", "Sub", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", **WRAPS)
@generates("Mul", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", **STEPS)
def binary(g):
    g.add(*operands(g))


@generates("Max", "Min", "Sum", **WRAPS)
@generates("Mean", smooth=True, special=True)
def variadic(g):
    g.add(*operands(g, g.between(1, 3)))


@generates("Div", smooth=True, special=True)
def divide(g):
    x = g.data()
    g.add(x, nonzero(g, g.broadcastable(x.shape), x.dtype))


@generates("Mod", exact=True, special=True)
def mod(g):
    x = g.data()
    fmod = 1 if x.dtype.kind == "f" else g.flag()
    g.add(x, nonzero(g, g.broadcastable(x.shape), x.dtype), fmod=fmod)


@generates("Pow", special=True)
def power(g):
    x = g.data()
    dtype = g.dtype(1) if g.opset >= 12 else x.dtype
    shape = g.choose([[], [1], g.broadcastable(x.shape)])
    if x.dtype.kind != "f":
        g.add(x, g.within(0, 4, shape, dtype))
        return
    # A rewrite may change the sign of a zero, which a negative power shows.
    negative = [-2, -1, -0.5] if dtype.kind != "u" and x.array.all() else []
    g.add(x, g.given(g.random.choice([*negative, 0, 0.5, 1, 2, 3], shape), dtype))


@generates("BitShift", extreme=True)
def bit_shift(g):
    x = g.data()
    amounts = g.within(0, 8 * x.dtype.itemsize - 1, g.broadcastable(x.shape), x.dtype)
    g.add(x, amounts, direction=g.choose(["LEFT", "RIGHT"]))


@generates("IsInf", **STEPS)
def is_inf(g):
    g.add(g.data(), detect_negative=g.flag(), detect_positive=g.flag())


@generates("Where", **MOVES)
def where(g):
    x = g.data(dtype=g.dtype(1))
    g.add(partner(g, x, np.bool_), x, g.tensor(g.broadcastable(x.shape, grow=False), x.dtype))


@generates("Clip", **WRAPS)
def clip(g):
    x = g.data()
    low, high = g.option(0.0, 1.0, 3.0), g.option(0.0, 1.0, 6.0)
    # ONNX Runtime takes the largest finite number for a missing bound, and PyTorch infinity.
    require(x.finite or None not in (low, high))
    g.add(x, g.setting(low, x.dtype), g.setting(high, x.dtype), min=low, max=high)


def castable(g, target):
    """ONNX leaves a float undefined that lies outside the range of its integer type."""
    x = g.data()
    if x.dtype.kind == "f" and target.kind in "iu":
        require(x.finite and (x.array >= (-100 if target.kind == "i" else 0)).all())
        require((x.array < 100).all())
    return x


@generates("Cast", **STEPS)
def cast(g):
    target = g.any_dtype()
    x = castable(g, target)
    if g.opset >= 13 and x.dtype == "f" and g.chance(0.1):
        text = f"$half = Cast <to = {TensorProto.BFLOAT16}> ($x)  $y = Cast <to = 1> ($half)"
        g.add_text(text, x=x)
    else:
        g.add(x, to=type_number(target), saturate=g.flag(), round_mode=None)


@generates("CastLike", **STEPS)
def cast_like(g):
    like = g.tensor(g.shape(1), g.any_dtype())
    g.add(castable(g, like.dtype), like, saturate=g.flag(), round_mode=None)


@generates("BitCast", extreme=True, needs_new_runtime=True)
def bit_cast(g):
    x = g.data()
    g.add(x, to=type_number(f"{g.choose('iu')}{x.dtype.itemsize}"))


@generates("LeakyRelu", "Elu", **SATURATES, special=True)
@generates("ThresholdedRelu", "Swish", large=True)
def with_alpha(g):
    g.add(g.data(), alpha=g.factor())


@generates("Celu", **SATURATES)
def celu(g):
    g.add(g.data(), alpha=g.option(0.5, 2.0, -2.0))


@generates("Selu", **SATURATES)
def selu(g):
    g.add(g.data(), alpha=g.factor(), gamma=g.factor())


@generates("HardSigmoid", smooth=True)
def hard_sigmoid(g):
    g.add(g.data(), alpha=g.factor(), beta=g.factor())


@generates("Gelu", **SATURATES)
def gelu(g):
    g.add(g.data(), approximate=g.option("none", "tanh"))


@generates("PRelu", smooth=True)
def prelu(g):
    x = g.data()
    g.add(x, g.tensor(g.broadcastable(x.shape, grow=False), x.dtype))


@generates("Shrink")
def shrink(g):
    g.add(g.data(), bias=g.option(0.5, 1.0), lambd=g.option(1.0, 1.5))
