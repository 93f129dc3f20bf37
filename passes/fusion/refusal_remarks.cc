#include "passes/fusion/refusal_remarks.h"

#include <algorithm>

#include "ir/graph/walk.h"

namespace opf {
namespace {

// The node that computes a value, behind the rounding that its reader has asked for.
const Node& WorkerBefore(const Value* value, bool is_in_body = false) {
  const Node& node = *value->producer;
  if (node.op == Op::kFusion && node.results.size() == 1)
    return WorkerBefore(node.body()->outputs()[0], true);
  const bool passes_on = node.op == Op::kConvert || (is_in_body && IsView(node.op));
  return passes_on && !node.operands[0]->producer->operands.empty()
             ? WorkerBefore(node.operands[0], is_in_body)
             : node;
}

// In a fusion, those of the first node that computes with a value.
Origins OriginsOfReader(const Value* value, const Node& reader) {
  if (reader.op != Op::kFusion) return reader.origins;
  const auto operand = std::ranges::find(reader.operands, value) - reader.operands.begin();
  const Node* node = reader.body()->inputs()[operand]->producer;
  while ((node->op == Op::kInput || node->op == Op::kConvert || IsView(node->op)) &&
         !node->result()->users.empty()) {
    node = node->result()->users[0];
  }
  return node->origins.empty() ? reader.origins : node->origins;
}

}  // namespace

void RecordRefusals(Clusters& clusters, const ExplainRefusal& explain, PassContext& context) {
  for (const Cluster* consumer : clusters.InOrder()) {
    if (consumer->kind == Cluster::Kind::kAlias) continue;
    std::vector<const Cluster*> recorded = {nullptr, consumer};
    const auto record = [&](const Node& reader, const Value* operand) {
      const Value* value = operand;
      const Cluster* producer = clusters.Of(value->producer);
      if (producer != nullptr && producer->kind == Cluster::Kind::kAlias) {
        value = BeforeReshapes(value);
        producer = clusters.Of(value->producer);
      }
      if (std::ranges::count(recorded, producer) > 0 || producer->from_constants) return;
      // It has said itself why its epilogue ends.
      if (producer->kind == Cluster::Kind::kClosed && consumer->kind == Cluster::Kind::kOpen &&
          !consumer->has_anchor()) {
        return;
      }
      recorded.push_back(producer);
      Origins origins = OriginsOfReader(operand, reader);
      Merge(origins, WorkerBefore(value).origins);
      Refusal refusal = explain(*producer, *consumer);
      context.remarks.push_back({Remark::Kind::kRefused, std::string(kFuseRule), std::move(origins),
                                 std::move(refusal.reason), std::move(refusal.advice)});
    };
    for (const Node* node : consumer->nodes) {
      for (const Value* operand : node->operands) record(*node, operand);
    }
  }
}

}  // namespace opf
