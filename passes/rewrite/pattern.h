// Patterns that read like algebra. A pattern is a function from a value to "matches?":
//   Value* x;  double c;
//   if (Is(Op::kMul, Is(Op::kRelu, Any(x)), Number(c))(value)) ...
#pragma once

#include "ir/graph/graph.h"

namespace opf::pattern {

inline auto Any(Value*& bound) {
  return [&bound](Value* value) {
    bound = value;
    return true;
  };
}

// A value that `pattern` matches, bound as a whole.
template <class Pattern>
auto Named(Value*& bound, Pattern pattern) {
  return [&bound, pattern](Value* value) { return Any(bound)(value) && pattern(value); };
}

// A result of `op`, on any operands.
inline auto From(Op op, Value*& bound) {
  return Named(bound, [op](Value* value) { return value->producer->op == op; });
}

inline auto Const(Value*& bound) { return From(Op::kConstant, bound); }

// A constant with one element.
inline auto Number(double& bound) {
  return [&bound](Value* value) {
    const Tensor* tensor = value->constant();
    if (tensor == nullptr || tensor->elements() != 1) return false;
    bound = tensor->At<double>(0);
    return true;
  };
}

inline auto Exactly(double wanted) {
  return [wanted](Value* value) {
    double number = 0;
    return Number(number)(value) && number == wanted;
  };
}

template <class Operand>
auto Is(Op op, Operand operand) {
  return [=](Value* value) {
    return value->producer->op == op && operand(value->producer->operands[0]);
  };
}

// Tries both orders if `op` commutes.
template <class Left, class Right>
auto Is(Op op, Left left, Right right) {
  return [=](Value* value) {
    if (value->producer->op != op) return false;
    Value* a = value->producer->operands[0];
    Value* b = value->producer->operands[1];
    return (left(a) && right(b)) || (Info(op).commutative && left(b) && right(a));
  };
}

}  // namespace opf::pattern
