#include "engine/buckets/symbolic_model.h"

#include <algorithm>

#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "ir/graph/loop.h"
#include "passes/rewrite/lower.h"
#include "passes/rewrite/simplify.h"
#include "support/error.h"

namespace opf {
namespace {

// What any run costs, in launches.
constexpr double kLaunchesOfRun = 4;

Dim CountMultiplications(const Node& node) {
  if (!IsConv(node.op)) return Product(node.result()->shape()) * MeasureMatMul(node).k;
  const Value* narrow = node.op == Op::kConv ? node.result() : node.operands[0];
  return Product(narrow->shape()) * Product(std::span(node.operands[1]->shape()).subspan(1));
}

void ForEachSize(const Node& node, const std::function<void(const Dim&)>& visit) {
  for (const auto& result : node.results) std::ranges::for_each(result->shape(), visit);
  ForEachField(node.attributes, [&]<class Field>(std::string_view, const Field& field) {
    if constexpr (std::is_same_v<Field, Shape>) std::ranges::for_each(field, visit);
    if constexpr (std::is_same_v<Field, Dim>) visit(field);
  });
}

// With those in the bodies of loops.
std::vector<const Node*> AllNodes(const Graph& graph) {
  std::vector<const Node*> nodes;
  for (const Node& node : graph.nodes()) {
    nodes.push_back(&node);
    if (node.op == Op::kLoop)
      std::ranges::copy(AllNodes(*node.loop().body), std::back_inserter(nodes));
  }
  return nodes;
}

// Leaves primitives wherever a size is free, and adds the guards that those need.
void OpenForPadding(Graph& graph, PassContext& context, std::vector<SizeGuard>& guards) {
  // It reads composites, of which the padded graph has none.
  if (context.options.fuse) RunPasses({MergeLayersPass()}, graph, context);
  std::ranges::copy(FindCompositeGuards(graph), std::back_inserter(guards));
  OpenComposites(graph);
  std::ranges::copy(FindSizeGuards(graph), std::back_inserter(guards));
  for (Node& node : graph.nodes()) {
    if (node.op != Op::kLoop || HasFixedSizes(node)) continue;
    Graph body = node.loop().body->Copy();
    OpenForPadding(body, context, guards);
    std::get<attr::Loop>(node.attributes).body = std::make_shared<Graph>(std::move(body));
  }
}

// Whether it is largest where its sizes are, and so never exceeds its capacity.
bool Grows(const Dim& dim) {
  const auto grows = [](const Dim::Factor& factor) {
    return std::ranges::all_of(factor.operands, Grows) &&
           (factor.kind != Dim::Factor::Kind::kFloorDiv || factor.operands[1].is_constant());
  };
  return dim.is_constant() ||
         (dim.IsNonNegative() && std::ranges::all_of(dim.terms(), [&](const auto& term) {
            return std::ranges::all_of(term.first, grows);
          }));
}

bool HasIndicesIntoFreeSizes(const Graph& graph) {
  absl::flat_hash_set<const Node*> from_data;
  const auto is_data = [&](const Value* value) { return from_data.contains(value->producer); };
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kInput || std::ranges::any_of(node.operands, is_data))
      from_data.insert(&node);
    if (node.op == Op::kLoop && HasIndicesIntoFreeSizes(*node.loop().body)) return true;
    for (size_t i = 1; node.op == Op::kTake && !node.take().in_range && i < node.operands.size();
         ++i) {
      if (is_data(node.operands[i]) &&
          !node.operands[0]->shape()[node.take().axis + i - 1].is_constant())
        return true;
    }
  }
  return false;
}

}  // namespace

WorkRates WorkRates::OfGpu(const DeviceDescription& device, Precision precision) {
  const Rates& rates = device.rates();
  const double fp16 = device.matmul_flops_per_us(DType::kF16, false) * rates.arithmetic_efficiency;
  const double bytes = device.bytes_per_us * rates.memory_efficiency;
  return {rates.launch_us, bytes, bytes / 2, fp16, fp16 / (precision == Precision::kModel ? 3 : 2)};
}

