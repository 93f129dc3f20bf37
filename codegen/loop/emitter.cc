#include "codegen/emitters.h"
#include "codegen/loop/kernels.h"

namespace opf {
namespace {

class LoopEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kLoop; }
  bool StoresWithGaps() const override { return true; }
  bool ReadsWithGaps() const override { return true; }

  OrRefusal<Cost> Weigh(const Region& region, const Node* /*anchor*/,
                        const PassOptions& options) const override {
    return CostOf(ScheduleLoop(region, options.device));
  }

  std::vector<Call> Emit(const Region& region, const Node* /*anchor*/,
                         const PassOptions& options) const override {
    const LoopSchedule schedule = *ScheduleLoop(region, options.device);
    return AsCalls((schedule.transposed ? EmitTransposed : EmitVectors)(region, schedule, options));
  }
};

}  // namespace

const Emitter& TheLoopEmitter() {
  static const LoopEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
