#include "engine/staging/symbolic_stages.h"

#include <algorithm>
#include <mutex>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "ir/graph/subgraph.h"
#include "ir/sizes/counts.h"
#include "support/error.h"

namespace opf {
namespace {

// Each takes an import of all before it.
constexpr size_t kMostStages = 16;
constexpr size_t kMostKeptStages = 256;

struct StageIsCut : std::exception {};

// Imports a model along a route, up to the end of the route's next stage.
class StageImporter {
 public:
  explicit StageImporter(const Route& route) : route_(route) {}

  // The graph's first outputs are the counts. False if this stage needs exact sizes.
  bool Run(const SourceModel& model) try {
    const Graph graph =
        Import(model, *route_.bindings, FloatTypes::kAsWritten, [this](const Question& question) {
          return Answer(question);
        }).graph;
    part = cutter_.Finish(graph, std::span(graph.outputs()).first(model.outputs().size()), values_);
    return true;
  } catch (const StageIsCut&) {
    return is_usable_;
  }

  StageGraph part;
  std::vector<Count> counts;
  Question::Kind asks = Question::Kind::kElements;
  Type asked_type;

 private:
  Reply Answer(const Question& question) {
    if (question.kind == Question::Kind::kCount) {
      const std::string name = absl::StrCat(std::string(1, kCountMark), searches_++);
      if (!route_.awaited.contains(name)) {
        counts.push_back({name, question.bound});
        values_.push_back(question.value);
        return Shape{Dim::Symbol(name)};
      }
    }
    part = cutter_.Cut(question, std::exchange(values_, {}));
    if (stages_ < route_.replies.size()) {
      counts.clear();
      return route_.replies[stages_++];
    }
    asks = question.kind;
    asked_type = question.value->type;
    // A loop would take a stage for each iteration. Exact sizes make constants of all but data.
    is_usable_ = (!question.is_in_loop || asks == Question::Kind::kCount) &&
                 asked_type.is_static() && DependsOnData(question.value);
    throw StageIsCut();
  }

