// Reads a part of a graph as a formula, and gives the formulas of standard operators.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "passes/file/algebra.h"

namespace opf {

// Whether a formula can describe the node.
bool IsAlgebraic(const Node& node);

// The formula of `root`. Only the nodes of `inner` are opened.
Formula ReadFormula(Algebra& algebra, Value* root, const absl::flat_hash_set<const Node*>& inner);

Formula SoftplusFormula(const Formula& x);
Formula MeanFormula(const Formula& x, const Shape& shape, const Ints& axes);
// x / sqrt(mean(x * x) + epsilon)
Formula RmsFormula(const Formula& x, const Shape& shape, const Ints& axes, double epsilon);

}  // namespace opf
