#include "passes/fusion/clusters.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace opf {
namespace {

constexpr int kMaxCopiedViews = 16;

// Storing its result would only take more bytes.
bool Widens(const Node& node) {
  return (node.op == Op::kConvert || node.op == Op::kCast) && IsHalf(node.operands[0]->dtype()) &&
         node.result()->dtype() == DType::kF32;
}

// Gives `user` its own copies of up to `limit` views in front of an operand.
void CopyViews(Graph& graph, Node& user, size_t operand, int limit,
               std::vector<const Node*>& copies) {
  Node& view = *user.operands[operand]->producer;
  const bool pads_windows = view.op == Op::kPad && user.op == Op::kWindow && limit == 1;
  const bool widens = Widens(view) && view.origins == user.origins && limit == kMaxCopiedViews;
  if (limit == 0 || (!IsView(view.op) && view.op != Op::kIota && !pads_windows && !widens)) return;
  Node& copy = graph.InsertCopy(user, view, view.operands);
  Graph::SetOperand(user, operand, copy.result());
  graph.EraseIfDead(view);
  if (!copy.operands.empty()) CopyViews(graph, copy, 0, limit - 1, copies);
  copies.push_back(&copy);
}

// Its own copy reads the same views of A as it does.
void TakeStatistics(Graph& graph, Node& gemm, std::vector<const Node*>& members) {
  Node& statistics = *gemm.operands[2]->producer;
  std::vector<Value*> operands = statistics.operands;
  operands[0] = gemm.operands[0];
  const Node& copy = graph.InsertCopy(gemm, statistics, std::move(operands));
  Graph::ReplaceUses(statistics.result(), copy.result());
  graph.EraseIfDead(statistics);
  members.push_back(&copy);
}

// How many of the `limit` views in front of an operand come before one that must be stored.
int ViewsBeforeIsolated(const Node& user, size_t operand, int limit, const NodeNames& isolated) {
  const Node* view = user.operands[operand]->producer;
  for (int count = 0; count < limit && !view->operands.empty(); ++count) {
    if (IsView(view->op) && view->origins != user.origins && isolated.IncludesAny(view->origins))
      return count;
    view = view->operands[0]->producer;
  }
  return limit;
}

// Each of them once, in the order in which they come, and neither null nor `self`.
std::vector<Cluster*> Distinct(std::vector<Cluster*> clusters, const Cluster& self) {
  constexpr size_t kMostSearched = 32;
  absl::flat_hash_set<const Cluster*> seen;
  auto end = clusters.begin();
  for (Cluster* cluster : clusters) {
    if (cluster == nullptr || cluster == &self) continue;
    const bool is_new = clusters.size() > kMostSearched
                            ? seen.insert(cluster).second
                            : std::find(clusters.begin(), end, cluster) == end;
    if (is_new) *end++ = cluster;
  }
  clusters.erase(end, clusters.end());
  return clusters;
}

bool HasManyReaders(const Cluster& cluster) {
  constexpr size_t kFewReaders = 32;
  return std::ranges::any_of(
      cluster.nodes, [](const Node* node) { return node->result()->users.size() > kFewReaders; });
}

}  // namespace

Region RegionAround(const Anchor& anchor, std::vector<const Node*> nodes) {
  const bool reads_all =
      anchor.emitter != nullptr &&
      (IsLibrary(anchor.emitter->kind()) || anchor.emitter->kind() == EmitterKind::kIndexing);
  return Region::Of(std::move(nodes),
                    reads_all ? Region::Literals::kInputs : Region::Literals::kInside);
}

Clusters::Clusters(Graph& graph, Emitters emitters, const PassOptions& options) {
  // Backwards, so that a view is gone by its turn if every reader has taken a copy.
  for (auto after = graph.return_node().position; after != graph.nodes().begin();) {
    Node& node = *--after;
    const bool is_stored =
        node.op == Op::kInput || node.op == Op::kConstant || node.op == Op::kSeed;
    if (!is_stored && !cluster_of_.contains(&node)) {
      Seed(graph, node, emitters, options.For(node.origins));
    }
  }
  std::ranges::reverse(clusters_);
  for (const Node& node : graph.nodes()) order_.emplace(&node, order_.size());
  for (Cluster& cluster : clusters_) {
    for (const Node* node : cluster.nodes) cluster_of_[node] = &cluster;
    cluster.position = cluster.version = versions_++;
    const Region region = cluster.kind == Cluster::Kind::kOpen
                              ? RegionAround(cluster.anchor, cluster.nodes)
                              : Region::Of(cluster.nodes, Region::Literals::kInputs);
    cluster.from_constants = std::ranges::all_of(region.inputs, [&](const Value* input) {
      const Cluster* producer = Of(input->producer);
      return input->constant() != nullptr || (producer != nullptr && producer->from_constants);
    });
    // Without inputs it is cheaper to compute in place than to store.
    if (cluster.kind == Cluster::Kind::kStep || region.inputs.empty() || region.Unpacks())
      cluster.from_constants = false;
  }
}

