#include "engine/size_plans.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "engine/plan_file/stored_plans.h"
#include "engine/tuning/candidate_budget.h"
#include "runtime/rematerialize.h"
#include "runtime/repack.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace opf {
namespace {

// Tuning a plan takes about a twentieth of a second.
constexpr size_t kMostTunedPlans = 320;
// Sixteen cores compile about so many in 25 seconds.
constexpr size_t kMostKernelsOfRanges = 640;

struct PlanRequest {
  std::string key;
  std::shared_ptr<const Bucket> bucket;
  // Nothing for sizes that need the run's data, or cannot be padded.
  std::function<std::optional<Graph>()> graph;
};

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

std::optional<SizePlan> FindOrCompile(const PlanRequest& request, const Options& options,
                                      const DeviceDescription& device, const CompileMemory& memory,
                                      const StoredPlans* stored) try {
  std::optional<Plan> plan =
      stored != nullptr ? stored->Find(request.key, options.tune) : std::nullopt;
  if (!plan) {
    std::optional<Graph> graph = request.graph();
    if (!graph) return std::nullopt;
    plan = RematerializeExpansions(Compile(std::move(*graph), options, device, memory).plan);
    if (stored != nullptr) stored->Keep(request.key, options.tune, *plan);
  }
  return SizePlan{request.bucket, std::move(*plan), options.tune};
} catch (const Error& error) {
  // A size that the model cannot take is an error only in a run that has it.
  if (error.code() == ErrorCode::kInternal) throw;
  return std::nullopt;
}

// The first `tuned` get candidates to choose from.
std::map<std::string, SizePlan> CompileAll(const std::vector<PlanRequest>& requests, size_t tuned,
                                           const Options& options, const DeviceDescription& device,
                                           const StoredPlans* stored) {
  std::vector<std::optional<SizePlan>> compiled(requests.size());
  std::atomic<bool> has_failed = false;
  Progress progress(options.progress, "planning sizes", std::ssize(requests));
  const int64_t cores = std::min(CountCores(), std::ssize(requests));
  ParallelFor(cores, [&](int64_t core) {
    CompileMemory memory;
    Options own = options;
    absl::Cleanup stop_the_others = [&] { has_failed = true; };
    for (size_t i = core; i < requests.size() && !has_failed; i += cores, progress.Advance()) {
      if (own.tune != (i < tuned)) memory = {};
      own.tune = i < tuned;
      compiled[i] = FindOrCompile(requests[i], own, device, memory, stored);
    }
    std::move(stop_the_others).Cancel();
  });
  std::map<std::string, SizePlan> plans;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (compiled[i]) plans.emplace(requests[i].key, std::move(*compiled[i]));
  }
  return plans;
}

// About as many as all cores plan in five seconds.
int64_t MostPlansFor(const SourceModel& model, ArtifactStore& artifacts) {
  // A plan takes about 20 us for each node.
  const auto here =
      std::min(kMostPlansOfRanges, 250'000 * CountCores() / (std::ssize(model.nodes()) + 1));
  // A plan file has the sizes that its own machine took, however many cores this has.
  return artifacts.Recall("most plans of a range", here);
}

std::vector<PlanRequest> RequestBuckets(const std::vector<std::shared_ptr<const Bucket>>& buckets) {
  std::vector<PlanRequest> requests;
  requests.reserve(buckets.size());
  for (const auto& bucket : buckets) {
    requests.push_back({bucket->key(), bucket, [bucket] {
                          return bucket->CanPad() ? std::optional(bucket->PaddedGraph())
                                                  : std::nullopt;
                        }});
  }
  return requests;
}

// Of the shapes among `sizes` that no bucket takes.
void RequestSingleShapes(const SourceModel& model, const Bindings& typical,
                         const std::vector<SizeValues>& sizes, Buckets& buckets,
                         std::vector<PlanRequest>& requests) {
  std::set<std::string> keys;
  for (const SizeValues& own : sizes) {
    Bindings bindings = typical;
    for (const auto& [name, size] : own) bindings.dims[name] = size;
    try {
      if (buckets.Find(ViewsWithoutData(model, BindInputTypes(model, bindings)))) continue;
      const std::string key = ShapesKey(model, bindings);
      if (!keys.insert(key).second) continue;
      requests.push_back({key, nullptr, [&model, bindings] {
                            Imported imported = Import(model, bindings);
                            return imported.depends_on_data
                                       ? std::nullopt
                                       : std::optional(std::move(imported.graph));
                          }});
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kInternal) throw;
    }
  }
}

}  // namespace

std::map<std::string, SizePlan> PlanBuckets(
    const std::vector<std::shared_ptr<const Bucket>>& buckets, Options options,
    const DeviceDescription& device) {
  options.passes.takes_sizes = true;
  return CompileAll(RequestBuckets(buckets), 0, options, device, nullptr);
}

SizePlans::SizePlans(const SourceModel& model, Options options, const DeviceDescription& device,
                     Buckets& buckets, ArtifactStore& artifacts) {
  if (options.ranges.empty()) return;
  options.passes.takes_sizes = true;
  const Bindings typical = BindInputs(model, options, MatchPorts(model.inputs(), {}, "input"));
  if (!std::ranges::all_of(BindInputTypes(model, typical), &Type::is_static) ||
      Import(model, typical).depends_on_data) {
    return;
  }
  const int64_t most_plans = MostPlansFor(model, artifacts);
  Buckets::Cover cover = buckets.CoverRanges(most_plans);
  std::vector<PlanRequest> requests = RequestBuckets(cover.buckets);
  ParallelFor(std::ssize(cover.buckets), [&](int64_t i) { cover.buckets[i]->CanPad(); });
  for (const auto& [name, range] : options.ranges) {
    for (const int64_t size : SizesIn(range, most_plans))
      cover.single_shapes.push_back({{name, size}});
  }
  RequestSingleShapes(model, typical, cover.single_shapes, buckets, requests);
  // Beyond the limit, only a few shapes out of many would gain.
  const size_t tuned = requests.size() <= kMostTunedPlans ? requests.size() : cover.buckets.size();
  const StoredPlans stored(model, options, device, artifacts);
  plans_ = CompileAll(requests, options.tune ? std::min(tuned, kMostTunedPlans) : 0, options,
                      device, &stored);
  std::vector<Plan*> all;
  all.reserve(plans_.size());
  for (auto& [key, planned] : plans_) all.push_back(&planned.plan);
  LimitCandidates(all, kMostKernelsOfRanges);
  std::multimap<double, const SizePlan*, std::greater<>> by_time;
  for (const auto& [key, planned] : plans_) {
    if (planned.bucket || planned.is_tuned) by_time.emplace(planned.plan.predicted_us(), &planned);
  }
  std::ranges::copy(std::views::values(by_time), std::back_inserter(to_load_));
}

std::vector<const KernelCall*> SizePlans::Kernels() const {
  std::vector<const KernelCall*> kernels;
  for (const auto& [key, planned] : plans_) {
    if (planned.bucket) kernels.push_back(&RepackKernel());
    std::ranges::copy(planned.plan.first_kernels(), std::back_inserter(kernels));
  }
  return kernels;
}

const SizePlan* SizePlans::Find(const SourceModel& model, const Bindings& bindings) const {
  return plans_.empty() ? nullptr : Known(ShapesKey(model, bindings));
}

const SizePlan* SizePlans::Known(const std::string& key) const {
  const auto found = plans_.find(key);
  return found == plans_.end() ? nullptr : &found->second;
}

}  // namespace opf
