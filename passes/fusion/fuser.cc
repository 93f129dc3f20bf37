#include "passes/fusion/fuser.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "absl/strings/str_format.h"
#include "ir/graph/walk.h"
#include "passes/fusion/clusters.h"
#include "passes/fusion/refusal_remarks.h"
#include "passes/fusion/stored_statistics.h"
#include "passes/layout/placed_concats.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

constexpr size_t kMaxClusterNodes = 256;
constexpr size_t kMostRankedNeighbours = 16;

// The merges of one stage all come before those of the next.
enum class Stage {
  kWithinNodes,  // The parts of one ONNX node.
  kWithoutAnchors,
  // Anchors go last, and take whole kernels. Taking the first few nodes of a kernel that they
  // cannot take whole would seldom save anything, and would often store wider values.
  kWithAnchors,
};

Stage StageOf(const Cluster& producer, const Cluster& consumer) {
  if (producer.home == consumer.home && !consumer.has_anchor()) return Stage::kWithinNodes;
  return producer.has_anchor() || consumer.has_anchor() ? Stage::kWithAnchors
                                                        : Stage::kWithoutAnchors;
}

bool Grows(const Cluster& cluster) { return cluster.nodes.back()->role == Role::kGrows; }

int64_t StoredBytes(const Cluster& cluster) {
  return RegionAround(cluster.anchor, cluster.nodes).stored_bytes();
}

struct Proposal {
  Cluster* producer;
  Cluster* consumer;
  std::pair<int, int> versions;
  Stage stage;
  Anchor anchor;
  Estimate together;
  // In nanoseconds, so that savings which differ only by rounding go in the graph's order.
  int64_t saved_ns;
  int position;

  bool is_stale() const { return versions != std::pair(producer->version, consumer->version); }
  bool operator<(const Proposal& other) const {
    return std::tie(other.stage, saved_ns, other.position, other.versions) <
           std::tie(stage, other.saved_ns, position, versions);
  }
};

class Fuser {
 public:
  Fuser(Graph& graph, PassContext& context, Emitters emitters, KnownEstimates& known)
      : graph_(graph),
        context_(context),
        emitters_(emitters),
        known_(known),
        clusters_(graph, emitters, context.options) {}

  void Run() {
    for (Cluster* cluster : clusters_.InOrder()) {
      if (cluster->kind != Cluster::Kind::kOpen) continue;
      const OrRefusal<Estimate> alone = EstimateOf(RegionAround(cluster->anchor, cluster->nodes));
      if (!alone) throw Unsupported(Describe(cluster->home), ": ", alone.refusal().reason);
      cluster->estimate = *alone;
    }
    for (const Stage stage : {Stage::kWithinNodes, Stage::kWithoutAnchors, Stage::kWithAnchors})
      MergeAll(stage);
    if (context_.options.fuse)
      RecordRefusals(clusters_, std::bind_front(&Fuser::Explain, this), context_);
    OutlineClusters();
  }

 private:
  OrRefusal<Estimate> EstimateOf(const Region& region) {
    const auto ask = [&] {
      return AskEmitters(region, emitters_, OptionsFor(region, context_.options));
    };
    return IsKeptInFp32(region, context_.options) ? ask() : known_.Find(region, ask);
  }

  void MergeAll(Stage stage) {
    stage_ = stage;
    for (Cluster* consumer : clusters_.InOrder()) {
      for (Cluster* producer : clusters_.Producers(*consumer)) Offer(*producer, *consumer);
    }
    for (DrainQueue(); !crowded_.empty(); DrainQueue()) {
      const auto [cluster, version] = crowded_.front();
      crowded_.pop();
      if (cluster->version == version) MergeNeighboursInTurn(cluster);
    }
  }

  void DrainQueue() {
    while (!queue_.empty()) {
      ThrowIfInterrupted();
      const Proposal best = queue_.top();
      queue_.pop();
      if (best.is_stale()) continue;
      // Other merges may have used up the decisions, or have put a cluster between the two.
      if (std::optional<Refusal> late = Obstacle(*best.producer, *best.consumer)) {
        refusals_.insert_or_assign(best.versions, std::move(*late));
      } else {
        std::optional<Proposal> better = BetterAsEpilogue(best);
        if (!better) better = BetterAsPrologue(best);
        OfferNeighbours(Apply(better.value_or(best)));
      }
    }
  }

