// All that the cost model and the choice of tiles need to know of a GEMM.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/sizes/dim.h"

namespace opf {

// The bytes of each operand's rows in one step along K.
inline constexpr int64_t kStepBytes = 128;

// Rows, columns and tiles are counted in 32 bits.
inline constexpr int64_t kMaxGemmExtent = int64_t{1} << 28;

// Of the input and of the result of two matmuls in one kernel.
inline constexpr int64_t kMostChainedColumns = 256;

// The encoding in which tensor cores get the operands. The split ones are fp32: see split_fp32.h.
// The packed ones are fp16 rows by weights of 4 or 8 bits.
enum class GemmForm { kInt8, kFp8, k16Bit, kTf32, kSplitFp16, kSplitTf32, kPacked4, kPacked8 };

// What an element of A takes in a stage.
inline int ElementBytes(GemmForm form) {
  if (form == GemmForm::kInt8 || form == GemmForm::kFp8) return 1;
  return form == GemmForm::k16Bit || form >= GemmForm::kPacked4 ? 2 : 4;
}

// The windows of a convolution that can be read from patches. See kernels/matmul/patches.cuh.
struct PatchProblem {
  int64_t planes, height, width;  // Of the result.
  int64_t halo_height, halo_width;
  int64_t patches, taps;  // Of one tile, and in one patch.
  bool is_required;       // TMA cannot load the windows themselves.

  bool operator==(const PatchProblem&) const = default;
  template <class State>
  friend State AbslHashValue(State state, const PatchProblem& own) {
    return State::combine(std::move(state), own.planes, own.height, own.width, own.taps);
  }
};

struct GemmProblem {
  // With no epilogue but a store.
  static GemmProblem Bare(GemmForm form, int64_t batch, int64_t m, int64_t n, int64_t k) {
    return {.form = form,
            .batch = batch,
            .m = m,
            .n = n,
            .k = k,
            .has_one_b = batch == 1,
            .result_width = ElementBytes(form) <= 2 && batch == 1 ? 2 : 4};
  }

  GemmForm form = GemmForm::k16Bit;
  int64_t batch = 1, m = 0, n = 0, k = 0;
  bool has_one_b = true;
  std::optional<PatchProblem> patches;
  int prologue_instructions = 0;  // For each element of A.
  int64_t inner_depth = 0;        // K of the matmul that A follows from, if it does.
  int chain_trips = 0;            // To or from memory, of tensors like such an A.
  int moments = 0;                // Of each row of A, which a norm needs.
  bool has_run_sums = false;      // An earlier kernel has left those of each run of a row.
  int64_t part_columns = 0;       // If runs of so many each have an A of their own.
  // Of the epilogue.
  int instructions = 1;         // For each accumulator.
  int64_t column_grain = 1;     // A tile's width is a multiple of this.
  int result_width = 0;         // In bytes, if the results leave in boxes.
  bool has_sector_rows = true;  // The first result's begin at sectors, as TMA needs to be fast.
  int64_t accumulators_per_result = 1;
  int left_moments = 0;       // Of each run of a row of the result, for a later norm.
  int64_t left_run = 1;       // In columns.
  bool has_residual = false;  // An input like the result, which TMA can load.

  bool is_split() const { return form == GemmForm::kSplitFp16 || form == GemmForm::kSplitTf32; }
  // Its sums move from the tensor cores to other registers, and so take twice as many.
  // A result of 8 bits does not show what a short fp8 sum loses without that.
  bool promotes() const {
    constexpr int64_t kShortSum = 1024;
    return is_split() || (form == GemmForm::kFp8 && (result_width != 1 || k > kShortSum));
  }
  bool AllowsWidth(int64_t columns) const { return part_columns % columns == 0; }
  bool is_packed() const { return form >= GemmForm::kPacked4; }
  int64_t step_elements() const {
    if (is_packed()) return form == GemmForm::kPacked4 ? 2 * kStepBytes : kStepBytes;
    return kStepBytes / ElementBytes(form);
  }
  int64_t inner_steps() const { return CeilDiv(inner_depth, step_elements()); }
  int64_t steps() const { return CeilDiv(k, step_elements()); }
};

}  // namespace opf