WorkRates WorkRates::OfCpu() { return {20, 1e3, 1e4, 1e4, 1e4}; }

void SymbolicModel::Work::Add(const Dim& count, double us_each) {
  terms_.try_emplace(count.ToString(), count, 0).first->second.second += us_each;
}

double SymbolicModel::Work::Us(const SizeValues& sizes) const {
  double us = 0;
  for (const auto& [text, term] : terms_)
    us += static_cast<double>(std::max<int64_t>(ValueAt(term.first, sizes), 0)) * term.second;
  return us;
}

std::shared_ptr<const SymbolicModel> SymbolicModel::From(const SourceModel& model,
                                                         const Bindings& bindings,
                                                         const PassOptions& options,
                                                         const WorkRates& rates) try {
  return From(Import(model, bindings).graph, {}, /*is_last=*/true, options, rates);
} catch (const Error& error) {
  // An import with the sizes themselves says what is wrong, if anything is.
  if (error.code() == ErrorCode::kInternal) throw;
  return nullptr;
}

std::shared_ptr<const SymbolicModel> SymbolicModel::From(Graph graph, std::vector<Count> counts,
                                                         bool is_last, const PassOptions& options,
                                                         const WorkRates& rates) {
  if (std::ranges::count(graph.nodes(), Op::kOpaque, &Node::op) > 0) return nullptr;
  PassContext context{options};
  std::vector<SizeGuard> guards;
  OpenForPadding(graph, context, guards);
  const std::vector<Value*> values = graph.TakeOutputs(std::ssize(counts));
  for (size_t i = 0; i < counts.size(); ++i) counts[i].value = values[i];
  return std::shared_ptr<const SymbolicModel>(
      new SymbolicModel(std::move(graph), std::move(guards), std::move(counts), is_last, rates));
}

SymbolicModel::SymbolicModel(Graph graph, std::vector<SizeGuard> guards, std::vector<Count> counts,
                             bool is_last, const WorkRates& rates)
    : graph_(std::move(graph)),
      finite_(PlanFinitePadding(graph_)),
      counts_(std::move(counts)),
      has_indices_into_free_sizes_(HasIndicesIntoFreeSizes(graph_)),
      launch_us_(rates.launch_us) {
  for (SizeGuard& guard : guards) {
    const Shape dims = {guard.left, guard.right, guard.unless_zero};
    for (const Dim& dim : dims) dim.CollectSymbols(symbols_);
    const auto is_late = [this](const Dim& dim) { return DependsOnCounts(dim); };
    (std::ranges::any_of(dims, is_late) ? count_guards_ : guards_).push_back(std::move(guard));
  }
  for (const Node* node : AllNodes(graph_))
    ForEachSize(*node, [&](const Dim& dim) { dim.CollectSymbols(symbols_); });
  Shape names;
  for (const Count& count : counts_) {
    symbols_.erase(count.name);
    names.push_back(Dim::Symbol(count.name));
  }
  gives_counts_ = !counts_.empty() && (!is_last || NeedsCountsOnHost());
  if (gives_counts_) graph_.AddOutput(Builder(graph_).Dims(names, {std::ssize(names)}));
  run_.Add(1, kLaunchesOfRun * launch_us_);
  for (const Node& node : graph_.nodes()) AddWork(node, 1, rates);
  for (const std::vector<Value*>& ports : {graph_.inputs(), graph_.outputs()}) {
    for (const Value* port : ports) {
      const int width = ByteWidth(port->dtype());
      run_.Add(Product(port->shape()), width / rates.bytes_per_us);
      if (!port->type.is_static())
        repacking_.Add(Product(port->shape()), width / rates.repacked_bytes_per_us);
    }
  }
}

