#include "engine/size_plans.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "engine/inputs/inputs.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace opf {
namespace {

using DimSizes = std::map<std::string, int64_t>;

std::set<int64_t> SizesIn(const DimRange& range, int64_t most_plans) {
  const bool takes_all = range.most - range.least < most_plans;
  std::set<int64_t> sizes;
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

// Of the named dimensions. Empty if those do not give every input's shape.
DimSizes SizesOfDims(const SourceModel& model, const Bindings& bindings) {
  const std::vector<Type> types = BindInputTypes(model, bindings);
  DimSizes sizes;
  for (size_t i = 0; i < types.size(); ++i) {
    const Type& declared = model.inputs()[i].type;
    if (!declared.has_shape || !types[i].is_static()) return {};
    for (int axis = 0; axis < declared.rank(); ++axis) {
      if (const std::string* name = declared.shape[axis].symbol())
        sizes[*name] = types[i].shape[axis].constant();
    }
  }
  return sizes;
}

std::optional<std::string> SoleChange(const DimSizes& before, const DimSizes& now) {
  std::vector<DimSizes::value_type> changed;
  std::ranges::set_difference(now, before, std::back_inserter(changed));
  if (before.empty() || changed.size() != 1) return std::nullopt;
  return changed[0].first;
}

}  // namespace

SizePlans::SizePlans(std::shared_ptr<const SourceModel> model, Options options,
                     DeviceDescription device, const Bindings& first, Limits limits)
    : model_(std::move(model)),
      options_(std::move(options)),
      device_(std::move(device)),
      limits_(limits),
      last_sizes_(SizesOfDims(*model_, first)) {
  options_.tune = false;
}

SizePlans::Limits SizePlans::LimitsFor(const SourceModel& model, const Options& options,
                                       ArtifactStore& artifacts) {
  // A plan takes about 20 us for each node.
  const auto here =
      std::min<int64_t>(2048, 250'000 * CountCores() / (std::ssize(model.nodes()) + 1));
  // A plan file has kernels for the sizes that its own machine took, however many cores this has.
  return {options.ranges.empty() ? here : artifacts.Recall("most plans of a range", here)};
}

std::vector<const KernelCall*> SizePlans::PlanRanges() {
  if (options_.ranges.empty()) return {};
  const Bindings typical = BindInputs(*model_, options_, MatchPorts(model_->inputs(), {}, "input"));
  if (!std::ranges::all_of(BindInputTypes(*model_, typical), &Type::is_static) ||
      Import(*model_, typical).depends_on_data) {
    return {};
  }
  std::vector<Bindings> all;
  for (const auto& [name, range] : options_.ranges) {
    for (const int64_t size : SizesIn(range, limits_.plans))
      all.emplace_back(typical).dims[name] = size;
  }
  std::vector<const KernelCall*> kernels;
  for (const Plan* plan : Add(all, /*are_guesses=*/false))
    std::ranges::copy(plan->first_kernels(), std::back_inserter(kernels));
  return kernels;
}

std::optional<Plan> SizePlans::Find(const Bindings& bindings) {
  const Bindings wanted{.dims = SizesOfDims(*model_, bindings), .values = bindings.values};
  std::vector<Bindings> all;
  {
    const std::scoped_lock lock(mutex_);
    const auto dim = SoleChange(std::exchange(last_sizes_, wanted.dims), wanted.dims);
    if (dim && !depends_on_data_ && bytes_ < limits_.bytes &&
        !plans_.contains(ShapesKey(*model_, bindings)))
      all = Around(wanted, *dim);
  }
  Add(all, /*are_guesses=*/true);
  return Known(bindings);
}

int64_t SizePlans::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(plans_);
}

std::vector<Bindings> SizePlans::Around(const Bindings& wanted, const std::string& dim) const {
  // More threads would keep the run waiting for longer.
  constexpr int64_t kMostAtOnce = 8;
  const int64_t most = std::min({CountCores(), kMostAtOnce, limits_.plans - std::ssize(plans_)});
  const int64_t size = wanted.dims.at(dim);
  const auto range = options_.ranges.find(dim);
  std::vector<Bindings> all;
  // The size itself, one more, one less, two more, and so on.
  for (int64_t nth = 0; nth < 4 * most && std::ssize(all) < most; ++nth) {
    Bindings near = wanted;
    const int64_t other = near.dims[dim] = size + (nth % 2 == 1 ? (nth + 1) / 2 : -nth / 2);
    const bool is_allowed = range == options_.ranges.end()
                                ? other > 0
                                : other >= range->second.least && other <= range->second.most;
    try {
      if (is_allowed && !plans_.contains(ShapesKey(*model_, near))) all.push_back(std::move(near));
    } catch (const Error&) {
      return {};  // An input's default value has this dimension.
    }
  }
  return all;
}

std::vector<const Plan*> SizePlans::Add(const std::vector<Bindings>& all, bool are_guesses) {
  std::vector<std::optional<Plan>> compiled(all.size());
  std::atomic<bool> depends_on_data = false;
  std::atomic<bool> has_failed = false;
  Progress progress(options_.progress && !are_guesses, "planning sizes", std::ssize(all));
  const int64_t cores = std::min(CountCores(), std::ssize(all));
  ParallelFor(cores, [&](int64_t core) {
    const CompileMemory memory;
    absl::Cleanup stop_the_others = [&] { has_failed = true; };
    for (int64_t i = core; i < std::ssize(all) && !has_failed; i += cores, progress.Advance()) {
      try {
        Imported imported = Import(*model_, all[i]);
        if (imported.depends_on_data) depends_on_data = true;
        if (!imported.depends_on_data)
          compiled[i] = Compile(std::move(imported.graph), options_, device_, memory).plan;
      } catch (const Error& error) {
        // A size that the model cannot take is an error only in a run that has it.
        if (error.code() == ErrorCode::kInternal && !are_guesses) throw;
      }
    }
    std::move(stop_the_others).Cancel();
  });
  const std::scoped_lock lock(mutex_);
  depends_on_data_ |= depends_on_data;
  std::vector<const Plan*> added;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto entry = plans_.emplace(ShapesKey(*model_, all[i]), std::move(compiled[i])).first;
    if (const std::optional<Plan>& plan = entry->second) added.push_back(&*plan);
  }
  for (const Plan* plan : added) CountBytes(*plan);
  return added;
}

// Folding makes some constants anew for each plan. Those of the first are mostly the model's own.
void SizePlans::CountBytes(const Plan& plan) {
  constexpr int64_t kBytesOfLaunch = 2 << 10;
  const bool is_first = bytes_ == 0;
  bytes_ += kBytesOfLaunch * (1 + std::ssize(plan.launches()) + std::ssize(plan.preparation));
  for (const Buffer& buffer : plan.buffers) {
    const bool is_new =
        buffer.constant.has_value() && constants_.insert(buffer.constant.data()).second;
    if (is_new && !is_first) bytes_ += buffer.bytes;
  }
}

std::optional<Plan> SizePlans::Known(const Bindings& bindings) const {
  const std::scoped_lock lock(mutex_);
  const auto found = plans_.find(ShapesKey(*model_, bindings));
  return found == plans_.end() ? std::nullopt : found->second;
}

}  // namespace opf
