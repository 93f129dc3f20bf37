#include "codegen/emitters.h"
#include "codegen/row/schedule.h"

namespace opf {
namespace {

class RowEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kRow; }
  bool StoresWithGaps() const override { return true; }
  bool ReadsWithGaps() const override { return true; }

  OrRefusal<Cost> Weigh(const Region& region, const Node* /*anchor*/,
                        const PassOptions& options) const override {
    return CostOf(ScheduleRows(region, options.device));
  }

  std::vector<Call> Emit(const Region& region, const Node* /*anchor*/,
                         const PassOptions& options) const override {
    return AsCalls(EmitRows(region, *ScheduleRows(region, options.device), options));
  }
};

}  // namespace

const Emitter& TheRowEmitter() {
  static const RowEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
