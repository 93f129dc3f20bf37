// Rules for a graph that will be written as ONNX. They keep its composites closed, and what they
// make is a standard operator of the file's opset.
#pragma once

#include <optional>

#include "passes/rewrite/rewriter.h"

namespace opf {

// A rule that adds nodes must save this much for each.
inline constexpr double kFlopsOfANode = 1e9;
inline constexpr std::string_view kMoreNodes =
    "the file would have more nodes, and save little work";

Rule RaiseFormulaRule();
// Whether `node` is the last step of a GELU or a norm. Runtimes fuse those only if they are whole.
bool EndsFusedFormula(const Node& node);
std::vector<Rule> RaiseAttentionRules();
// Fewer reshapes, transposes and slices.
std::vector<Rule> ViewRules();
// Scales, biases and padding that become part of a layer with constant weights.
std::vector<Rule> LayerRules();
// Those of them that a plan needs too, before its composites are opened.
std::vector<Rule> LayerRulesForPlan();
Rule OpenSumRule();

// Lets layers that work row by row take matrices, where that saves nodes: Gemm holds a bias, and
// reshapes cancel. Returns whether anything changed.
bool FlattenRows(Graph& graph, PassContext& context);

// Whether all its axes but the last have size 1.
bool IsSameForAllRows(const Value* value);

std::string NeedsOpset(std::string_view op_type, int opset);

// Whether a file can compute these sizes, as a Reshape needs.
bool HasInputSizes(const Graph& graph, const Shape& shape);

// Whether a Reshape of this opset can be written so that it also works when a free size is 0.
bool ReshapesEmptyTensors(const Shape& from, const Shape& to, int opset);

// A run of one axis that a Slice, a Split or a Gather of one index takes.
struct AxisPart {
  Value* whole;
  int64_t axis, first, count;

  bool operator==(const AxisPart&) const = default;
};
std::optional<AxisPart> AsAxisPart(const Value* value);

}  // namespace opf
