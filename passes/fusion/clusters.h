// A partition of a graph's nodes into launches, kept in an order in which they can run.
#pragma once

#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "passes/fusion/emitter.h"

namespace opf {

struct Cluster {
  enum class Kind {
    kOpen,    // It may still grow.
    kClosed,  // A fusion that has chosen its neighbours early.
    kStep,    // Of its own in the plan: a BitCast or a loop.
    kAlias,   // A Reshape, which shares its operand's buffer.
  };

  Kind kind;
  std::vector<const Node*> nodes;  // In the graph's order. Empty once merged into another.
  Origins home;                    // Of the node that it grew from.
  Anchor anchor;
  bool from_constants = false;
  Estimate estimate;
  int position = 0;
  int version = 0;  // Unique to each state of each cluster.

  bool has_anchor() const { return anchor.emitter != nullptr; }
};

// A library call or a hand-written kernel reads a single number like any input, and a generated
// kernel holds it in its source.
Region RegionAround(const Anchor& anchor, std::vector<const Node*> nodes);

class Clusters {
 public:
  // Gives each computing node a cluster, with private copies of the views that it reads through.
  Clusters(Graph& graph, Emitters emitters, const PassOptions& options);

  std::vector<Cluster*> InOrder();
  // Null for inputs, constants and the seed.
  Cluster* Of(const Node* node) const;
  std::vector<Cluster*> Producers(const Cluster& cluster) const;
  std::vector<Cluster*> Consumers(const Cluster& cluster) const;

  std::vector<const Node*> Union(const Cluster& a, const Cluster& b) const;
  // A cluster that needs `producer` and is needed by `consumer`, if there is one.
  const Cluster* Between(Cluster& producer, Cluster& consumer) const;
  // Moves `producer` into `consumer`. Nothing may lie between them.
  void Merge(Cluster& producer, Cluster& consumer, Anchor anchor, const Estimate& estimate);

 private:
  void Seed(Graph& graph, Node& node, Emitters emitters, const PassOptions& options);
  const Cluster* BetweenFromBehind(const Cluster& producer, const Cluster& consumer) const;
  std::vector<Cluster*> Reachable(Cluster& from, const Cluster& limit) const;

  std::deque<Cluster> clusters_;
  absl::flat_hash_map<const Node*, Cluster*> cluster_of_;
  absl::flat_hash_map<const Node*, int> order_;
  int versions_ = 0;
};

}  // namespace opf