  // To rank all neighbours again after each merge would take time with the square of their number.
  // So a cluster with many waits until the others are done.
  void OfferNeighbours(Cluster& cluster) {
    const std::vector<Cluster*> producers = clusters_.Producers(cluster);
    const std::vector<Cluster*> consumers = clusters_.Consumers(cluster);
    if (producers.size() + consumers.size() > kMostRankedNeighbours) {
      crowded_.emplace(&cluster, cluster.version);
      return;
    }
    for (Cluster* producer : producers) Offer(*producer, cluster);
    for (Cluster* consumer : consumers) Offer(cluster, *consumer);
  }

  void MergeNeighboursInTurn(Cluster* cluster) {
    const int version = cluster->version;
    const auto merge = [&](Cluster& producer, Cluster& consumer) {
      ThrowIfInterrupted();
      if (StageOf(producer, consumer) > stage_) return;
      if (const auto proposal = Propose(producer, consumer)) cluster = &Apply(*proposal);
    };
    for (Cluster* producer : clusters_.Producers(*cluster)) merge(*producer, *cluster);
    for (Cluster* consumer : clusters_.Consumers(*cluster)) merge(*cluster, *consumer);
    if (cluster->version != version) OfferNeighbours(*cluster);
  }

  void Offer(Cluster& producer, Cluster& consumer) {
    if (StageOf(producer, consumer) > stage_) return;
    if (const std::optional<Proposal> proposal = Propose(producer, consumer))
      queue_.push(*proposal);
  }

  std::optional<Proposal> Propose(Cluster& producer, Cluster& consumer) {
    const std::pair versions(producer.version, consumer.version);
    if (refusals_.contains(versions)) return std::nullopt;
    const OrRefusal<Proposal> proposal = Weigh(producer, consumer);
    if (proposal) return *proposal;
    refusals_.emplace(versions, proposal.refusal());
    return std::nullopt;
  }

  // Work between an anchor and another kernel can join only one of them, so the anchor need not
  // wait for its stage if it saves more. A residual sum, or a gate that halves what is stored,
  // does.
  std::optional<Proposal> BetterAsEpilogue(const Proposal& merge) {
    if (merge.stage != Stage::kWithoutAnchors ||
        merge.producer->estimate.emitter->kind() != EmitterKind::kLoop) {
      return std::nullopt;
    }
    for (Cluster* anchored : clusters_.Producers(*merge.producer)) {
      // One merge does not show what wider values would cost their other readers.
      if (!anchored->has_anchor() || StoredBytes(*merge.producer) > StoredBytes(*anchored))
        continue;
      const std::optional<Proposal> other = Propose(*anchored, *merge.producer);
      if (other && (other->saved_ns >= merge.saved_ns || FinishesPart(*anchored, merge)))
        return other;
    }
    return std::nullopt;
  }

  // Likewise for work on an anchor's operand, such as a scale that the kernel of its factors could
  // also apply.
  std::optional<Proposal> BetterAsPrologue(const Proposal& merge) {
    const bool gives_factors = merge.producer->estimate.emitter->kind() != EmitterKind::kLoop ||
                               StoredBytes(*merge.producer) < StoredBytes(*merge.consumer);
    if (merge.stage != Stage::kWithoutAnchors || !gives_factors ||
        merge.consumer->estimate.emitter->kind() != EmitterKind::kLoop) {
      return std::nullopt;
    }
    const std::vector<Cluster*> readers = clusters_.Consumers(*merge.consumer);
    if (readers.size() != 1 || !readers[0]->has_anchor()) return std::nullopt;
    const std::optional<Proposal> other = Propose(*merge.consumer, *readers[0]);
    return other && other->saved_ns > merge.saved_ns ? other : std::nullopt;
  }

