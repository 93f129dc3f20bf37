// All that the cost model and the choice of tiles need to know of a GEMM.
#pragma once

#include <cstdint>

#include "ir/sizes/dim.h"

namespace opf {

// The bytes of each operand's rows in one step along K.
inline constexpr int64_t kStepBytes = 128;

// The encoding in which tensor cores get the operands. The split ones are fp32: see split_fp32.h.
// The packed ones are fp16 rows by weights of 4 or 8 bits.
enum class GemmForm { kInt8, kFp8, k16Bit, kTf32, kSplitFp16, kSplitTf32, kPacked4, kPacked8 };

// What an element of A takes in a stage.
inline int ElementBytes(GemmForm form) {
  if (form == GemmForm::kInt8 || form == GemmForm::kFp8) return 1;
  return form == GemmForm::k16Bit || form >= GemmForm::kPacked4 ? 2 : 4;
}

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
  // Of the epilogue.
  int instructions = 1;      // For each accumulator.
  int64_t column_grain = 1;  // A tile's width is a multiple of this.
  int result_width = 0;      // In bytes, if TMA can store the result.
  int64_t accumulators_per_result = 1;
  bool has_residual = false;  // An input like the result, which TMA can load.

  bool is_split() const { return form == GemmForm::kSplitFp16 || form == GemmForm::kSplitTf32; }
  // Its sums move from the tensor cores to other registers, and so take twice as many.
  // A result of 8 bits does not show what a short fp8 sum loses without that.
  bool promotes() const {
    constexpr int64_t kShortSum = 1024;
    return is_split() || (form == GemmForm::kFp8 && (result_width != 1 || k > kShortSum));
  }
  bool is_packed() const { return form >= GemmForm::kPacked4; }
  int64_t step_elements() const {
    if (is_packed()) return form == GemmForm::kPacked4 ? 2 * kStepBytes : kStepBytes;
    return kStepBytes / ElementBytes(form);
  }
  int64_t steps() const { return CeilDiv(k, step_elements()); }
};

}  // namespace opf
