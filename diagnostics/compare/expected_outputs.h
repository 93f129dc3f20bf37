// The outputs that a user expects of a comparison: from files, or from a second model.
#pragma once

#include <vector>

#include "diagnostics/compare/second_model.h"

namespace opf {

// Another runtime rounds in other places, and may use approximate functions.
inline constexpr double kTolerancesOfOthers = 10;

struct ExpectedResults {
  std::vector<Tensor> pooled;  // For each output. It has no value if nothing is expected of it.
  double tolerance = 0;        // Of what computed them, where that is known.
};

// Throws for options that contradict each other, or that nothing would use.
void CheckExpectations(const Options& options);

// From the files that the options name, if any. `given` is how many of the inputs are the user's.
ExpectedResults ReadExpectedOutputs(const Referee& referee, size_t given);
ExpectedResults ExpectedOf(SecondModel& second, const Referee& referee);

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
