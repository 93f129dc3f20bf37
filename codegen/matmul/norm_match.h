// Finds a LayerNorm or an RMSNorm of 16-bit rows among primitives.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// standardized(x) * gain + shift, along the last axis.
struct NormMatch {
  Value* x;
  attr::Norm norm;
  std::vector<double> gain, shift;
};

// `y` has the type of x, and nothing else reads the values between the standardized rows and it.
std::optional<NormMatch> MatchNorm(Value* y);

}  // namespace opf
