// How a GEMM's main loop finds its operands, through the views in front of them.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ir/plan/plan.h"
#include "ir/sizes/index_map.h"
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
  // For A and B: from an element's position to its place in the map's argument.
  std::array<std::vector<IndexMap>, 2> views;
  std::array<bool, 2> is_scattered{};  // See Strides.
  bool is_a_computed = false;   // Element for element, from what its map loads or from `inner`.
  const Node* inner = nullptr;  // A narrow GEMM. The first map is its A, and the third its B.
  // Of a chain: an input like A that it follows from too, and the output that A is.
  std::optional<TensorMap> residual_of_a, stored_a;
  const attr::Parts* parts = nullptr;  // The first map then has the windows of one of them.
  // Of the rows that the first map loads, if they are to be standardized.
  const Node* statistics = nullptr;
  std::optional<int> run_sums;  // The argument with the moments of each of their runs.
  std::optional<int> totals;    // The argument with the sum of each row of their B.
};

// Of an argument with rows of `columns`. None if it has gaps elsewhere than between those.
std::optional<int64_t> PitchOfRows(const std::map<size_t, RowSpacing>& spacings, size_t number,
                                   int64_t columns);

// One operand, through its views. None unless an input of the region holds its evenly spaced rows.
std::optional<TensorMap> MapStoredOperand(const Region& region, const Node& gemm, int operand,
                                          const PassOptions& options);

// None if the region computes one of them in another way.
std::optional<GemmOperands> MapOperands(const Region& region, const Node& gemm,
                                        const PassOptions& options);

}  // namespace opf