bool SymbolicModel::DependsOnCounts(const Dim& dim) const {
  std::set<std::string> names;
  if (!counts_.empty()) dim.CollectSymbols(names);
  return std::ranges::any_of(counts_,
                             [&](const Count& count) { return names.contains(count.name); });
}

bool SymbolicModel::NeedsCountsOnHost() const {
  bool is_needed = !count_guards_.empty();
  for (const Node* node : AllNodes(graph_)) {
    for (const auto& result : node->results) {
      const bool is_output = std::ranges::count(result->users, &graph_.nodes().back()) > 0;
      for (const Dim& dim : result->shape())
        is_needed |= DependsOnCounts(dim) && (is_output || !Grows(dim));
    }
  }
  return is_needed;
}

// Elementwise work and views join these, or the ports.
void SymbolicModel::AddWork(const Node& node, const Dim& repeats, const WorkRates& rates) {
  if (node.op == Op::kLoop) {
    for (const Node& inner : node.loop().body->nodes())
      AddWork(inner, repeats * node.loop().known_trips(), rates);
  }
  const bool contracts = Info(node.op).kind == OpKind::kContraction;
  if (Info(node.op).kind == OpKind::kIndexing) {
    const Value* most = node.op == Op::kRoiAlign ? node.result() : node.operands[0];
    run_.Add(repeats * Product(most->shape()), ByteWidth(DType::kI64) / rates.bytes_per_us);
  }
  if (!contracts && !IsReduce(node.op)) return;
  for (const Value* operand : node.operands) {
    // A reduction mostly widens 16-bit numbers as it reads them.
    const int width = contracts ? ByteWidth(operand->dtype()) : 2;
    run_.Add(repeats * Product(operand->shape()), width / rates.bytes_per_us);
  }
  if (!contracts) return;
  const bool is_half = IsHalf(node.operands[0]->dtype());
  run_.Add(repeats, rates.launch_us);
  run_.Add(repeats * CountMultiplications(node),
           2 / (is_half ? rates.fp16_flops_per_us : rates.fp32_flops_per_us));
}

SizeValues SymbolicModel::WithCounts(SizeValues sizes) const {
  for (const Count& count : counts_) sizes.try_emplace(count.name, ValueAt(count.bound, sizes));
  return sizes;
}

bool SymbolicModel::Takes(const SizeValues& sizes) const {
  const auto holds = [&](const SizeGuard& guard) { return guard.HoldsAt(sizes); };
  return std::ranges::all_of(guards_, holds) &&
         (counts_.empty() || !sizes.contains(counts_.back().name) ||
          std::ranges::all_of(count_guards_, holds));
}

const Count* SymbolicModel::FindCostlyCount(const SizeValues& sizes) const {
  constexpr double kLaunchesOfWait = 20;
  constexpr double kMostShare = 0.25;
  constexpr int64_t kBoundOverTypical = 8;
  const SizeValues bounds = WithCounts(sizes);
  const double longest_us = run_.Us(bounds);
  SizeValues typical = bounds;
  const Count* costliest = nullptr;
  double least_us = longest_us;
  for (const Count& count : counts_) {
    SizeValues lowered = bounds;
    lowered[count.name] = typical[count.name] /= kBoundOverTypical;
    if (run_.Us(lowered) < least_us)
      std::tie(costliest, least_us) = std::pair(&count, run_.Us(lowered));
  }
  const double wasted_us = longest_us - run_.Us(typical);
  return wasted_us > std::max(kLaunchesOfWait * launch_us_, kMostShare * longest_us) ? costliest
                                                                                     : nullptr;
}

bool SymbolicModel::AffordsRepacking(const SizeValues& sizes) const {
  constexpr double kMostShare = 0.2;
  return repacking_.Us(WithCounts(sizes)) <=
         std::max(kLaunchesOfRun * launch_us_, kMostShare * RunUs(sizes));
}

}  // namespace opf
