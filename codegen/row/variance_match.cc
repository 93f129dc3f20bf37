#include "codegen/row/variance_match.h"

#include "codegen/scalar/scalarize.h"
#include "passes/rewrite/pattern.h"

namespace opf {

Value* DeviationsOperand(const Node& sum) {
  using namespace pattern;
  Value* left = nullptr;
  Value* right = nullptr;
  Value* x = nullptr;
  Value* inner = nullptr;
  double number = 0;
  const auto length = static_cast<double>(ReductionLength(sum));
  if (!Is(Op::kReduceSum, Is(Op::kMul, Any(left), Any(right)))(sum.result()) || left != right)
    return nullptr;
  const auto is_centered = [&](Op scaling) {
    return Is(Op::kSub, Any(x), Is(scaling, From(Op::kReduceSum, inner), Number(number)))(left) &&
           inner->producer->operands[0] == x && inner->producer->reduce().axes == sum.reduce().axes;
  };
  return (is_centered(Op::kDiv) && number == RoundTo(x->dtype(), length)) ||
                 (is_centered(Op::kMul) && number == 1 / length)
             ? x
             : nullptr;
}

}  // namespace opf
