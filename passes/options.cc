#include "passes/options.h"

#include <algorithm>

namespace opf {

PassOptions PassOptions::For(const Origins& matmuls) const {
  PassOptions own = *this;
  if (switches.in_fp32.IncludesAny(matmuls)) own.precision = Precision::kModel;
  return own;
}

DType PassOptions::Narrowed(DType operands) const {
  if (operands != DType::kF32) return operands;
  if (precision == Precision::kFp16) return DType::kF16;
  return precision == Precision::kBf16 ? DType::kBF16 : operands;
}

bool PassOptions::PicksGenerated(const Origins& origins, bool is_predicted_faster) const {
  if (!device.architecture().has_mma || switches.disabled_emitters.contains("tile")) return false;
  if (switches.disabled_emitters.contains("library")) return true;
  if (matmul_backend != MatMulBackend::kAuto) return matmul_backend == MatMulBackend::kGenerated;
  const bool is_overruled = std::ranges::any_of(
      origins, [&](const auto& origin) { return overruled.contains(origin->position); });
  return (fuse && device.architecture().is_measured && is_predicted_faster) != is_overruled;
}

}  // namespace opf
