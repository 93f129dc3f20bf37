// Finds the rewrite or fusion that makes a comparison fail.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnostics/compare/reproducer.h"

namespace opf {

struct Bisection {
  enum class Cause {
    kDecision,
    kTuning,       // The plan passes as the cost model chose it.
    kNoDecision,   // It fails before any is taken.
    kExpectation,  // The unfused result differs from what the user expects too.
  };

  Cause cause = Cause::kExpectation;
  std::optional<Remark> culprit;
  int decisions = 0;  // Of the whole plan.
  // A flag and its value, with which the comparison was seen to pass.
  std::vector<std::string> workaround;
  std::optional<Reproducer> reproducer;
};

// For a fused result that mismatches `expected` or, where that is null, the precision rule. Each
// trial takes the plan's own first decisions and no others. No value becomes an output for this,
// since that would change what fuses.
Bisection Bisect(Referee& referee, const ExpectedResults* expected);

}  // namespace opf
