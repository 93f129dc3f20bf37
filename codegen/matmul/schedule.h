// What the tile emitter can take: one product on tensor cores, and as its epilogue whatever needs
// only a few neighbouring columns of a row at once.
#pragma once

#include <optional>
#include <vector>

#include "ir/plan/plan.h"
#include "passes/pass.h"
#include "codegen/matmul/cost.h"
#include "passes/fusion/region.h"
#include "codegen/scalar/scalar_program.h"

namespace opf {

// TMA and cp.async read rows that start at multiples of this many bytes.
inline constexpr int64_t kTileAlignment = 16;
// The most columns that an epilogue sees at once.
inline constexpr int64_t kMaxSpan = 64;
inline constexpr int64_t kMaxMixSpan = 128;

// Whether the legalizer should make `matmul` a tile product.
bool WantsTiles(const Node& matmul, const PassOptions& options);

// Along K, because the small sums of three tf32 products truncate all the way.
inline constexpr int64_t kLongestTf32Parts = 8192;
ProductForm ChooseForm(const ProductProblem& problem, DType operands, const PassOptions& options);

// The legalizer marks a MatMul with this text once it has a bare fp32 result [batch, m, n] of
// [batch or 1, m, k] and [batch or 1, n, k], with aligned rows.
inline constexpr std::string_view kOnTiles = "tiles";
bool IsTileProduct(const Node& node);
inline bool SplitsIntoHalves(const Node& node) {
  return node.op == Op::kSplitMatMul && node.operands.size() == 6;
}

// Whether TMA reads `a`, a first operand, as the windows of an image.
bool ReadsWindows(const Value* a, const PassOptions& options);

// How many of the views in front of an operand, and a Pad before windows, the main loop can read
// through.
int TileReadableViews(const Node& product, int operand, const PassOptions& options);

struct TileSchedule {
  Value* product;
  Value* sums;  // What the epilogue starts from: the product, or its mixed sections.
  int64_t batch, m, n;
  // A and B as tensor cores read them, and then the fp32 operands that halves came from, or B's low
  // parts.
  std::vector<TensorMap> operands;
  std::vector<int> units;  // The arguments that hold those of a split product.
  int range = 0;           // The one that holds the Tf32Range of tf32 parts.
  // The epilogue takes `span` neighbouring sums at once, in `lanes` threads.
  int64_t span = 1, lanes = 1;
  int64_t mix_span = 0;  // See MixColumns in kernels/matmul/tiles.cuh.
  // If there is one result, element for element or of gated runs of 8, and TMA can store it.
  std::optional<TensorMap> result;
  // An input of its type that is read element for element, such as a residual. TMA can load that.
  std::optional<int> residual;

  bool is_split() const { return !units.empty(); }
  int64_t sums_per_result() const { return result ? n / result->columns : 1; }
  bool has_parts() const { return operands.size() == 3; }
  bool is_tf32() const { return operands[0].dtype == DType::kF32 && !has_parts(); }
};

// Throws a Refusal if the region has no epilogue. Leaves the one that it has in `epilogue`, over
// the variables `row`, `span`, `lane` and `in_range`, with the sums as one more input.
TileSchedule ScheduleTiles(const Region& region, const Node& product, const PassOptions& options,
                           ScalarProgram& epilogue);

// The epilogue of a schedule with a `result`. It takes the sums from `own` on at `row` and
// `pair`, and hands two elements to `give`. It takes the two of `staged_input` from `staged`.
ScalarProgram ScalarizePair(const Region& region, const TileSchedule& schedule,
                            std::optional<int> staged_input = {});

// It takes the sums `own` at `row`, `run` within the section and `quad`, and hands as many to
// `give`.
struct SectionMix {
  int64_t first_run;
  ScalarProgram program;
};
std::vector<SectionMix> ScalarizeMix(const Region& region, const TileSchedule& schedule);

}  // namespace opf
