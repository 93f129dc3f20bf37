#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/emitters.h"
#include "codegen/indexing/kernels.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

class IndexingEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kIndexing; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return Info(node.op).kind == OpKind::kIndexing;
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    if (region.nodes.front() != anchor) return RefusePrologue();
    if (region.nodes.back() != anchor) return RefuseEpilogue();
    const DeviceDescription& device = options.device;
    SizeArguments literals;
    const IndexingKernel kernel = PlanIndexingKernel(region, literals);
    Cost cost =
        KernelCost(region, kernel.instructions, static_cast<double>(kernel.call.blocks), device);
    cost.time_us =
        std::max(cost.time_us, device.rates().launch_us + device.CyclesToUs(kernel.least_cycles));
    return cost;
  }

  std::vector<Call> Emit(const Region& region, const Node* /*anchor*/,
                         const PassOptions& options) const override {
    KernelWriter writer(region, options);
    IndexingKernel kernel = PlanIndexingKernel(region, writer.sizes());
    return {writer.Finish(std::move(kernel.call), kind(), kernel.body,
                          absl::StrCat("#include \"indexing/", kernel.header, ".cuh\"\n"),
                          kernel.finisher)};
  }
};

}  // namespace

const Emitter& TheIndexingEmitter() {
  static const IndexingEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
