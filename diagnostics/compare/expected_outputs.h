// The outputs that a user expects of a comparison: from files, or from a second model.
#pragma once

#include <vector>

#include "diagnostics/compare/referee.h"

namespace opf {

struct ExpectedResults {
  std::vector<Tensor> pooled;  // For each output. It has no value if nothing is expected of it.
  double tolerance = 0;        // Of what computed them, where that is known.
};

// `given` is how many of the inputs are the user's.
ExpectedResults FindExpectedOutputs(const Referee& referee, size_t given);

struct Agreement {
  Deviation distance;  // Of the fused result from the expected one.
  double tolerance = 0;
  bool holds = true;
};

Agreement JudgeAgreement(Referee& referee, const ExpectedResults& expected, size_t output,
                         const Tensor& fused);

// Whether pooled results disagree with `expected` or, where that is null, break the precision rule.
bool Mismatches(Referee& referee, const std::vector<Tensor>& results,
                const ExpectedResults* expected);
// The same for the results of a program with these options.
bool Mismatches(Referee& referee, const Options& options, const ExpectedResults* expected);

}  // namespace opf
