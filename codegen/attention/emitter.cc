#include <algorithm>

#include "codegen/attention/kernel.h"
#include "codegen/emitters.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

class AttentionEmitter final : public EarlyEmitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kAttention; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return node.role == Role::kWeightedValues;
  }

  // Lowering has made those for it.
  std::vector<const Node*> TakePrologue(Graph& /*graph*/, Node& anchor,
                                        const PassOptions& /*options*/) const override {
    std::vector<Node*> nodes =
        WalkProducers(anchor.result(), INT32_MAX, [&](const Node& node) {
          return FollowIf(node.role >= Role::kInAttention &&
                          (&node == &anchor || node.role != Role::kWeightedValues));
        }).followed;
    std::ranges::sort(nodes, {}, &Node::id);
    return {nodes.begin(), nodes.end() - 1};
  }

  EpilogueWeigher WeighEpilogues(const Node& /*anchor*/,
                                 const PassOptions& options) const override {
    return [&options](const Region& region) -> OrRefusal<double> {
      const OrRefusal<AttentionSchedule> schedule = ScheduleAttention(region, options);
      if (!schedule) return schedule.refusal();
      return options.device.MemoryUs(region.outputs[0]->type.bytes());
    };
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* /*anchor*/,
                        const PassOptions& options) const override {
    return CostOf(ScheduleAttention(region, options));
  }

  std::vector<Call> Emit(const Region& region, const Node* /*anchor*/,
                         const PassOptions& options) const override {
    return AsCalls(EmitAttention(region, *ScheduleAttention(region, options), options));
  }

  Refusal RefusePrologue() const override {
    return {Refusal::Kind::kOperand, "attention reads its operands from memory"};
  }
  Refusal RefuseEpilogue() const override {
    return {Refusal::Kind::kEpilogue, "attention only permutes its result as it stores it"};
  }
};

}  // namespace

const EarlyEmitter& TheAttentionEmitter() {
  static const AttentionEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
