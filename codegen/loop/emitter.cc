#include "codegen/depthwise/schedule.h"
#include "codegen/emitters.h"
#include "codegen/loop/kernels.h"

namespace opf {
namespace {

// With many taps, loading the pixels once for a block beats each thread loading its own.
void AddStagedDepthwise(const Region& region, const PassOptions& options,
                        std::vector<KernelCall>& candidates) {
  constexpr int64_t kLeastTaps = 16;
  constexpr int64_t kPreferredTaps = 36;
  constexpr size_t kMostOfEachKind = 3;
  const Node* depthwise = FindDepthwise(region);
  const int64_t taps = depthwise == nullptr ? 0 : Product(ConvShape::Of(*depthwise).kernel);
  const bool is_preferred = taps >= kPreferredTaps;
  if (taps < kLeastTaps || (!is_preferred && candidates.size() == 1)) return;
  const OrRefusal<DepthwiseSchedule> staged = ScheduleDepthwise(region, options);
  if (!staged) return;
  candidates.resize(is_preferred ? std::min<size_t>(candidates.size() - 1, 1)
                                 : std::min(candidates.size(), kMostOfEachKind));
  const std::vector<KernelCall> calls = EmitDepthwise(region, *staged, EmitterKind::kLoop, options);
  candidates.insert(is_preferred ? candidates.begin() : candidates.end(), calls.begin(),
                    calls.end());
}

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
    std::vector<KernelCall> candidates =
        (schedule.transposed ? EmitTransposed : EmitVectors)(region, schedule, options);
    if (!schedule.transposed && options.device.architecture().has_mma)
      AddStagedDepthwise(region, options, candidates);
    return AsCalls(candidates);
  }
};

}  // namespace

const Emitter& TheLoopEmitter() {
  static const LoopEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