  // A Concat of finished parts needs no kernel, which one merge does not show.
  bool FinishesPart(const Cluster& anchored, const Proposal& merge) const {
    const auto is_concat = [](const Node* node) {
      return node->op == Op::kConcat && node->role != Role::kColumnSections;
    };
    const std::vector<Value*> parts = RegionAround({}, merge.producer->nodes).outputs;
    return parts.size() == 1 && parts[0]->users.size() == 1 && is_concat(parts[0]->users[0]) &&
           clusters_.Consumers(anchored).size() == 1;
  }

  Cluster& Apply(const Proposal& merge) {
    Cluster& merged = *merge.consumer;
    const bool joins_nodes = merge.producer->home != merged.home;
    clusters_.Merge(*merge.producer, merged, merge.anchor, merge.together);
    if (joins_nodes) {
      context_.remarks.push_back({.kind = Remark::Kind::kFused,
                                  .rule = std::string(kFuseRule),
                                  .origins = Region{.nodes = merged.nodes}.origins(),
                                  .decision = ++context_.decisions});
    }
    return merged;
  }

  // What keeps two clusters apart, wherever they lie and whatever an emitter would say.
  std::optional<Refusal> FixedObstacle(const Cluster& producer, const Cluster& consumer) const {
    using enum Cluster::Kind;
    using Why = Refusal::Kind;
    if (producer.kind == kStep || consumer.kind == kStep) {
      if ((producer.kind == kStep ? producer : consumer).nodes[0]->op == Op::kLoop)
        return Refusal{Why::kStep, "one of them is a loop, whose body has kernels of its own"};
      return Refusal{Why::kStep, "a BitCast reads its bytes from memory"};
    }
    if (producer.home != consumer.home) {
      Origins homes = producer.home;
      Merge(homes, consumer.home);
      if (std::string off = context_.SwitchedOff(kFuseRule, homes); !off.empty())
        return Refusal{Why::kSwitchedOff, std::move(off)};
      if (!context_.options.fuse) return Refusal{Why::kSwitchedOff, "fusion is off"};
    }
    if (Grows(producer) || Grows(consumer))
      return Refusal{Why::kStep, "a Concat that grows takes its parts in place"};
    if (producer.has_anchor() && producer.anchor.emitter->StoresWithGaps() &&
        OnlyJoinsParts(consumer))
      return Refusal{Why::kStep, "the Concat takes its parts in place"};
    if (consumer.kind == kClosed || (consumer.has_anchor() && producer.has_anchor() &&
                                     !producer.anchor.emitter->MayHold(*consumer.anchor.node))) {
      return consumer.anchor.emitter->RefusePrologue();
    }
    if (producer.kind == kClosed) return producer.anchor.emitter->RefuseEpilogue();
    if (producer.kind == kAlias || consumer.kind == kAlias) return StoredReshape();
    if (producer.from_constants != consumer.from_constants)
      return Refusal{Why::kPreparedOnce, "constants are prepared once"};
    if (producer.nodes.size() + consumer.nodes.size() > kMaxClusterNodes) {
      return Refusal{Why::kTooLarge,
                     absl::StrCat("a kernel holds at most ", kMaxClusterNodes, " operations")};
    }
    return std::nullopt;
  }

  // An epilogue that took such a Concat would have to copy the other parts.
  static bool OnlyJoinsParts(const Cluster& cluster) {
    const auto is_concat = [](const Node* node) { return node->op == Op::kConcat; };
    const auto concat = std::ranges::find_if(cluster.nodes, is_concat);
    const auto is_computed = [](const Value* part) {
      const Value* source = BeforeReshapes(part);
      return source->producer->op != Op::kInput && source->constant() == nullptr;
    };
    return concat != cluster.nodes.end() && (*concat)->role != Role::kColumnSections &&
           std::ranges::all_of(
               cluster.nodes,
               [&](const Node* node) { return node == *concat || node->op == Op::kReshape; }) &&
           std::ranges::all_of((*concat)->operands, is_computed) && HasPlaceableParts(**concat);
  }

  static Refusal StoredReshape() {
    return {Refusal::Kind::kStoredView, "a reshape between them is stored"};
  }

