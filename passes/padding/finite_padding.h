// Attention weighs its padded values by zero, so they need only be finite. Masking them would take
// a kernel. It is free to zero the padded rows of what they are projected from, which is mostly a
// norm's result.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "ir/graph/graph.h"

namespace opf {

struct FinitePadding {
  absl::flat_hash_set<const Value*> zeroed;
  // The weights and biases on the way, which have been checked.
  absl::flat_hash_set<const Value*> finite_constants;
};

FinitePadding PlanFinitePadding(const Graph& graph);

}  // namespace opf
