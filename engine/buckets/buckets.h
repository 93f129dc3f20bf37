// Finds the bucket of a run from its inputs' shapes. The contexts of an engine share them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/buckets/bucket_tree.h"
#include "engine/inputs/inputs.h"

namespace opf {

inline constexpr int64_t kMostPlansOfRanges = 2048;
// Sizes below this change what broadcasts and what is empty, so an input's are never symbols.
inline constexpr int64_t kLeastFreeSize = 2;

struct BucketedRun {
  std::shared_ptr<const Bucket> bucket;
  RunSizes sizes;
};

// For inputs of these types. Those with a default are left out.
std::vector<TensorView> ViewsWithoutData(const SourceModel& model, const std::vector<Type>& types);

class Buckets {
 public:
  // The model must outlive it.
  Buckets(const SourceModel& model, Options options, const DeviceDescription& device,
          bool is_cpu = false);

  // One view for each input, of which only the sizes count. Nothing if these shapes need a plan of
  // their own, which is also how wrong ones get their error.
  std::optional<BucketedRun> Find(const std::vector<TensorView>& inputs);

  // How to import the model for these inputs, with their sizes as symbols or else as they are.
  struct Start {
    std::string key;
    Bindings bindings;
    SizeValues free;
  };
  // Nothing if the options forbid padding, or if the shapes are wrong.
  std::optional<Start> StartFor(const std::vector<TensorView>& inputs, bool keeps_sizes) const;
  const WorkRates& rates() const { return rates_; }
  // A run failed in its bucket and not with exact sizes. Later ones get buckets with no guess.
  void StopGuessing();

  // What covers the ranges of the options, or its first `most`.
  struct Cover {
    std::vector<std::shared_ptr<const Bucket>> buckets;
    std::vector<SizeValues> single_shapes;  // Of the sizes that have ranges.
  };
  Cover CoverRanges(int64_t most);
  // `needed`, and up to `most` in all, from between the sizes that runs have had. It gives each
  // once, and nothing if `needed` has had its turn. There are none where ranges were given.
  std::vector<std::shared_ptr<const Bucket>> TakeUnplanned(const Bucket& needed, int64_t most);

 private:
  // Each size of the inputs as a constant, itself, or a formula of others.
  using Naming = std::map<std::string, Dim>;
  struct Located {
    const BucketTree::Leaf* leaf = nullptr;
    SizeValues free;
  };

  void RefineWithinRanges();
  std::optional<SizeValues> ReadSizes(const std::vector<TensorView>& inputs) const;
  Naming NameAsDeclared(const SizeValues& sizes, const std::vector<TensorView>& inputs) const;
  Bindings BindingsOf(const Naming& naming, const std::vector<TensorView>& inputs) const;
  BucketTree* TreeFor(const Naming& naming, const std::vector<TensorView>& inputs);
  Located Locate(const std::vector<TensorView>& inputs);
  // These add what covers the sizes, or the ranges from `range` on. They give the highest size of
  // each range up to which all of that still serves.
  SizeValues CoverSizes(const SizeValues& sizes, Cover& cover);
  SizeValues Sweep(std::map<std::string, DimRange>::const_iterator range, SizeValues& sizes,
                   Cover& cover, int64_t& visits);

  const SourceModel& model_;
  Options options_;
  WorkRates rates_;
  std::vector<Type> declared_;  // With what the options fix.
  // For each input, whether it is declared as the one before it is, as a decoder's caches are.
  std::vector<bool> is_like_previous_;
  std::map<std::string, Dim> formulas_;
  bool may_pad_;
  bool is_enabled_;
  bool guesses_full_caches_;             // See Bindings.
  double time_ratio_ = kUsualTimeRatio;  // See BucketTree::Find.
  ForkSafeMutex mutex_;
  std::set<const Bucket*> taken_;
  std::map<std::string, std::optional<BucketTree>> trees_;
};

}  // namespace opf
