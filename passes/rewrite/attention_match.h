// Finds attention by its structure: a matmul, elementwise work, a softmax and a second matmul.
// The softmax may be primitives, as in a plan, or a composite, as in a file.
#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "ir/graph/graph.h"

namespace opf {

// Which rows give zeros rather than NaN: those whose logits are all minus infinity, or any.
enum class Zeroes { kNone, kBlindRows, kNaNRows };

struct AttentionMatch {
  Node* scores;  // The first matmul.
  Value* logits;
  Zeroes zeroes = Zeroes::kNone;
  // The first matmul, and all that follows from it before the second.
  absl::flat_hash_set<const Node*> members;
  std::string obstacle;  // Why it cannot be one kernel, or nothing.

  bool Follows(const Value* value) const { return members.contains(value->producer); }
};

// `matmul` is the second one.
std::optional<AttentionMatch> MatchAttention(const Node& matmul);

// Looks through changes of the stored type that need not round.
Value* Unrounded(Value* value);

// Matches x * c and x / c for a number c. Gives x, and multiplies `scale`.
Value* Unscaled(Value* value, double& scale);

}  // namespace opf
