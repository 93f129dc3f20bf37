// Activations of the form x * gate(x), which take fewer instructions as a whole than step by step.
#pragma once

#include <optional>

#include "codegen/scalar/scalar_program.h"

namespace opf {

// x * (1 + erf(x * scale)) / 2, with its factors in any order.
struct GeluMatch {
  Scalar x;
  double scale;
};
std::optional<GeluMatch> AsGelu(const ScalarProgram& program, Scalar scalar);

// x * min(relu(ramp), 1), where `ramp` is NaN only if x is.
struct HardGateMatch {
  Scalar x, ramp;
};
std::optional<HardGateMatch> AsHardGate(const ScalarProgram& program, Scalar scalar);

}  // namespace opf
