// Whether a matmul goes to our GEMM or to the library, and in which form.
#pragma once

#include "codegen/matmul/cost.h"

namespace opf {

// Along K, because the small sums of three tf32 products truncate all the way.
inline constexpr int64_t kLongestSplitTf32 = 8192;

// By its sizes alone.
bool FitsGemm(const Node& matmul);
bool WantsGemm(const Node& matmul, const PassOptions& options);
bool TakesGeneratedEpilogue(const Node& matmul, const PassOptions& options);
// Whether `value` is likely to be the result of a GEMM's epilogue.
bool IsStoredByGemm(const Value* value, const PassOptions& options);

struct GemmChoice {
  GemmForm form;
  SplitK split_k;
};
// `a` is its first operand, as the GEMM would get it.
GemmChoice ChooseGemm(const Node& matmul, const Value* a, const PassOptions& options);

}  // namespace opf
