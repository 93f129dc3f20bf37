#include "diagnostics/compare/overflows.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/walk.h"
#include "passes/rewrite/attention_match.h"
#include "passes/rewrite/lower.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

bool IsMatMul(const Node& node) { return Info(node.op).kind == OpKind::kContraction; }

void AddFp16MatMuls(const Graph& graph, std::set<int>& positions) {
  for (const Node& node : graph.nodes()) {
    if (node.inner_graph() != nullptr) AddFp16MatMuls(*node.inner_graph(), positions);
    if (!IsMatMul(node) || node.operands[0]->dtype() != DType::kF16) continue;
    for (const auto& origin : node.origins) positions.insert(origin->position);
  }
}

// A scale or a bias may have become part of it.
std::string NameOfMatMul(const Node& matmul) {
  const auto multiplies = [](const auto& origin) {
    const std::string& type = origin->op_type;
    return type == "MatMul" || type == "Gemm" || type.starts_with("Conv");
  };
  const auto found = std::ranges::find_if(matmul.origins, multiplies);
  return (found == matmul.origins.end() ? matmul.origins.front() : *found)->name;
}

// Attention rounds its queries and keys before their scale.
std::vector<const Value*> RoundedFor(Value* operand, bool is_of_scores) {
  std::vector<const Value*> values = {operand};
  for (double scale = 1; is_of_scores && operand != nullptr;) {
    const Node& node = *operand->producer;
    if (IsView(node.op)) {
      operand = node.operands[0];
    } else if (operand = Unscaled(operand, scale); operand != nullptr) {
      values.push_back(operand);
    }
  }
  return values;
}

using MatMulsByOperand = absl::flat_hash_map<const Value*, std::vector<std::string>>;

MatMulsByOperand FindRoundedValues(const Graph& graph, const std::set<int>& in_fp16) {
  absl::flat_hash_map<const Node*, const Node*> partners;
  for (const Node& node : graph.nodes()) {
    if (const std::optional<AttentionMatch> match = MatchAttention(node)) {
      partners[&node] = match->scores;
      partners[match->scores] = &node;
    }
  }
  MatMulsByOperand readers;
  for (const Node& node : graph.nodes()) {
    const auto is_narrowed = [&](const auto& origin) { return in_fp16.contains(origin->position); };
    if (!IsMatMul(node) || node.operands[0]->dtype() != DType::kF32 ||
        std::ranges::none_of(node.origins, is_narrowed)) {
      continue;
    }
    const bool attends = partners.contains(&node);
    for (Value* operand : std::span(node.operands).first(2)) {
      for (const Value* value : RoundedFor(operand, attends && !MatchAttention(node))) {
        readers[value].push_back(NameOfMatMul(node));
        if (attends) readers[value].push_back(NameOfMatMul(*partners[&node]));
      }
    }
  }
  return readers;
}

double LargestFinite(const Tensor& tensor) {
  double largest = 0;
  std::vector<double> block;
  for (int64_t first = 0; first < tensor.elements(); first += kLaneBlock) {
    block.resize(std::min(kLaneBlock, tensor.elements() - first));
    tensor.Read<double>(first, block);
    for (const double value : block) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
  }
  return largest;
}

}  // namespace

std::vector<Overflow> FindOverflows(Graph imported, const Graph& compiled, const Options& options,
                                    const std::vector<TensorView>& inputs) {
  std::set<int> in_fp16;
  AddFp16MatMuls(compiled, in_fp16);
  PassContext context{options.passes};
  context.options.device = DescribeTarget("h100");
  RunPasses({LowerPass(), SimplifyPass()}, imported, context);
  const MatMulsByOperand readers = FindRoundedValues(imported, in_fp16);

  std::vector<Overflow> overflows;
  const auto check = [&](const Value* value, const Tensor& tensor) {
    const auto found = readers.find(value);
    if (found == readers.end()) return;
    const double largest = LargestFinite(tensor);
    if (!std::isinf(RoundTo(DType::kF16, largest))) return;
    value = BeforeViews(value);
    const bool is_computed = !value->producer->operands.empty() || value->name.empty();
    overflows.push_back(
        {value->name, is_computed ? value->producer->origins : Origins(), largest, found->second});
  };
  std::vector<Tensor> tensors;
  for (const TensorView& input : inputs) {
    const Value* value = imported.inputs()[tensors.size()];
    check(value, tensors.emplace_back(input.is_given() ? input.AsTensor() : Tensor()));
  }
  Evaluate(imported, tensors,
           [&](const Node& node, const auto& /*operands*/, const std::vector<Tensor>& results) {
             for (size_t i = 0; i < results.size(); ++i) check(node.results[i].get(), results[i]);
           });
  return overflows;
}

}  // namespace opf
