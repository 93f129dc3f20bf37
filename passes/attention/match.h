// Finds attention by its structure: a product, elementwise work, a softmax and a second product.
#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "passes/attention/schedule.h"

namespace opf {

struct AttentionMatch {
  Node* scores;  // The first product.
  Value* logits;
  Zeroes zeroes = Zeroes::kNone;
  // The first product, and all that follows from it before the second.
  absl::flat_hash_set<const Node*> members;
  std::string obstacle;  // Why it cannot be one kernel, or nothing.

  bool Follows(const Value* value) const { return members.contains(value->producer); }
};

// `product` is the second one.
std::optional<AttentionMatch> MatchAttention(const Node& product);

// Looks through changes of the stored type that need not round.
Value* Unrounded(Value* value);

// Matches x * c and x / c for a number c. Gives x, and multiplies `scale`.
Value* Unscaled(Value* value, double& scale);

}  // namespace opf
