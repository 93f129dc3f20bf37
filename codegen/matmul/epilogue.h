// The scalar programs of a GEMM's epilogue. Each has a refusal if the region does not suit it.
#pragma once

#include <optional>
#include <vector>

#include "codegen/matmul/schedule.h"

namespace opf {

// Over the variables `row`, `subtile`, `lane` and `in_range`, with the sums as one more input.
ScalarProgram ScalarizeSubtiles(const GemmSchedule& schedule);

// The epilogue of a schedule with `results`. It takes the sums from `own` on at `row` and
// `pair`, and hands two elements of each to `give`. It takes the two of `staged_input` from
// `staged`.
ScalarProgram ScalarizePair(const GemmSchedule& schedule, std::optional<int> staged_input = {});

// It takes the sums `own` at `row`, `run` within the section and `quad`, and hands as many to
// `give`.
struct FragmentTransform {
  int64_t first_run;
  ScalarProgram program;
};
std::vector<FragmentTransform> ScalarizeTransforms(const GemmSchedule& schedule);

}  // namespace opf
