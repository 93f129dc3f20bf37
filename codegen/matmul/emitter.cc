#include "codegen/depthwise/schedule.h"
#include "codegen/emitters.h"
#include "codegen/matmul/kernel.h"

namespace opf {
namespace {

// Of two in a chain, the anchor is the inner one.
const Node& OuterGemm(const Region& region, const Node& anchor) {
  const Node* outer = &anchor;
  for (const Node* node : region.nodes) {
    if (node->op == Op::kGemm) outer = node;
  }
  return *outer;
}

class GemmEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kGemm; }
  bool StoresWithGaps() const override { return true; }
  bool ReadsWithGaps() const override { return true; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return IsGemm(node.op) || (node.op == Op::kPackedMatMul && node.role != Role::kMatVec);
  }
  bool MayHold(const Node& other_anchor) const override {
    return IsBound(other_anchor.op) || other_anchor.op == Op::kGemm;
  }
  int ReadableViews(const Node& gemm, int operand, const PassOptions& options) const override {
    return GemmReadableViews(gemm, operand, options);
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    if (FindDepthwise(region) != nullptr) return CostOf(ScheduleDepthwise(region, options));
    return CostOf(ScheduleGemm(region, OuterGemm(region, *anchor), options));
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    if (FindDepthwise(region) != nullptr)
      return AsCalls(EmitDepthwise(region, *ScheduleDepthwise(region, options), kind(), options));
    return AsCalls(
        EmitGemm(region, *ScheduleGemm(region, OuterGemm(region, *anchor), options), options));
  }

  Refusal RefusePrologue() const override { return GemmReadsFromMemory(); }
};

}  // namespace

const Emitter& TheGemmEmitter() {
  static const GemmEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
