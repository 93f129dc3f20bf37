// Merges neighbouring clusters while Classify allows it and the cost model gains by it.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "passes/fusion/clusters.h"
#include "codegen/matmul/sections.h"
#include "codegen/scalar/scalarize.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

constexpr size_t kMaxClusterNodes = 256;

bool IsFusedAttention(const Cluster& cluster) {
  return cluster.kind == Cluster::Kind::kFused && cluster.nodes[0]->attributes.text == "attention";
}

// Whether a sum is added to what a later product makes of it.
bool IsResidual(const Value* sum) {
  constexpr int kMostSteps = 8;
  const auto follows_product = [](const Value* value) {
    for (int step = 0; step < kMostSteps && !value->producer->operands.empty(); ++step) {
      if (IsTileProduct(*value->producer)) return true;
      value = value->producer->operands[0];
    }
    return false;
  };
  return sum->users.size() > 1 && std::ranges::any_of(sum->users, [&](const Node* user) {
           return user->op == Op::kAdd && follows_product(user->operands[user->operands[0] == sum]);
         });
}

// The node that computes a value, behind the rounding that its reader has asked for.
const Node& WorkerBefore(const Value* value, bool is_in_body = false) {
  const Node& node = *value->producer;
  if (node.op == Op::kFusion && node.results.size() == 1)
    return WorkerBefore(node.attributes.body->outputs()[0], true);
  const bool passes_on = node.op == Op::kConvert || (is_in_body && IsView(node.op));
  return passes_on && !node.operands[0]->producer->operands.empty()
             ? WorkerBefore(node.operands[0], is_in_body)
             : node;
}

// In a fusion, those of the first node that computes with a value.
Origins OriginsOfReader(const Value* value, const Node& reader) {
  if (reader.op != Op::kFusion) return reader.origins;
  const auto operand = std::ranges::find(reader.operands, value) - reader.operands.begin();
  const Node* node = reader.attributes.body->inputs()[operand]->producer;
  while ((node->op == Op::kInput || node->op == Op::kConvert || IsView(node->op)) &&
         !node->result()->users.empty()) {
    node = node->result()->users[0];
  }
  return node->origins.empty() ? reader.origins : node->origins;
}

// What would let two neighbours share a kernel, where the model or a flag can change that.
std::string AdviceFor(const Cluster& producer, const Cluster& consumer) {
  using enum Cluster::Kind;
  if (producer.kind == kHost || consumer.kind == kHost)
    return "the GPU waits for a host step; move it to the start or the end of the model";
  if (IsFusedAttention(producer)) return {};
  if (consumer.kind == kTile || consumer.kind == kLibrary)
    return "only a view or a constant scale can move into an operand";
  if (consumer.kind != kGenerated) return {};
  if (producer.kind == kLibrary)
    return SpellOption("products", "generated") + " gives it a generated epilogue";
  if (producer.kind == kTile) {
    return absl::StrCat("an epilogue takes elementwise work, and reductions over at most ",
                        kMaxSpan, " neighbouring columns");
  }
  return {};
}

class Fuser {
 public:
  Fuser(Graph& graph, PassContext& context)
      : graph_(graph), context_(context), clusters_(graph, context) {}

  void Run() {
    MergeAll();
    // A product goes last, and takes whole kernels. Taking the first few nodes of a kernel that it
    // cannot take whole would save nothing, and would often store wider values.
    products_take_kernels_ = true;
    if (has_postponed_) MergeAll();
    if (context_.options.fuse) RecordRefusals();
    OutlineClusters();
  }

 private:
  void MergeAll() {
    for (bool changed = true; changed;) {
      changed = false;
      for (Cluster* cluster : clusters_.InOrder()) {
        while (MergeBestProducer(*cluster)) changed = true;
      }
    }
  }