void Clusters::Seed(Graph& graph, Node& node, Emitters emitters, const PassOptions& options) {
  const NodeNames& isolated = options.switches.isolated;
  Cluster cluster{.kind = Cluster::Kind::kOpen,
                  .home = node.origins,
                  .anchor = FindAnchor(std::vector<const Node*>{&node}, emitters, options)};
  if (node.op == Op::kBitCast || node.op == Op::kLoop) {
    cluster.kind = Cluster::Kind::kStep;
  } else if (node.op == Op::kFusion) {
    cluster.kind = Cluster::Kind::kClosed;
    cluster.anchor = {*std::ranges::find(emitters, node.fusion().emitter, &Emitter::kind), &node};
  } else if (node.op == Op::kReshape) {
    cluster.kind = Cluster::Kind::kAlias;
  } else if (cluster.has_anchor()) {
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      // It may be unable to read through only some of them.
      const int views = cluster.anchor.emitter->ReadableViews(node, i, options);
      if (ViewsBeforeIsolated(node, i, views, isolated) == views)
        CopyViews(graph, node, i, views, cluster.nodes);
    }
    if (node.op == Op::kNormedGemm) TakeStatistics(graph, node, cluster.nodes);
  } else {
    for (size_t i = 0; i < node.operands.size(); ++i)
      CopyViews(graph, node, i, ViewsBeforeIsolated(node, i, kMaxCopiedViews, isolated),
                cluster.nodes);
  }
  cluster.nodes.push_back(&node);
  for (const Node* member : cluster.nodes) cluster_of_[member] = nullptr;
  clusters_.push_back(std::move(cluster));
}

std::vector<Cluster*> Clusters::InOrder() {
  std::vector<Cluster*> ordered;
  for (Cluster& cluster : clusters_) {
    if (!cluster.nodes.empty()) ordered.push_back(&cluster);
  }
  std::ranges::sort(ordered, {}, &Cluster::position);
  return ordered;
}

Cluster* Clusters::Of(const Node* node) const {
  const auto found = cluster_of_.find(node);
  return found == cluster_of_.end() ? nullptr : found->second;
}

std::vector<Cluster*> Clusters::Producers(const Cluster& cluster) const {
  std::vector<Cluster*> producers;
  for (const Node* node : cluster.nodes) {
    for (const Value* operand : node->operands) producers.push_back(Of(operand->producer));
  }
  return Distinct(std::move(producers), cluster);
}

std::vector<Cluster*> Clusters::Consumers(const Cluster& cluster) const {
  std::vector<Cluster*> consumers;
  for (const Node* node : cluster.nodes) {
    for (const auto& result : node->results) {
      for (const Node* user : result->users) consumers.push_back(Of(user));
    }
  }
  return Distinct(std::move(consumers), cluster);
}

std::vector<const Node*> Clusters::Union(const Cluster& a, const Cluster& b) const {
  std::vector<const Node*> nodes;
  const auto order = [&](const Node* node) { return order_.at(node); };
  std::ranges::merge(a.nodes, b.nodes, std::back_inserter(nodes), {}, order, order);
  return nodes;
}

// The clusters positioned between `from` and `limit` that a path from `from` leads to, following
// edges in the direction of `limit`.
std::vector<Cluster*> Clusters::Reachable(Cluster& from, const Cluster& limit) const {
  const bool forward = from.position < limit.position;
  std::vector<Cluster*> reached = {&from};
  absl::flat_hash_set<const Cluster*> seen = {&limit};
  for (size_t i = 0; i < reached.size(); ++i) {
    for (Cluster* next : forward ? Consumers(*reached[i]) : Producers(*reached[i])) {
      if ((next->position < limit.position) == forward && seen.insert(next).second)
        reached.push_back(next);
    }
  }
  reached.erase(reached.begin());
  std::ranges::sort(reached, {}, &Cluster::position);
  return reached;
}

// It ends at the nearest ancestor that reads the producer.
const Cluster* Clusters::BetweenFromBehind(const Cluster& producer, const Cluster& consumer) const {
  struct Ancestor {
    const Cluster* cluster;
    const Cluster* through;  // A producer of the consumer.
  };
  std::vector<Ancestor> reached = {{&consumer, nullptr}};
  absl::flat_hash_set<const Cluster*> seen;
  for (size_t i = 0; i < reached.size(); ++i) {
    const auto [cluster, through] = reached[i];
    for (const Cluster* next : Producers(*cluster)) {
      if (next == &producer && through != nullptr) return through;
      if (next->position > producer.position && seen.insert(next).second)
        reached.push_back({next, through != nullptr ? through : next});
    }
  }
  return nullptr;
}

const Cluster* Clusters::Between(Cluster& producer, Cluster& consumer) const {
  if (HasManyReaders(producer)) return BetweenFromBehind(producer, consumer);
  const std::vector<Cluster*> needed = Producers(consumer);
  for (const Cluster* dependent : Reachable(producer, consumer)) {
    if (std::ranges::count(needed, dependent) > 0) return dependent;
  }
  return nullptr;
}

void Clusters::Merge(Cluster& producer, Cluster& consumer, Anchor anchor,
                     const Estimate& estimate) {
  // What the consumer needs moves up and what needs the producer moves down, as in Pearce and
  // Kelly's dynamic topological sort.
  const std::vector<Cluster*> earlier = Reachable(consumer, producer);
  const std::vector<Cluster*> later = Reachable(producer, consumer);
  std::vector<Cluster*> moved = earlier;
  moved.insert(moved.end(), {&producer, &consumer});
  moved.insert(moved.end(), later.begin(), later.end());
  std::vector<int> positions;
  positions.reserve(moved.size());
  for (const Cluster* cluster : moved) positions.push_back(cluster->position);
  std::ranges::sort(positions);
  for (size_t i = 0; i < moved.size(); ++i) moved[i]->position = positions[i];

  for (const Node* node : producer.nodes) cluster_of_[node] = &consumer;
  consumer.nodes = Union(producer, consumer);
  producer.nodes.clear();
  producer.version = versions_++;
  consumer.anchor = anchor;
  consumer.estimate = estimate;
  consumer.version = versions_++;
}

}  // namespace opf
