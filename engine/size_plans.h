// The plans for `--dim NAME=LEAST:TYPICAL:MOST`, compiled on all cores before a run needs them. The
// contexts of an engine share them. A model whose shapes depend on data gets none.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/buckets/buckets.h"
#include "engine/pipelines.h"
#include "runtime/cache/artifacts.h"

namespace opf {

struct SizePlan {
  std::shared_ptr<const Bucket> bucket;  // Null if it is for one shape.
  Plan plan;
  bool is_tuned = false;
};

// Untuned, on all cores, by their keys.
std::map<std::string, SizePlan> PlanBuckets(
    const std::vector<std::shared_ptr<const Bucket>>& buckets, Options options,
    const DeviceDescription& device);

class SizePlans {
 public:
  // The buckets cover all ranges together. For sizes that have no bucket, each range is taken
  // alone, with the others at their typical sizes: every size if that is quick, else some from all
  // over it, whose kernels then serve those between.
  SizePlans(const SourceModel& model, Options options, const DeviceDescription& device,
            Buckets& buckets, ArtifactStore& artifacts);

  // Those that loading its plans needs.
  std::vector<const KernelCall*> Kernels() const;
  // Those of buckets and those that are tuned, the longest run first.
  const std::vector<const SizePlan*>& to_load() const { return to_load_; }

  // Null if the caller must compile it.
  const SizePlan* Find(const Bucket& bucket) const { return Known(bucket.key()); }
  const SizePlan* Find(const SourceModel& model, const Bindings& bindings) const;
  int64_t size() const { return std::ssize(plans_); }

 private:
  const SizePlan* Known(const std::string& key) const;

  std::map<std::string, SizePlan> plans_;
  std::vector<const SizePlan*> to_load_;
};

}  // namespace opf