  std::optional<Refusal> Obstacle(Cluster& producer, Cluster& consumer) const {
    if (std::optional<Refusal> fixed = FixedObstacle(producer, consumer)) return fixed;
    const Cluster* between = clusters_.Between(producer, consumer);
    if (between == nullptr) return std::nullopt;
    // Without its name, the refusals of repeated layers are equal.
    return Refusal{
        Refusal::Kind::kCycle,
        absl::StrCat("the ", between->home.empty() ? "node" : between->home[0]->op_type,
                     " that needs the first and feeds the second must run between them")};
  }

  OrRefusal<Proposal> Weigh(Cluster& producer, Cluster& consumer) {
    if (std::optional<Refusal> obstacle = Obstacle(producer, consumer)) return *obstacle;
    const Anchor anchor = producer.has_anchor() ? producer.anchor : consumer.anchor;
    const OrRefusal<Estimate> together =
        EstimateOf(RegionAround(anchor, clusters_.Union(producer, consumer)));
    if (!together) return together.refusal();
    const std::string_view emitter = Name(together->emitter->kind());
    if (producer.home != consumer.home &&
        context_.options.switches.disabled_emitters.contains(emitter)) {
      return Refusal{Refusal::Kind::kSwitchedOff,
                     absl::StrCat(SpellOption("disable-emitter"), " keeps the ", emitter,
                                  " emitter from fusing")};
    }
    const double apart_us = producer.estimate.cost.time_us + consumer.estimate.cost.time_us;
    // Sections are gathered for their GEMM, which computes each on its own columns only.
    const bool gathers = std::ranges::any_of(
        consumer.nodes, [](const Node* node) { return node->role == Role::kColumnSections; });
    if (together->cost.time_us >= apart_us && !gathers) {
      return Refusal{Refusal::Kind::kSlower,
                     absl::StrFormat("one kernel would take %.1f us, and two take %.1f us",
                                     together->cost.time_us, apart_us)};
    }
    return Proposal{.producer = &producer,
                    .consumer = &consumer,
                    .versions = {producer.version, consumer.version},
                    .stage = StageOf(producer, consumer),
                    .anchor = anchor,
                    .together = *together,
                    .saved_ns = std::llround((apart_us - together->cost.time_us) * 1e3),
                    .position = consumer.position};
  }

  // Those that were never weighed have a reshape between them.
  Refusal Explain(const Cluster& producer, const Cluster& consumer) const {
    const auto weighed = refusals_.find(std::pair(producer.version, consumer.version));
    if (weighed != refusals_.end()) return weighed->second;
    return FixedObstacle(producer, consumer)
        .value_or(consumer.has_anchor() ? consumer.anchor.emitter->RefusePrologue()
                                        : StoredReshape());
  }

  // Each cluster moves to the end in turn, so the graph takes the clusters' order.
  void OutlineClusters() {
    for (const Cluster* cluster : clusters_.InOrder()) {
      if (cluster->kind == Cluster::Kind::kOpen) {
        Outline(graph_, RegionAround(cluster->anchor, cluster->nodes), graph_.return_node(),
                cluster->estimate.emitter->kind());
      } else {
        graph_.nodes().splice(graph_.return_node().position, graph_.nodes(),
                              cluster->nodes[0]->position);
      }
    }
    graph_.EraseDeadNodes();
  }

  Graph& graph_;
  PassContext& context_;
  Emitters emitters_;
  KnownEstimates& known_;
  Clusters clusters_;
  Stage stage_ = Stage::kWithinNodes;
  std::priority_queue<Proposal> queue_;
  std::queue<std::pair<Cluster*, int>> crowded_;                // With their versions.
  absl::flat_hash_map<std::pair<int, int>, Refusal> refusals_;  // By the versions of two clusters.
};

}  // namespace

Pass FusePass(Emitters emitters, std::shared_ptr<KnownEstimates> known) {
  return {"fuse", [emitters, known = std::move(known)](Graph& graph, PassContext& context) {
            Fuser(graph, context, emitters, *known).Run();
            TakeStatisticsAsStored(graph);
          }};
}

}  // namespace opf
