// A model, or one stage of it, imported once with its free sizes as symbols.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "engine/options.h"
#include "passes/padding/pad_graph.h"
#include "passes/padding/size_guards.h"

namespace opf {

// The rough cost of work, which says how much padding is affordable.
struct WorkRates {
  double launch_us, bytes_per_us, repacked_bytes_per_us, fp16_flops_per_us, fp32_flops_per_us;

  static WorkRates OfGpu(const DeviceDescription& device, Precision precision);
  static WorkRates OfCpu();
};

class SymbolicModel {
 public:
  // Null if a node needs to know a size, or if data decides one.
  static std::shared_ptr<const SymbolicModel> From(const SourceModel& model,
                                                   const Bindings& bindings,
                                                   const PassOptions& options,
                                                   const WorkRates& rates);

  // The first outputs of `graph` are the values of `counts`. Null as above.
  static std::shared_ptr<const SymbolicModel> From(Graph graph, std::vector<Count> counts,
                                                   bool is_last, const PassOptions& options,
                                                   const WorkRates& rates);

  const Graph& graph() const { return graph_; }
  const std::vector<SizeGuard>& guards() const { return guards_; }
  // Whether an input's elements give indices along an axis of free size.
  bool has_indices_into_free_sizes() const { return has_indices_into_free_sizes_; }
  const std::vector<Count>& counts() const { return counts_; }
  // Whether the host must read them. They are then the graph's last output.
  bool gives_counts() const { return gives_counts_; }
  // The sizes that a run must know at its start.
  const std::set<std::string>& symbols() const { return symbols_; }
  // Its counts that `sizes` lacks are at their bounds.
  SizeValues WithCounts(SizeValues sizes) const;
  // It checks the guards on its counts only if `sizes` has those.
  bool Takes(const SizeValues& sizes) const;

  double RunUs(const SizeValues& sizes) const { return run_.Us(WithCounts(sizes)); }
  // The count to wait for, if computing up to the bounds would take much longer than that.
  const Count* FindCostlyCount(const SizeValues& sizes) const;
  // Whether moving the inputs and outputs in and out of padded buffers costs little.
  bool AffordsRepacking(const SizeValues& sizes) const;

  PaddedGraph Pad(const SizeBox& box) const { return PadGraph(graph_, finite_, box, counts_); }

 private:
  // A time, as a weighted sum of products of sizes.
  class Work {
   public:
    void Add(const Dim& count, double us_each);
    double Us(const SizeValues& sizes) const;

   private:
    std::map<std::string, std::pair<Dim, double>> terms_;
  };

  SymbolicModel(Graph graph, std::vector<SizeGuard> guards, std::vector<Count> counts, bool is_last,
                const WorkRates& rates);
  bool DependsOnCounts(const Dim& dim) const;
  bool NeedsCountsOnHost() const;
  void AddWork(const Node& node, const Dim& repeats, const WorkRates& rates);

  Graph graph_;
  FinitePadding finite_;
  std::vector<Count> counts_;
  std::vector<SizeGuard> guards_, count_guards_;
  std::set<std::string> symbols_;
  bool gives_counts_;
  bool has_indices_into_free_sizes_;
  double launch_us_;
  Work run_, repacking_;
};

}  // namespace opf
