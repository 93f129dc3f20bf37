// How a GEMM's main loop finds its operands, through the views in front of them.
#pragma once

#include <optional>
#include <vector>

#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

// Whether TMA reads `a`, a first operand, as the windows of an image.
bool ReadsWindows(const Value* a, const PassOptions& options);

// How many of the views in front of an operand, and a Pad before windows, it can read through.
int GemmReadableViews(const Node& gemm, int operand, const PassOptions& options);

struct GemmOperands {
  // A and B as tensor cores read them, and then the fp32 operands that halves came from, or B's low
  // parts.
  std::vector<TensorMap> maps;
  std::vector<int> scalings;  // The arguments that hold the units of halves, a Tf32Range, or scales
                              // and zero points.
  std::optional<int> matrices_of_b;  // The argument that says which of them each matrix of A takes.
};
// None if the region computes one of them.
std::optional<GemmOperands> MapOperands(const Region& region, const Node& gemm,
                                        const PassOptions& options);

}  // namespace opf
