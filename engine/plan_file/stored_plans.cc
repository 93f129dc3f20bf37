#include "engine/plan_file/stored_plans.h"

#include "absl/strings/str_cat.h"
#include "engine/plan_file/plan_encoding.h"
#include "runtime/cuda/nvrtc.h"

namespace opf {

StoredPlans::StoredPlans(const SourceModel& model, const Options& options,
                         const DeviceDescription& device, ArtifactStore& artifacts)
    : model_(model), artifacts_(artifacts) {
  if (options.passes.precision == Precision::kFp16 || options.on_compiled || options.after_pass)
    return;
  const std::string build = absl::StrCat(OPFUSE_VERSION, " ", kPlanEncoding, " ",
                                         device.multiprocessors, KernelKey("", device.capability));
  prefix_ = absl::StrCat("plan ", ContentName(build), " ", ContentName(artifacts.settings()), " ");
}

std::optional<Plan> StoredPlans::Find(const std::string& key, bool is_tuned) const {
  if (prefix_.empty()) return std::nullopt;
  const auto bytes = artifacts_.FindPlanPart(absl::StrCat(prefix_, is_tuned, key));
  if (bytes == nullptr) return std::nullopt;
  artifacts_.CountStoredPlan();
  return DecodePlan(*bytes, model_,
                    [&](const std::string& name) { return artifacts_.FindPlanPart(name); });
}

void StoredPlans::Keep(const std::string& key, bool is_tuned, const Plan& plan) const {
  if (prefix_.empty() || !artifacts_.is_recording()) return;
  const std::optional<EncodedPlan> encoded = EncodePlan(plan, model_);
  if (!encoded) return;
  for (const auto& [name, bytes] : encoded->parts) artifacts_.KeepPlanPart(name, bytes);
  artifacts_.KeepPlanPart(absl::StrCat(prefix_, is_tuned, key), encoded->bytes);
}

}  // namespace opf