  // Why the two can never share a launch, or nothing.
  std::string Obstacle(const Cluster& producer, const Cluster& consumer) const {
    using enum Cluster::Kind;
    if (producer.kind == kHost || consumer.kind == kHost) return "one of them runs on the host";
    if (producer.home != consumer.home) {
      Origins homes = producer.home;
      Merge(homes, consumer.home);
      if (std::string off = context_.SwitchedOff(kFuseRule, homes); !off.empty()) return off;
    }
    if (consumer.kind == kLibrary) return "a library call reads its operands from memory";
    if (IsFusedAttention(consumer)) return "attention reads its operands from memory";
    if (IsFusedAttention(producer)) return "attention only permutes its result as it stores it";
    if (consumer.kind == kFused) return "a convolution reads all but cheap work from memory";
    if (consumer.kind == kTile) return "a product reads its operands from memory";
    if (producer.kind == kFused) return "the convolution's epilogue ends before it";
    if (producer.estimate.is_cudnn) return "cuDNN takes no epilogue";
    if (producer.kind == kLibrary) {
      return "cuBLASLt's epilogue takes only a scale, a bias and ReLU (or a 16-bit tanh GELU), on "
             "a product that nothing else reads";
    }
    if (producer.kind == kAlias || consumer.kind == kAlias)
      return "a reshape between them is stored";
    if (producer.from_constants != consumer.from_constants) return "constants are prepared once";
    if (!context_.options.fuse && producer.home != consumer.home) return "fusion is off";
    if (producer.nodes.size() + consumer.nodes.size() > kMaxClusterNodes) {
      return absl::StrCat("a kernel holds at most ", kMaxClusterNodes, " operations");
    }
    return {};
  }

  Estimate Weigh(Cluster& producer, Cluster& consumer) const {
    if (std::string obstacle = Obstacle(producer, consumer); !obstacle.empty()) {
      return {.refusal = std::move(obstacle)};
    }
    if (const Cluster* between = clusters_.Between(producer, consumer)) {
      // Without its name, the refusals of repeated layers are equal.
      const std::string other = between->home.empty() ? "node" : between->home[0]->op_type;
      return {.refusal = absl::StrCat("the ", other, " that needs the first and feeds the second",
                                      " must run between them")};
    }
    const Region merged =
        Region::Of(clusters_.Union(producer, consumer), Region::Literals::kInside);
    Estimate together = EstimateOf(merged, context_);
    if (!together.refusal.empty() && producer.kind == Cluster::Kind::kTile &&
        !absl::StrContains(together.refusal, "epilogue")) {
      return {.refusal = "the product's epilogue cannot take it: " + together.refusal};
    }
    if (producer.home != consumer.home &&
        context_.options.switches.disabled_emitters.contains(together.emitter)) {
      return {.refusal = absl::StrCat(SpellOption("disable-emitter"), " keeps the ",
                                      together.emitter, " emitter from fusing")};
    }
    const double apart = producer.estimate.time_us + consumer.estimate.time_us;
    // Sections are gathered for their product, which computes each on its own columns only.
    const bool gathers =
        std::ranges::any_of(consumer.nodes, [](const Node* node) { return JoinsSections(*node); });
    if (together.refusal.empty() && together.time_us >= apart && !gathers) {
      return {.refusal = absl::StrFormat("one kernel would take %.1f us, and two take %.1f us",
                                         together.time_us, apart)};
    }
    return together;
  }

  // Whether elementwise work is better left to the product in front of it: the product would then
  // store less, or `consumer` would repeat the work for each tap of a window, or would have to
  // store it for others, as a residual sum.
  bool SuitsAnEpilogue(const Cluster& work, const Cluster& consumer) const {
    const auto slides = [](const Node* node) {
      return IsShortDepthwise(*node) || node->op == Op::kWindow;
    };
    if (work.estimate.emitter != "loop" || work.home == consumer.home) return false;
    const Region region = work.region();
    if (region.outputs.size() != 1) return false;
    const Value* result = region.outputs[0];
    const auto is_product = [&](const Value* input) {
      const Cluster* source = clusters_.Of(input->producer);
      return source != nullptr && source->kind == Cluster::Kind::kTile;
    };
    const auto is_gated_product = [&](const Value* input) {
      return is_product(input) && input->type.bytes() == 2 * result->type.bytes() &&
             input->dtype() == result->dtype() &&
             std::ranges::all_of(input->users,
                                 [&](const Node* user) { return clusters_.Of(user) == &work; });
    };
    const auto is_whole_product = [&](const Value* input) {
      return is_product(input) && input->users.size() == 1 &&
             input->type.bytes() == result->type.bytes();
    };
    if (result->users.size() > 1 && std::ranges::any_of(region.inputs, is_gated_product))
      return true;
    if (std::ranges::none_of(region.inputs, is_whole_product)) return false;
    if (std::ranges::any_of(consumer.nodes, slides)) return true;
    // A small sum stays in L2, and costs a row kernel next to nothing.
    constexpr int64_t kLeastResidualBytes = 2 << 20;
    return result->type.bytes() >= kLeastResidualBytes && work.nodes.back()->op == Op::kAdd &&
           IsResidual(result);
  }

