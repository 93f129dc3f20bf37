#include "engine/buckets/buckets.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "ir/sizes/formula.h"
#include "support/error.h"

namespace opf {
namespace {

bool IsFreeName(const std::string& name, const Dim& dim) {
  return dim.symbol() != nullptr && *dim.symbol() == name;
}

Dim WithNames(const Dim& formula, const std::map<std::string, Dim>& names) {
  return *EvaluateFormula(formula.ToString(),
                          [&](const std::string& name) { return names.at(name); });
}

std::string KeyOf(const std::map<std::string, Dim>& naming, const std::vector<TensorView>& inputs) {
  std::string key;
  for (const TensorView& input : inputs) key += input.is_given() ? '+' : '-';
  for (const auto& [name, dim] : naming) absl::StrAppend(&key, " ", dim);
  return key;
}

SizeValues FreeSizes(const std::map<std::string, Dim>& naming, const SizeValues& sizes) {
  SizeValues free;
  for (const auto& [name, dim] : naming) {
    if (IsFreeName(name, dim)) free[name] = sizes.at(name);
  }
  return free;
}

std::optional<Dim> FromKnown(int64_t size, const std::map<int64_t, Dim>& known) {
  if (known.contains(size)) return known.at(size);
  for (const auto& [part, dim] : known) {
    if (2 * part != size && known.contains(size - part)) return dim + known.at(size - part);
  }
  return std::nullopt;
}

// For a model that names sizes apart though they must agree: those of one value are one size, and
// one that is the sum of two is that sum.
std::map<std::string, Dim> NamedByValue(std::map<std::string, Dim> naming,
                                        const SizeValues& sizes) {
  std::multimap<int64_t, std::string> ascending;
  for (const auto& [name, size] : sizes) ascending.emplace(size, name);
  std::map<int64_t, Dim> known;
  for (const auto& [size, name] : ascending) {
    Dim& dim = naming.at(name);
    if (size >= kLeastFreeSize && !dim.is_constant())
      dim = FromKnown(size, known).value_or(Dim::SymbolFrom(name, kLeastFreeSize));
    known.emplace(size, dim);
  }
  return naming;
}

}  // namespace

std::vector<TensorView> ViewsWithoutData(const SourceModel& model, const std::vector<Type>& types) {
  std::vector<TensorView> views(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    if (!model.inputs()[i].default_value.has_value())
      views[i] = {.dtype = types[i].dtype, .sizes = types[i].sizes()};
  }
  return views;
}

Buckets::Buckets(const SourceModel& model, Options options, const DeviceDescription& device,
                 bool is_cpu)
    : model_(model),
      options_(std::move(options)),
      rates_(is_cpu ? WorkRates::OfCpu() : WorkRates::OfGpu(device, options_.passes.precision)),
      declared_(BindInputTypes(model_, options_.pinned)),
      // An asynchronous run cannot be repeated, and ranges promise that none compiles.
      guesses_full_caches_(!options_.state.empty() && !options_.async && options_.ranges.empty()) {
  options_.passes.device = device;
  // State stays in the padded layout, where an exact plan would have to copy it too.
  if (!options_.state.empty()) rates_.repacked_bytes_per_us = HUGE_VAL;
  std::set<std::string> names;
  for (const Type& type : declared_) {
    is_like_previous_.push_back(!is_like_previous_.empty() &&
                                type.shape == declared_[is_like_previous_.size() - 1].shape);
    for (const Dim& dim : type.shape) dim.CollectSymbols(names);
  }
  for (const std::string& name : names) {
    if (!FollowsFromOtherSizes(model_, name)) continue;
    const Dim formula = *EvaluateFormula(name, [&](const std::string& part) {
      const auto pinned = options_.pinned.dims.find(part);
      return pinned == options_.pinned.dims.end() ? Dim::Symbol(part) : Dim(pinned->second);
    });
    std::set<std::string> parts;
    formula.CollectSymbols(parts);
    if (std::ranges::includes(names, parts)) formulas_[name] = formula;
  }
  // Rules and passes of the caller's own see the model's nodes, and the sizes that it has.
  may_pad_ = !options_.exact_shapes && options_.passes.user_rules.empty() &&
             options_.extra_passes.empty() && std::ranges::all_of(declared_, &Type::has_shape) &&
             std::ranges::includes(names, std::views::keys(options_.ranges));
  is_enabled_ = may_pad_ && !names.empty();
  if (is_enabled_ && !is_cpu && names.size() == options_.ranges.size() + formulas_.size())
    RefineWithinRanges();
}

// Their plans are made ahead, so no run waits for them, and less padding is worth more of them.
void Buckets::RefineWithinRanges() {
  // Each step gains less, so it may leave fewer buckets.
  for (const auto& [finer, buckets] : {std::pair(1.25, 320), {1.2, 192}, {1.15, 96}, {1.1, 96}}) {
    constexpr int64_t kNodesOfUsualModel = 1000;
    const int64_t most =
        buckets * kNodesOfUsualModel / std::max(std::ssize(model_.nodes()), kNodesOfUsualModel);
    const double coarser = std::exchange(time_ratio_, finer);
    const Cover cover = CoverRanges(most + 1);
    if (std::ssize(cover.buckets) + std::ssize(cover.single_shapes) <= most) continue;
    time_ratio_ = coarser;
    return;
  }
}

std::optional<SizeValues> Buckets::ReadSizes(const std::vector<TensorView>& inputs) const {
  const auto sizes_of = [&](size_t i) -> const Ints& {
    return inputs[i].is_given() ? inputs[i].sizes : model_.inputs()[i].default_value.sizes();
  };
  SizeValues sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Ints& given = sizes_of(i);
    if (is_like_previous_[i] && given == sizes_of(i - 1)) continue;
    const Shape& declared = declared_[i].shape;
    if (given.size() != declared.size()) return std::nullopt;
    for (size_t axis = 0; axis < given.size(); ++axis) {
      const std::string* name = declared[axis].symbol();
      const int64_t expected = name != nullptr ? sizes.try_emplace(*name, given[axis]).first->second
                                               : declared[axis].constant();
      if (given[axis] != expected) return std::nullopt;
    }
  }
  for (const auto& [name, range] : options_.ranges) {
    if (sizes.at(name) < range.least || sizes.at(name) > range.most) return std::nullopt;
  }
  const auto holds = [&](const auto& entry) {
    return ValueAt(entry.second, sizes) == sizes.at(entry.first);
  };
  // It throws if the formula binds. Old exports have some that hold for their example alone.
  if (!std::ranges::all_of(formulas_, holds)) BindInputTypes(model_, {.dims = sizes});
  return sizes;
}

