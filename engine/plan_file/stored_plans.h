// Compiled plans as artifacts, so that loading a plan file runs none of the compiler's passes.
#pragma once

#include <optional>
#include <string>

#include "engine/options.h"
#include "ir/plan/plan.h"
#include "runtime/cache/artifacts.h"

namespace opf {

// Threads may share one. A `key` says which shapes a plan is for.
class StoredPlans {
 public:
  StoredPlans(const SourceModel& model, const Options& options, const DeviceDescription& device,
              ArtifactStore& artifacts);

  std::optional<Plan> Find(const std::string& key, bool is_tuned) const;
  // It does nothing unless a plan file is being written. It leaves out a plan with loops, with
  // calls of cuDNN, whose version decides them, or with large weights that the model lacks.
  void Keep(const std::string& key, bool is_tuned, const Plan& plan) const;

 private:
  const SourceModel& model_;
  ArtifactStore& artifacts_;
  std::string prefix_;  // Empty if runs or reports need the compiler's graphs.
};

}  // namespace opf
