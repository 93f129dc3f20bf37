#include <algorithm>

#include "frontend/import/quantizers.h"
#include "ir/eval/evaluator.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// A plan computes anything larger on the device, once, when it is loaded.
constexpr int64_t kMaxElementsForPlan = int64_t{1} << 16;
constexpr int64_t kMaxElementsForExport = int64_t{1} << 25;
constexpr int64_t kFreeBytes = 1024;

bool StaysWithin(const Node& node, int64_t elements) {
  const auto fits = [&](const Value* value) {
    return value->type.is_static() && IsComputable(value->dtype()) &&
           value->type.elements() <= elements;
  };
  const auto inner_fits = [&](const Node& inner) { return StaysWithin(inner, elements); };
  return node.op != Op::kLoop && std::ranges::all_of(node.operands, fits) &&
         std::ranges::all_of(node.result_values(), fits) &&
         (node.body() == nullptr || std::ranges::all_of(node.body()->nodes(), inner_fits));
}

bool KeepsFileSmall(const Node& node) {
  int64_t growth = 0;
  for (const Value* result : node.result_values()) growth += result->type.bytes();
  for (const Value* operand : node.operands) {
    if (operand->users.size() == 1) growth -= operand->type.bytes();
  }
  return growth <= kFreeBytes;
}

bool IsWorthFolding(const Node& node, const PassOptions& options) {
  if (options.portable) {
    if (node.op == Op::kComposite && IsQuantizer(node.composite().name)) return false;
    // Importing the file again would fold what is this small.
    return StaysWithin(node, kMaxEagerElements) ||
           (StaysWithin(node, kMaxElementsForExport) && KeepsFileSmall(node));
  }
  if (node.op == Op::kReshape) return true;
  if (node.role == Role::kUndoesLayout) return false;
  // A kernel reads through a broadcast for free, but a matmul's bias must be stored.
  const auto feeds_matmul = [](const Node* user) { return user->op == Op::kMatMul; };
  if (node.op == Op::kExpand && std::ranges::none_of(node.result()->users, feeds_matmul))
    return false;
  return StaysWithin(node, kMaxElementsForPlan);
}

Replacement Fold(Rewriter& rewriter, FoldingTest is_worth_it) {
  const Node& node = rewriter.node();
  if (node.operands.empty() || node.op == Op::kOpaque || node.op == Op::kUnpack ||
      !std::ranges::all_of(node.operands, &Value::constant) ||
      !is_worth_it(node, rewriter.options())) {
    return {};
  }
  std::vector<Tensor> operands;
  operands.reserve(node.operands.size());
  for (const Value* operand : node.operands) operands.push_back(*operand->constant());
  Replacement constants;
  for (Tensor& result : EvaluateNode(node, operands)) {
    constants.push_back(rewriter.Constant(std::move(result)));
  }
  return constants;
}

}  // namespace

Rule FoldConstantsRule(FoldingTest is_worth_it) {
  return {"fold-constants", {}, [=](Rewriter& rewriter) { return Fold(rewriter, is_worth_it); }};
}

Rule FoldConstantsRule() { return FoldConstantsRule(IsWorthFolding); }

}  // namespace opf