  bool MergeBestProducer(Cluster& consumer) {
    ThrowIfInterrupted();
    Cluster* best = nullptr;
    Estimate best_estimate;
    double best_gain = 0;
    for (Cluster* producer : clusters_.Producers(consumer)) {
      const std::pair versions(producer->version, consumer.version);
      if (refusals_.contains(versions)) continue;
      const bool is_later_product =
          producer->kind == Cluster::Kind::kTile && producer->home != consumer.home;
      if (!products_take_kernels_ && (is_later_product || SuitsAnEpilogue(*producer, consumer))) {
        has_postponed_ = true;
        continue;
      }
      Estimate together = Weigh(*producer, consumer);
      if (!together.refusal.empty()) {
        refusals_[versions] = std::move(together.refusal);
        continue;
      }
      const double gain = producer->estimate.time_us - together.time_us;
      if (best == nullptr || gain > best_gain) {
        best = producer;
        best_estimate = together;
        best_gain = gain;
      }
    }
    if (best == nullptr) return false;
    const bool joins_nodes = best->home != consumer.home;
    clusters_.Merge(*best, consumer, std::move(best_estimate));
    if (joins_nodes) {
      context_.remarks.push_back({.kind = Remark::Kind::kFused,
                                  .rule = std::string(kFuseRule),
                                  .origins = Region{.nodes = consumer.nodes}.origins(),
                                  .decision = ++context_.decisions});
    }
    return true;
  }

  void RecordRefusals() {
    for (const Cluster* consumer : clusters_.InOrder()) {
      if (consumer->kind == Cluster::Kind::kAlias) continue;
      std::vector<const Cluster*> recorded;
      for (const Node* node : consumer->nodes) {
        for (const Value* operand : node->operands)
          RecordRefusal(operand, *node, *consumer, recorded);
      }
    }
  }

  void RecordRefusal(const Value* value, const Node& reader, const Cluster& consumer,
                     std::vector<const Cluster*>& recorded) {
    Origins origins = OriginsOfReader(value, reader);
    const Cluster* producer = clusters_.Of(value->producer);
    while (producer != nullptr && producer->kind == Cluster::Kind::kAlias) {
      value = value->producer->operands[0];
      producer = clusters_.Of(value->producer);
    }
    if (producer == nullptr || producer == &consumer || producer->from_constants ||
        std::ranges::count(recorded, producer) > 0) {
      return;
    }
    // A convolution has said itself why its epilogue ends.
    const bool is_generated = consumer.kind == Cluster::Kind::kGenerated;
    if (producer->kind == Cluster::Kind::kFused && !IsFusedAttention(*producer) && is_generated)
      return;
    recorded.push_back(producer);
    Merge(origins, WorkerBefore(value).origins);
    const auto refusal = refusals_.find(std::pair(producer->version, consumer.version));
    std::string reason =
        refusal == refusals_.end() ? Obstacle(*producer, consumer) : refusal->second;
    const bool names_a_switch = reason.starts_with(SpellOption(""));
    context_.remarks.push_back({Remark::Kind::kRefused, std::string(kFuseRule), std::move(origins),
                                std::move(reason),
                                names_a_switch ? "" : AdviceFor(*producer, consumer)});
  }

  // Each cluster moves to the end in turn, so the graph takes the clusters' order.
  void OutlineClusters() {
    const std::vector<Cluster*> ordered = clusters_.InOrder();
    for (const Cluster* cluster : ordered) {
      if (!cluster->needs_schedule()) {
        graph_.nodes().splice(graph_.return_node().position, graph_.nodes(),
                              cluster->nodes[0]->position);
      } else {
        Outline(graph_, cluster->region(), graph_.return_node(), cluster->estimate.emitter);
      }
    }
    graph_.EraseDeadNodes();
  }

  Graph& graph_;
  PassContext& context_;
  Clusters clusters_;
  absl::flat_hash_map<std::pair<int, int>, std::string> refusals_;
  bool products_take_kernels_ = false;
  bool has_postponed_ = false;
};

}  // namespace

Pass FusePass() {
  return {"fuse", [](Graph& graph, PassContext& context) { Fuser(graph, context).Run(); }};
}

}  // namespace opf
