// The plans for `--dim NAME=LEAST:TYPICAL:MOST`, compiled on all cores before a run needs them. The
// contexts of an engine share them. A model whose shapes depend on data gets none.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "engine/buckets/buckets.h"
#include "engine/pipelines.h"
#include "runtime/cache/artifacts.h"

namespace opf {

class SizePlans {
 public:
  // About as many as all cores plan in five seconds.
  static int64_t MostPlansFor(const SourceModel& model, const Options& options,
                              ArtifactStore& artifacts);

  // The buckets cover all ranges together. For sizes that have no bucket, each range is taken
  // alone, with the others at their typical sizes: every size if that is quick, else some from all
  // over it, whose kernels then serve those between.
  SizePlans(const SourceModel& model, Options options, const DeviceDescription& device,
            Buckets& buckets, int64_t most_plans);

  // Of all its plans.
  std::vector<const KernelCall*> Kernels() const;
  // The longest run first.
  const std::vector<std::shared_ptr<const Bucket>>& buckets() const { return buckets_; }

  // Nothing if the caller must compile it.
  std::optional<Plan> Find(const Bucket& bucket) const;
  std::optional<Plan> Find(const SourceModel& model, const Bindings& bindings) const;
  int64_t size() const { return std::ssize(plans_); }

 private:
  std::optional<Plan> Known(const std::string& key) const;

  std::vector<std::shared_ptr<const Bucket>> buckets_;
  std::map<std::string, Plan> plans_;
};

}  // namespace opf
