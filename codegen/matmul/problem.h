// All that the cost model and the choice of tiles need to know of a GEMM.
#pragma once

#include <cstdint>

#include "ir/sizes/dim.h"

namespace opf {

// The bytes of each operand's rows in one step along K.
inline constexpr int64_t kStepBytes = 128;

// How tensor cores get the operands. The last two are fp32: see split_fp32.h.
enum class GemmForm { k16Bit, kTf32, kSplitFp16, kSplitTf32 };

struct GemmProblem {
  // With no epilogue but a store.
  static GemmProblem Bare(GemmForm form, int64_t batch, int64_t m, int64_t n, int64_t k) {
    return {.form = form,
            .batch = batch,
            .m = m,
            .n = n,
            .k = k,
            .has_one_b = batch == 1,
            .result_width = form == GemmForm::k16Bit && batch == 1 ? 2 : 4};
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
  int64_t step_elements() const { return kStepBytes / (form == GemmForm::k16Bit ? 2 : 4); }
  int64_t steps() const { return CeilDiv(k, step_elements()); }
};

}  // namespace opf