Buckets::Naming Buckets::NameAsDeclared(const SizeValues& sizes,
                                        const std::vector<TensorView>& inputs) const {
  Naming naming;
  for (const auto& [name, size] : sizes)
    naming[name] = size < kLeastFreeSize ? Dim(size) : Dim::SymbolFrom(name, kLeastFreeSize);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].is_given()) continue;
    for (const Dim& dim : declared_[i].shape) {
      if (dim.symbol() != nullptr) naming[*dim.symbol()] = sizes.at(*dim.symbol());
    }
  }
  for (const auto& [name, formula] : formulas_) {
    if (!naming.at(name).is_constant() && ValueAt(formula, sizes) == sizes.at(name))
      naming[name] = WithNames(formula, naming);
  }
  return naming;
}

Bindings Buckets::BindingsOf(const Naming& naming, const std::vector<TensorView>& inputs) const {
  Bindings bindings = options_.pinned;
  for (const auto& [name, dim] : naming) {
    bindings.formulas[name] = dim;
    if (dim.is_constant()) bindings.dims[name] = dim.constant();
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = model_.inputs()[i];
    if (!inputs[i].is_given()) bindings.values[port.name] = port.default_value;
  }
  return bindings;
}

std::optional<Buckets::Start> Buckets::StartFor(const std::vector<TensorView>& inputs,
                                                bool keeps_sizes) const try {
  const std::optional<SizeValues> sizes = may_pad_ ? ReadSizes(inputs) : std::nullopt;
  if (!sizes) return std::nullopt;
  const Naming naming =
      keeps_sizes ? Naming(sizes->begin(), sizes->end()) : NameAsDeclared(*sizes, inputs);
  SizeValues free = FreeSizes(naming, *sizes);
  if (free.empty() && !keeps_sizes) return std::nullopt;
  return Start{KeyOf(naming, inputs), BindingsOf(naming, inputs), std::move(free)};
} catch (const Error& error) {
  if (error.code() == ErrorCode::kInternal) throw;
  return std::nullopt;
}

void Buckets::StopGuessing() {
  const std::scoped_lock lock(mutex_);
  guesses_full_caches_ = false;
}

BucketTree* Buckets::TreeFor(const Naming& naming, const std::vector<TensorView>& inputs) {
  const std::string key = KeyOf(naming, inputs) + (guesses_full_caches_ ? " full" : "");
  auto found = trees_.find(key);
  if (found == trees_.end()) {
    const ForkUnsafeScope scope;
    Bindings bindings = BindingsOf(naming, inputs);
    bindings.guesses_full_caches = guesses_full_caches_;
    SizeValues fixed;
    for (const auto& [name, dim] : naming) {
      if (dim.is_constant()) fixed[name] = dim.constant();
    }
    std::optional<BucketTree> tree;
    const auto needs_equal_names = [](const SizeGuard& guard) {
      return guard.relation == SizeGuard::Relation::kEqual && guard.left.symbol() != nullptr &&
             guard.right.symbol() != nullptr;
    };
    auto symbolic = SymbolicModel::From(model_, bindings, options_.passes, rates_);
    if (symbolic && std::ranges::none_of(symbolic->guards(), needs_equal_names))
      tree.emplace(absl::StrCat(trees_.size()), std::move(fixed), std::move(symbolic),
                   options_.ranges);
    found = trees_.emplace(key, std::move(tree)).first;
  }
  return found->second ? &*found->second : nullptr;
}

