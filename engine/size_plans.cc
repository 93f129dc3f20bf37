#include "engine/size_plans.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "runtime/repack.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace opf {
namespace {

// Graphs by the keys of their plans. Nothing for sizes that need the run's data, or cannot be
// padded.
using GraphMakers = std::map<std::string, std::function<std::optional<Graph>()>>;

std::set<int64_t> SizesIn(const DimRange& range, int64_t most_plans) {
  const bool takes_all = range.most - range.least < most_plans;
  std::set<int64_t> sizes = {range.most};
  for (int64_t size = range.least; size < range.most;
       size += takes_all ? 1 : std::clamp<int64_t>(size / 2, 1, range.most - size)) {
    sizes.insert({size, size + 1});
  }
  return sizes;
}

std::string ShapesKey(const SourceModel& model, const Bindings& bindings) {
  std::string key = absl::StrJoin(BindInputTypes(model, bindings), " ");
  for (const auto& [name, value] : bindings.values) absl::StrAppend(&key, " ", name);
  return key;
}

std::map<std::string, Plan> CompileAll(const GraphMakers& makers, const Options& options,
                                       const DeviceDescription& device) {
  const std::vector<GraphMakers::value_type> all(makers.begin(), makers.end());
  std::vector<std::optional<Plan>> compiled(all.size());
  std::atomic<bool> has_failed = false;
  Progress progress(options.progress, "planning sizes", std::ssize(all));
  const int64_t cores = std::min(CountCores(), std::ssize(all));
  ParallelFor(cores, [&](int64_t core) {
    const CompileMemory memory;
    absl::Cleanup stop_the_others = [&] { has_failed = true; };
    for (int64_t i = core; i < std::ssize(all) && !has_failed; i += cores, progress.Advance()) {
      try {
        if (std::optional<Graph> graph = all[i].second())
          compiled[i] = Compile(std::move(*graph), options, device, memory).plan;
      } catch (const Error& error) {
        // A size that the model cannot take is an error only in a run that has it.
        if (error.code() == ErrorCode::kInternal) throw;
      }
    }
    std::move(stop_the_others).Cancel();
  });
  std::map<std::string, Plan> plans;
  for (size_t i = 0; i < all.size(); ++i) {
    if (compiled[i]) plans.emplace(all[i].first, std::move(*compiled[i]));
  }
  return plans;
}

}  // namespace

int64_t SizePlans::MostPlansFor(const SourceModel& model, const Options& options,
                                ArtifactStore& artifacts) {
  // A plan takes about 20 us for each node.
  const auto here =
      std::min(kMostPlansOfRanges, 250'000 * CountCores() / (std::ssize(model.nodes()) + 1));
  // A plan file has kernels for the sizes that its own machine took, however many cores this has.
  return options.ranges.empty() ? here : artifacts.Recall("most plans of a range", here);
}

SizePlans::SizePlans(const SourceModel& model, Options options, const DeviceDescription& device,
                     Buckets& buckets, int64_t most_plans) {
  if (options.ranges.empty()) return;
  options.tune = false;
  const Bindings typical = BindInputs(model, options, MatchPorts(model.inputs(), {}, "input"));
  if (!std::ranges::all_of(BindInputTypes(model, typical), &Type::is_static) ||
      Import(model, typical).depends_on_data) {
    return;
  }
  Buckets::Cover cover = buckets.CoverRanges(most_plans);
  GraphMakers makers;
  for (const auto& bucket : cover.buckets) {
    makers[bucket->key()] = [bucket] {
      return bucket->CanPad() ? std::optional(bucket->PaddedGraph()) : std::nullopt;
    };
  }
  plans_ = CompileAll(std::exchange(makers, {}), options, device);
  std::ranges::copy_if(cover.buckets, std::back_inserter(buckets_),
                       [&](const auto& bucket) { return plans_.contains(bucket->key()); });
  std::ranges::stable_sort(buckets_, std::greater<>(), [](const auto& bucket) {
    return bucket->model().RunUs(bucket->box().high);
  });

  for (const auto& [name, range] : options.ranges) {
    for (const int64_t size : SizesIn(range, most_plans))
      cover.single_shapes.push_back({{name, size}});
  }
  for (const SizeValues& sizes : cover.single_shapes) {
    Bindings bindings = typical;
    for (const auto& [name, size] : sizes) bindings.dims[name] = size;
    try {
      if (buckets.Find(ViewsWithoutData(model, BindInputTypes(model, bindings)))) continue;
      makers[ShapesKey(model, bindings)] = [&model, bindings] {
        Imported imported = Import(model, bindings);
        return imported.depends_on_data ? std::nullopt : std::optional(std::move(imported.graph));
      };
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kInternal) throw;
    }
  }
  plans_.merge(CompileAll(makers, options, device));
}

std::vector<const KernelCall*> SizePlans::Kernels() const {
  std::vector<const KernelCall*> kernels;
  if (!buckets_.empty()) kernels.push_back(&RepackKernel());
  for (const auto& [key, plan] : plans_)
    std::ranges::copy(plan.first_kernels(), std::back_inserter(kernels));
  return kernels;
}

std::optional<Plan> SizePlans::Find(const Bucket& bucket) const { return Known(bucket.key()); }

std::optional<Plan> SizePlans::Find(const SourceModel& model, const Bindings& bindings) const {
  return plans_.empty() ? std::nullopt : Known(ShapesKey(model, bindings));
}

std::optional<Plan> SizePlans::Known(const std::string& key) const {
  const auto found = plans_.find(key);
  return found == plans_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace opf