  const Route& route_;
  StageCutter cutter_;
  std::vector<Value*> values_;  // Of `counts`.
  size_t stages_ = 0;
  int64_t searches_ = 0;
  bool is_usable_ = false;
};

Route WithElements(Route route, const Tensor& reply) {
  absl::StrAppend(&route.key, "|", absl::BytesToHexString(reply.view()));
  route.replies.emplace_back(reply);
  return route;
}

// As for an input's, sizes below 2 stay constants. So do those that mean "to the end".
Route WithSizes(Route route, const Ints& read, SizeValues& sizes) {
  Shape dims;
  for (const int64_t size : read) {
    const std::string name =
        absl::StrCat(std::string(1, kReadSizeMark), route.replies.size(), ".", dims.size());
    const bool is_free = size >= kLeastFreeSize && size < INT32_MAX;
    dims.push_back(is_free ? Dim::SymbolFrom(name, kLeastFreeSize) : Dim(size));
    if (is_free) sizes[name] = size;
  }
  absl::StrAppend(&route.key, "|", ToString(dims));
  route.replies.emplace_back(std::move(dims));
  return route;
}

SizeValues Among(const SizeValues& sizes, const std::set<std::string>& names) {
  SizeValues some;
  std::ranges::copy_if(sizes, std::inserter(some, some.end()),
                       [&](const auto& size) { return names.contains(size.first); });
  return some;
}

}  // namespace

SymbolicStages::SymbolicStages(const SourceModel& model, Options options,
                               const DeviceDescription& device, const WorkRates& rates)
    : model_(model), options_(std::move(options)), rates_(rates) {
  options_.passes.device = device;
}

std::shared_ptr<SymbolicStage> SymbolicStages::StageOf(const Route& route) {
  if (const auto known = stages_.find(route.key); known != stages_.end()) return known->second;
  const ForkUnsafeScope scope;
  std::shared_ptr<SymbolicStage> stage;
  try {
    StageImporter importer(route);
    if (route.replies.size() < kMostStages && importer.Run(model_)) {
      const bool is_last = !importer.part.wiring.asked;
      if (auto model = SymbolicModel::From(std::move(importer.part.graph), importer.counts, is_last,
                                           options_.passes, rates_)) {
        stage = std::make_shared<SymbolicStage>(std::move(importer.part.wiring), importer.asks,
                                                importer.asked_type, model);
        stage->tree.emplace(route.key, SizeValues(), model, options_.ranges, /*is_stage=*/true);
      }
    }
  } catch (const Error& error) {
    // An import with the sizes themselves says what is wrong, if anything is.
    if (error.code() == ErrorCode::kInternal) throw;
  }
  if (stages_.size() == kMostKeptStages) {
    stages_.clear();
    are_useful_.clear();
  }
  return stages_[route.key] = stage;
}

// It looks ahead with made-up replies. A run that met an unusable stage would have to start again.
bool SymbolicStages::HasUseForSymbols(Route route) {
  bool has_symbols = false;
  for (;;) {
    const std::shared_ptr<const SymbolicStage> stage = StageOf(route);
    if (stage == nullptr) return false;
    has_symbols |= !stage->model->counts().empty() || !stage->model->symbols().empty();
    if (stage->is_last())
      return has_symbols && (!route.replies.empty() || !stage->model->counts().empty());
    // Only a condition can be made up.
    if (stage->asked_type.dtype != DType::kBool)
      return has_symbols || stage->asks != Question::Kind::kElements;
    route = WithElements(std::move(route), Tensor::Of(DType::kBool, stage->asked_type.sizes(),
                                                      Ints(stage->asked_type.elements(), 0)));
  }
}

std::optional<StageInRun> SymbolicStages::Locate(StageInRun run) try {
  for (;;) {
    const std::shared_ptr<SymbolicStage> stage = StageOf(run.route);
    if (stage == nullptr) return std::nullopt;
    const std::set<std::string>& symbols = stage->model->symbols();
    const BucketTree::Leaf& leaf =
        stage->tree->Find(Among(run.sizes, symbols), kUsualTimeRatio, Among(run.bounds, symbols));
    if (leaf.costly_count != nullptr && 2 * run.route.replies.size() < kMostStages) {
      run.route.awaited.insert(leaf.costly_count->name);
      absl::StrAppend(&run.route.key, "!", leaf.costly_count->name);
      continue;
    }
    std::optional<RunSizes> sizes =
        leaf.bucket && leaf.bucket->CanPad() ? leaf.bucket->Fit(run.sizes) : std::nullopt;
    if (!sizes) return std::nullopt;
    run.stage = stage;
    run.bucketed = {leaf.bucket, std::move(*sizes)};
    return run;
  }
} catch (const Error& error) {
  // A size overflows, or is divided by zero.
  if (error.code() == ErrorCode::kInternal) throw;
  return std::nullopt;
}

std::optional<StageInRun> SymbolicStages::First(Buckets::Start start) {
  const auto is_reserved = [](const auto& size) {
    return IsCount(size.first) || size.first.starts_with(kReadSizeMark);
  };
  if (std::ranges::any_of(start.free, is_reserved)) return std::nullopt;
  Route route{std::move(start.key), std::make_shared<Bindings>(std::move(start.bindings))};
  const std::scoped_lock lock(mutex_);
  if (!are_useful_.contains(route.key)) {
    const bool is_useful = HasUseForSymbols(route);
    are_useful_[route.key] = is_useful;
  }
  if (!are_useful_.at(route.key)) return std::nullopt;
  return Locate({std::move(route), std::move(start.free)});
}

std::optional<StageInRun> SymbolicStages::Next(const StageInRun& done, const Tensor& reply) {
  StageInRun next{.sizes = done.sizes, .bounds = done.bounds};
  SizeValues highest = done.bounds;
  highest.insert(done.sizes.begin(), done.sizes.end());
  for (const Count& count : done.stage->model->counts())
    highest[count.name] = next.bounds[count.name] = ValueAt(count.bound, highest);
  const std::scoped_lock lock(mutex_);
  if (done.stage->asks != Question::Kind::kElements) {
    next.route = WithSizes(done.route, reply.ToVector<int64_t>(), next.sizes);
    if (std::optional<StageInRun> located = Locate(next)) return located;
  }
  next.route = WithElements(done.route, reply);
  return Locate(std::move(next));
}

}  // namespace opf