Buckets::Located Buckets::Locate(const std::vector<TensorView>& inputs) {
  const std::optional<SizeValues> sizes = is_enabled_ ? ReadSizes(inputs) : std::nullopt;
  if (!sizes) return {};
  const std::scoped_lock lock(mutex_);
  Naming naming = NameAsDeclared(*sizes, inputs);
  const auto is_fixed = [](const auto& entry) { return entry.second.is_constant(); };
  if (std::ranges::all_of(naming, is_fixed)) return {};
  BucketTree* tree = TreeFor(naming, inputs);
  if (tree == nullptr) tree = TreeFor(naming = NamedByValue(naming, *sizes), inputs);
  if (tree == nullptr) return {};
  Located located{.free = FreeSizes(naming, *sizes)};
  located.leaf = &tree->Find(located.free, time_ratio_);
  return located;
}

std::optional<BucketedRun> Buckets::Find(const std::vector<TensorView>& inputs) try {
  const auto [leaf, free] = Locate(inputs);
  if (leaf == nullptr || !leaf->bucket || !leaf->bucket->CanPad()) return std::nullopt;
  std::optional<RunSizes> sizes = leaf->bucket->Fit(free);
  if (!sizes) return std::nullopt;
  return BucketedRun{leaf->bucket, std::move(*sizes)};
} catch (const Error& error) {
  // A size overflows, or is divided by zero.
  if (error.code() == ErrorCode::kInternal) throw;
  return std::nullopt;
}

std::vector<std::shared_ptr<const Bucket>> Buckets::TakeUnplanned(const Bucket& needed,
                                                                  int64_t most) try {
  const std::scoped_lock lock(mutex_);
  if (!options_.ranges.empty() || taken_.contains(&needed)) return {};
  std::vector<std::shared_ptr<const Bucket>> buckets;
  for (auto& [key, tree] : trees_) {
    if (!tree) continue;
    std::ranges::copy_if(tree->BucketsOfSeenSizes(), std::back_inserter(buckets),
                         [&](const auto& bucket) { return !taken_.contains(bucket.get()); });
  }
  // The more shapes a bucket has, the sooner one comes.
  std::ranges::stable_sort(buckets, std::greater<>(), [&](const auto& bucket) {
    double shapes = bucket.get() == &needed ? HUGE_VAL : 1;
    for (const auto& [name, low] : bucket->box().low)
      shapes *= static_cast<double>(bucket->box().high.at(name) - low + 1);
    return shapes;
  });
  buckets.resize(std::min(std::ssize(buckets), most));
  for (const auto& bucket : buckets) taken_.insert(bucket.get());
  taken_.insert(&needed);
  return buckets;
} catch (const Error& error) {
  // Sizes that never came together overflow.
  if (error.code() == ErrorCode::kInternal) throw;
  return {};
}

Buckets::Cover Buckets::CoverRanges(int64_t most) {
  Cover cover;
  SizeValues sizes;
  // Neighbouring sweeps meet a bucket again.
  int64_t visits = 8 * most;
  if (is_enabled_ && !options_.ranges.empty()) Sweep(options_.ranges.begin(), sizes, cover, visits);
  cover.buckets.resize(std::min(std::ssize(cover.buckets), most));
  cover.single_shapes.resize(std::min(std::ssize(cover.single_shapes), most));
  return cover;
}

SizeValues Buckets::CoverSizes(const SizeValues& sizes, Cover& cover) try {
  Bindings bindings = options_.pinned;
  bindings.dims.insert(sizes.begin(), sizes.end());
  const BucketTree::Leaf* leaf =
      Locate(ViewsWithoutData(model_, BindInputTypes(model_, bindings))).leaf;
  SizeValues reach = sizes;
  for (auto& [name, size] : reach) {
    if (leaf == nullptr && size >= kLeastFreeSize) size = options_.ranges.at(name).most;
    if (leaf != nullptr && leaf->box.high.contains(name)) size = leaf->box.high.at(name);
  }
  if (leaf != nullptr ? leaf->box.low == leaf->box.high : reach == sizes)
    cover.single_shapes.push_back(sizes);
  if (leaf != nullptr && leaf->bucket && std::ranges::count(cover.buckets, leaf->bucket) == 0)
    cover.buckets.push_back(leaf->bucket);
  return reach;
} catch (const Error& error) {
  if (error.code() == ErrorCode::kInternal) throw;
  return sizes;
}

SizeValues Buckets::Sweep(std::map<std::string, DimRange>::const_iterator range, SizeValues& sizes,
                          Cover& cover, int64_t& visits) {
  if (range == options_.ranges.end()) {
    --visits;
    return CoverSizes(sizes, cover);
  }
  const auto& [name, bounds] = *range;
  SizeValues reach;
  for (sizes[name] = bounds.least;;) {
    const SizeValues part = Sweep(std::next(range), sizes, cover, visits);
    for (const auto& [other, size] : part)
      reach[other] = reach.contains(other) ? std::min(reach[other], size) : size;
    if (part.at(name) >= bounds.most || visits <= 0) return reach;
    sizes[name] = part.at(name) + 1;
  }
}

}  // namespace opf
