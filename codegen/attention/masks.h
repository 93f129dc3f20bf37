// Masks, whatever their spelling, as the range of keys that each row has. Ordinary kernels compute
// the ranges: once for all layers, and for a constant mask when the plan loads.
#pragma once

#include <array>
#include <vector>

#include "ir/graph/builder.h"
#include "passes/rewrite/attention_match.h"

namespace opf {

// Adds `term` to the logits, or puts it in their place where `condition` is not `keeps_if`.
struct Mask {
  Value* term;
  Value* condition = nullptr;
  bool keeps_if = true;

  auto operator<=>(const Mask&) const = default;
};

struct MaskedScores {
  std::vector<Mask> masks;  // In the order in which they apply.
  Shape shape;              // That they broadcast to.
  Value* unmasked;
  // If `unmasked` is only the scores times a number, that number.
  std::optional<double> scale;
};
MaskedScores PeelMasks(const AttentionMatch& match);
// Whether a term differs from head to head, as a bias for positions does and no mere mask.
bool HasBias(const MaskedScores& masked);

// The scalar that says how many keys are no padding of a bucket, if the run starts with it.
Value* FilledKeys(const AttentionMatch& match);

// The first key that the masks do not hide, the end of those, and whether the masks leave all
// between as they are. Each broadcasts to the shape of the masks.
using KeyRanges = std::array<Value*, 3>;
KeyRanges ComputeKeyRanges(Builder& builder, const MaskedScores& masked);

// Whether finite scores give the masks finite numbers to hide.
bool MasksSeeFiniteScores(const MaskedScores& masked, const AttentionMatch& match);

// While no logit's magnitude reaches this, the weight of a hidden key is zero even in fp32.
double LargestHiddenLogit(const MaskedScores& masked);

}  // namespace opf
