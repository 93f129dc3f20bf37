#include "compiler/range_plans.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "compiler/inputs.h"
#include "ir/error.h"
#include "ir/parallel.h"
#include "runtime/progress.h"

namespace opf {
namespace {

std::set<int64_t> SizesIn(const DimRange& range, int64_t most_plans) {
  const bool takes_all = range.most - range.least < most_plans;
  std::set<int64_t> sizes;
  for (int64_t size = range.least; size < range.most;
       size += takes_all ? 1 : std::clamp<int64_t>(size / 2, 1, range.most - size)) {
    sizes.insert({size, size + 1});
  }
  return sizes;
}

}  // namespace

std::string ShapesKey(const SourceModel& model, const Bindings& bindings) {
  std::string key = absl::StrJoin(BindInputTypes(model, bindings), " ");
  for (const auto& [name, value] : bindings.values) absl::StrAppend(&key, " ", name);
  return key;
}

RangePlans CompileForRanges(const SourceModel& model, const Options& options,
                            const Backend& backend) {
  if (options.ranges.empty() || backend.gpu() == nullptr) return {};
  const Bindings typical = BindInputs(model, options, MatchPorts(model.inputs(), {}, "input"));
  if (!std::ranges::all_of(BindInputTypes(model, typical), &Type::is_static) ||
      Import(model, typical).depends_on_data) {
    return {};
  }
  // A plan takes about 20 us for each node. A plan file has kernels for the sizes that its own
  // machine took, however many cores this one has.
  const int64_t most_plans = backend.gpu()->artifacts().Recall(
      "most plans of a range",
      std::min<int64_t>(2048, 250'000 * CountCores() / (std::ssize(model.nodes()) + 1)));
  std::vector<Bindings> all;
  for (const auto& [name, range] : options.ranges) {
    for (const int64_t size : SizesIn(range, most_plans))
      all.emplace_back(typical).dims[name] = size;
  }
  Options untuned = options;
  untuned.tune = false;
  std::vector<std::optional<Plan>> compiled(all.size());
  {
    Progress progress(options.progress, "planning sizes", std::ssize(all));
    ParallelFor(CountCores(), [&](int64_t core) {
      const CompileMemory memory;
      for (int64_t i = core; i < std::ssize(all); i += CountCores(), progress.Advance()) {
        try {
          compiled[i] =
              Compile(Import(model, all[i]).graph, untuned, backend.target(), memory).plan;
        } catch (const Error& error) {
          // A size that the model cannot take is an error only in a run that has it.
          if (error.code() == ErrorCode::kInternal) throw;
        }
      }
    });
  }
  RangePlans plans;
  std::vector<const KernelCall*> kernels;
  for (size_t i = 0; i < all.size(); ++i) {
    std::optional<Plan>& plan = compiled[i];
    if (!plan) continue;
    const auto entry = plans.emplace(ShapesKey(model, all[i]), std::move(*plan)).first;
    std::ranges::copy(entry->second.first_kernels(), std::back_inserter(kernels));
  }
  backend.gpu()->kernels().Load(kernels);
  return plans;
}

}  // namespace opf
