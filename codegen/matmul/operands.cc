#include "codegen/matmul/operands.h"

#include <algorithm>
#include <numeric>

#include "codegen/matmul/im2col.h"
#include "codegen/scalar/strided_operand.h"

namespace opf {
namespace {

std::optional<TensorMap> MapThrough(const Value* operand, int views) {
  const std::optional<Strides> strides = StridesThrough(operand, views);
  if (!strides || strides->column != 1) return std::nullopt;
  const Ints sizes = operand->type.sizes();
  TensorMap map{.dtype = operand->dtype(),
                .matrices = sizes[0],
                .rows = sizes[1],
                .columns = sizes[2],
                .offset = strides->offset};
  map.pitch = map.rows == 1 ? map.columns : strides->row;
  map.matrix_stride = map.matrices == 1 ? map.columns : strides->matrix;
  const int64_t common = std::gcd(map.offset, std::gcd(map.pitch, map.matrix_stride));
  const bool aligned = common * ByteWidth(map.dtype) % kTileAlignment == 0;
  return aligned && map.pitch > 0 && map.matrix_stride > 0 ? std::optional(map) : std::nullopt;
}

// The operands that are matrices, in the order of GemmOperands::maps.
Ints MatrixOperands(const Node& gemm) {
  if (gemm.op == Op::kSplitFp16Gemm) return {2, 3, 0, 1};
  return Range(0, gemm.op == Op::kSplitTf32Gemm ? 3 : 2);
}

std::optional<WindowMatrix> WindowsOf(const Node& gemm, int64_t operand,
                                      const PassOptions& options) {
  if (operand != 0 || gemm.op == Op::kSplitFp16Gemm || gemm.op == Op::kPackedMatMul ||
      !options.uses_wgmma())
    return std::nullopt;
  return AsWindowMatrix(gemm.operands[0]);
}

std::optional<TensorMap> MapOperand(const Region& region, const Node& gemm, int operand,
                                    const PassOptions& options) {
  const Value* value = gemm.operands[operand];
  const std::optional<StoredOperand> stored = FindStored(region, value);
  if (!stored || stored->views > GemmReadableViews(gemm, operand, options)) return std::nullopt;
  std::optional<TensorMap> map;
  if (const std::optional<WindowMatrix> windows = WindowsOf(gemm, operand, options)) {
    const Ints sizes = value->type.sizes();
    map = {.dtype = value->dtype(),
           .matrices = sizes[0],
           .rows = sizes[1],
           .columns = sizes[2],
           .windows = windows->windows};
  } else {
    map = MapThrough(value, stored->views);
  }
  if (map) map->argument = stored->argument;
  return map;
}

}  // namespace

bool ReadsWindows(const Value* a, const PassOptions& options) {
  return options.uses_wgmma() && AsWindowMatrix(a);
}

int GemmReadableViews(const Node& gemm, int operand, const PassOptions& options) {
  if (const std::optional<WindowMatrix> windows = WindowsOf(gemm, operand, options))
    return windows->nodes;
  if (operand >= std::ssize(MatrixOperands(gemm))) return 0;
  return MostReadableViews(gemm.operands[operand], [&](int views) {
    return MapThrough(gemm.operands[operand], views).has_value();
  });
}

std::optional<GemmOperands> MapOperands(const Region& region, const Node& gemm,
                                        const PassOptions& options) {
  GemmOperands operands;
  for (const int64_t operand : MatrixOperands(gemm)) {
    const std::optional<TensorMap> map =
        MapOperand(region, gemm, static_cast<int>(operand), options);
    if (!map) return std::nullopt;
    operands.maps.push_back(*map);
  }
  if (gemm.op == Op::kGemm && gemm.operands.size() == 3) {
    operands.matrices_of_b = region.InputIndex(gemm.operands[2]);
    return *operands.matrices_of_b < 0 ? std::nullopt : std::optional(operands);
  }
  for (const Value* scaling : std::span(gemm.operands).subspan(operands.maps.size())) {
    if (gemm.op == Op::kPackedMatMul && IsLiteral(scaling)) continue;
    if (operands.scalings.emplace_back(region.InputIndex(scaling)) < 0) return std::nullopt;
  }
  return operands;
}

}  // namespace opf
