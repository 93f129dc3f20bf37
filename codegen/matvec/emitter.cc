#include "codegen/emitters.h"
#include "codegen/matvec/schedule.h"

namespace opf {
namespace {

class MatVecEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kMatVec; }
  bool StoresWithGaps() const override { return true; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return node.role == Role::kMatVec;
  }
  // Weights that must move do so once, when the plan loads.
  int ReadableViews(const Node& /*matvec*/, int operand,
                    const PassOptions& /*options*/) const override {
    constexpr int kMostViews = 8;
    return operand == 0 ? kMostViews : 0;
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    return CostOf(ScheduleMatVec(region, *anchor, options.device));
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    return AsCalls(EmitMatVec(region, *ScheduleMatVec(region, *anchor, options.device), options));
  }

  Refusal RefusePrologue() const override {
    return {Refusal::Kind::kOperand, "each of its dot products needs the whole input"};
  }
};

}  // namespace

const Emitter& TheMatVecEmitter() {
  static const MatVecEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
