// What the GEMM emitter can take: one GEMM, and as its epilogue whatever needs only a few
// neighbouring columns of a row at once.
#pragma once

#include <optional>

#include "codegen/matmul/operands.h"
#include "codegen/matmul/problem.h"
#include "codegen/scalar/scalar_program.h"

namespace opf {

// The most columns that an epilogue sees at once.
inline constexpr int64_t kMaxSubtile = 64;
inline constexpr int64_t kMaxTransformWidth = 128;

struct GemmSchedule {
  GemmProblem problem;
  Region region;  // Without a bound of its result, its squares, A itself, or the statistics of A.
  bool stores_statistics = false;
  std::optional<Op> bound;  // That bound's.
  Value* accumulators;
  Value* sums;  // What the epilogue starts from: the GEMM's result, or its transformed sections.
  GemmOperands operands;
  // The epilogue takes `subtile` neighbouring sums at once, in `lanes` threads.
  int64_t subtile = 1, lanes = 1;
  int64_t transform_width = 0;  // See TransformFragments in kernels/matmul/tiles.cuh.
  ScalarProgram epilogue;
  // If there are one or two like results, element for element or of gated runs of 8, and their rows
  // are whole vectors.
  std::vector<TensorMap> results;
  // An input of its type that is read element for element, such as a residual. TMA can load that.
  std::optional<int> residual;
  Cost cost;
};

OrRefusal<GemmSchedule> ScheduleGemm(const Region& region, const Node& gemm,
                                     const PassOptions& options);

Refusal GemmReadsFromMemory();
Refusal GemmEpilogueRefusal(std::string reason);

}  // namespace opf
