// Makes a Loop node from one iteration, which is built as any other nodes are.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/builder.h"
#include "ir/graph/subgraph.h"

namespace opf {

class LoopTracer {
 public:
  LoopTracer(Builder& builder, std::vector<Value*> first_state);

  // What an iteration starts from. These and all that reads them are dead once the loop is made.
  Expr iteration() const { return builder_.Wrap(stand_ins_[0]); }
  Expr state(size_t index) const { return builder_.Wrap(stand_ins_[index + 1]); }

  // `outputs` are the next state, and then what is stacked. Returns the loop's results, or nothing
  // if the state changes its type. The iteration's values that `stays_outside` names are computed
  // before the loop.
  std::optional<std::vector<Expr>> Finish(const std::vector<Value*>& outputs, const Dim& trips,
                                          bool has_condition,
                                          const ValueTest& stays_outside = {}) const;

 private:
  Builder& builder_;
  std::vector<Value*> first_state_, stand_ins_;
};

// Those of its body too.
bool HasFixedSizes(const Node& node);

// For a loop that goes on after `done` iterations.
void ExpectLoopToEnd(int64_t done);

}  // namespace opf
