// A model whose shapes or branches depend on data runs in stages. Each ends where the importer
// asks a question, and the rest of the model is imported with the reply known.
//
// Tensors pass between stages in numbered slots: first the model's inputs, and then, for each
// stage in turn, its outputs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "frontend/import/importer.h"
#include "ir/graph/subgraph.h"

namespace opf {

using Slots = std::vector<size_t>;

// How a stage joins the others.
struct Wiring {
  Slots inputs;
  std::optional<size_t> asked;  // It holds the reply. The last stage has none.
};

struct StageGraph {
  Graph graph;  // It has no outputs if earlier slots hold all that is asked.
  Wiring wiring;
};

// Cuts the graph of one import. It must see each of that import's questions, in order.
class StageCutter {
 public:
  // What the question needs and no slot holds. It also gives out what later stages will read, so
  // that they need not compute it again. `counts` are its first outputs, and get no slots.
  StageGraph Cut(const Question& question, const std::vector<Value*>& counts = {});
  // The last stage, which gives the model's outputs.
  StageGraph Finish(Graph graph);
  // The same for an import with symbolic counts.
  StageGraph Finish(const Graph& graph, std::span<Value* const> outputs,
                    std::vector<Value*> counts);

 private:
  void Hold(const std::vector<Value*>& values);
  std::vector<Value*> OutputsFor(const Question& question, std::vector<Value*> roots) const;
  StageGraph StageFor(const std::vector<Value*>& outputs) const;
  ValueTest IsHeld() const;

  bool has_cut_ = false;
  absl::flat_hash_map<const Value*, size_t> slots_;
};

}  // namespace opf
