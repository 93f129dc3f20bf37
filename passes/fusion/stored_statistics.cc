#include "passes/fusion/stored_statistics.h"

#include <algorithm>

#include "ir/graph/walk.h"

namespace opf {
namespace {

constexpr int kMostStatisticSteps = 12;

bool IsStoredWide(const Value* value) {
  return !IsHalf(value->dtype()) && std::ranges::count(value->users, Op::kReturn, &Node::op) > 0;
}

bool LeavesWide(const Value* statistic) {
  return IsStoredWide(statistic) ||
         WalkUsers(statistic, kMostStatisticSteps, [&](const Node& node) {
           if (node.op == Op::kReturn ||
               node.result()->type.elements() > statistic->type.elements())
             return Visit::kStop;
           return IsStoredWide(node.result()) ? Visit::kFound : Visit::kFollow;
         }).found != nullptr;
}

bool HasWideStatistic(const Value* value) {
  return WalkUsers(value, kMostStatisticSteps, [](const Node& node) {
           if (IsReduce(node.op) || node.role == Role::kSquaredDeviations)
             return LeavesWide(node.result()) ? Visit::kFound : Visit::kStop;
           // A bucket masks its padding by a Where.
           return FollowIf(IsView(node.op) || node.op == Op::kConvert || node.op == Op::kPad ||
                           node.op == Op::kWhere || node.op == Op::kExp);
         }).found != nullptr;
}

bool NeedsRounding(const Value* output) {
  const Value* source = BeforeViews(output);
  return IsHalf(source->dtype()) && !source->producer->operands.empty() &&
         source->producer->op != Op::kCast && HasWideStatistic(source);
}

void RoundForAllReaders(Graph& body, Value* value) {
  const Node& producer = *value->producer;
  Node& cast = body.Insert(*std::next(producer.position), Op::kCast, {value}, {}, {value->type},
                           producer.origins);
  Graph::ReplaceUses(value, cast.result());
  Graph::SetOperand(cast, 0, value);
}

}  // namespace

void TakeStatisticsAsStored(Graph& graph) {
  for (Node& node : graph.nodes()) {
    if (node.op != Op::kFusion || std::ranges::none_of(node.body()->outputs(), NeedsRounding))
      continue;
    Graph body = node.body()->Copy();
    for (Value* output : body.outputs()) {
      if (NeedsRounding(output)) RoundForAllReaders(body, BeforeViews(output));
    }
    std::get<attr::Fusion>(node.attributes).body = std::make_shared<Graph>(std::move(body));
  }
}

}  // namespace opf
