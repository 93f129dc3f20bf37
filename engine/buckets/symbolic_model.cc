#include "engine/buckets/symbolic_model.h"

#include <algorithm>

#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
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

bool HasIndicesIntoFreeSizes(const Graph& graph) {
  absl::flat_hash_set<const Node*> from_data;
  const auto is_data = [&](const Value* value) { return from_data.contains(value->producer); };
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kInput || std::ranges::any_of(node.operands, is_data))
      from_data.insert(&node);
    for (size_t i = 1; node.op == Op::kTake && i < node.operands.size(); ++i) {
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
  Graph graph = Import(model, bindings).graph;
  if (std::ranges::count(graph.nodes(), Op::kOpaque, &Node::op) > 0) return nullptr;
  PassContext context{options};
  // It reads composites, of which the padded graph has none.
  if (options.fuse) RunPasses({MergeLayersPass()}, graph, context);
  std::vector<SizeGuard> guards = FindResizeGuards(graph);
  OpenComposites(graph);
  std::ranges::copy(FindSizeGuards(graph), std::back_inserter(guards));
  return std::shared_ptr<const SymbolicModel>(
      new SymbolicModel(std::move(graph), std::move(guards), rates));
} catch (const Error& error) {
  // An import with the sizes themselves says what is wrong, if anything is.
  if (error.code() == ErrorCode::kInternal) throw;
  return nullptr;
}

SymbolicModel::SymbolicModel(Graph graph, std::vector<SizeGuard> guards, const WorkRates& rates)
    : graph_(std::move(graph)),
      finite_(PlanFinitePadding(graph_)),
      guards_(std::move(guards)),
      has_indices_into_free_sizes_(HasIndicesIntoFreeSizes(graph_)),
      launch_us_(rates.launch_us) {
  run_.Add(1, kLaunchesOfRun * launch_us_);
  for (const Node& node : graph_.nodes()) AddWork(node, rates);
  for (const std::vector<Value*>& ports : {graph_.inputs(), graph_.outputs()}) {
    for (const Value* port : ports) {
      const int width = ByteWidth(port->dtype());
      run_.Add(Product(port->shape()), width / rates.bytes_per_us);
      if (!port->type.is_static())
        repacking_.Add(Product(port->shape()), width / rates.repacked_bytes_per_us);
    }
  }
}

// Elementwise work and views join these, or the ports.
void SymbolicModel::AddWork(const Node& node, const WorkRates& rates) {
  const bool contracts = Info(node.op).kind == OpKind::kContraction;
  if (!contracts && !IsReduce(node.op)) return;
  for (const Value* operand : node.operands) {
    // A reduction mostly widens 16-bit numbers as it reads them.
    const int width = contracts ? ByteWidth(operand->dtype()) : 2;
    run_.Add(Product(operand->shape()), width / rates.bytes_per_us);
  }
  if (!contracts) return;
  const bool is_half = IsHalf(node.operands[0]->dtype());
  run_.Add(1, rates.launch_us);
  run_.Add(CountMultiplications(node),
           2 / (is_half ? rates.fp16_flops_per_us : rates.fp32_flops_per_us));
}

bool SymbolicModel::Takes(const SizeValues& sizes) const {
  return std::ranges::all_of(guards_, [&](const SizeGuard& guard) { return guard.HoldsAt(sizes); });
}

bool SymbolicModel::AffordsRepacking(const SizeValues& sizes) const {
  constexpr double kMostShare = 0.2;
  return repacking_.Us(sizes) <= std::max(kLaunchesOfRun * launch_us_, kMostShare * RunUs(sizes));
}

}  // namespace opf
