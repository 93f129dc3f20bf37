// Plans that are compiled before a run needs them, on all cores. The contexts of an engine share
// them. A model whose shapes depend on data gets none.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "engine/pipelines.h"
#include "runtime/cache/artifacts.h"

namespace opf {

class SizePlans {
 public:
  // No more sizes are guessed once either is reached.
  struct Limits {
    int64_t plans;
    int64_t bytes = int64_t{512} << 20;  // Of host memory, roughly.
  };

  // The model is compiled for `first` already.
  SizePlans(std::shared_ptr<const SourceModel> model, Options options, DeviceDescription device,
            const Bindings& first, Limits limits);

  // About as many as all cores plan in five seconds.
  static Limits LimitsFor(const SourceModel& model, const Options& options,
                          ArtifactStore& artifacts);

  // For `--dim NAME=LEAST:TYPICAL:MOST`. Each range is taken alone, with the others at their
  // typical sizes: every size if that is quick, else some from all over it, whose kernels then
  // serve those between. Returns the kernels of these plans.
  std::vector<const KernelCall*> PlanRanges();

  // Nothing if the caller must compile it. Where one dimension has changed since the last call,
  // its size is planned here, and meanwhile the nearest new sizes are on the other cores.
  std::optional<Plan> Find(const Bindings& bindings);

  int64_t size() const;

 private:
  std::vector<Bindings> Around(const Bindings& wanted, const std::string& dim) const;
  std::vector<const Plan*> Add(const std::vector<Bindings>& all, bool are_guesses);
  void CountBytes(const Plan& plan);
  std::optional<Plan> Known(const Bindings& bindings) const;

  std::shared_ptr<const SourceModel> model_;
  Options options_;
  DeviceDescription device_;
  Limits limits_;
  mutable std::mutex mutex_;
  // By the inputs' types. Nothing for sizes that the model cannot take.
  std::map<std::string, std::optional<Plan>> plans_;
  std::map<std::string, int64_t> last_sizes_;
  bool depends_on_data_ = false;
  absl::flat_hash_set<const void*> constants_;
  int64_t bytes_ = 0;
};

}  // namespace opf
