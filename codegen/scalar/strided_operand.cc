#include "codegen/scalar/strided_operand.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/scalar_program.h"
#include "ir/graph/infer.h"

namespace opf {

std::vector<IndexMap> ViewMaps(const Value* operand, int views) {
  std::vector<IndexMap> maps;
  for (int i = 0; i < views; ++i, operand = operand->producer->operands[0])
    maps.push_back(ViewMap(*operand->producer));
  return maps;
}

std::optional<Strides> StridesThrough(const Value* operand, std::span<const IndexMap> views) {
  const Ints extents = {Product(BatchOf(operand->shape())).constant(),
                        operand->shape().end()[-2].constant(), operand->shape().back().constant()};
  ScalarProgram program;
  std::vector<Index> axes;
  Index position;
  for (const int64_t extent : extents) {
    axes.push_back(program.Variable(absl::StrCat(axes.size()), extent,
                                    axes.empty() ? Varies::kWithinBlock : Varies::kPerColumn));
    position = position * extent + axes.back();
  }
  position = program.ApplyInTurn(views, position);
  Ints strides(extents.size());
  bool is_scattered = false;
  for (const auto& [scalar, coefficient] : position.terms) {
    const auto axis = std::ranges::find(axes, Index{0, {{scalar, 1}}});
    const bool is_plain = axis != axes.end() && coefficient > 0;
    if (!is_plain && program[scalar].per_column) return std::nullopt;
    is_scattered |= !is_plain;
    int64_t& stride = strides[is_plain ? axis - axes.begin() : 0];
    stride = std::gcd(stride, coefficient);
  }
  return Strides{position.constant, strides[0], strides[1], strides[2], is_scattered};
}

int MostReadableViews(const Value* operand, const std::function<bool(int)>& can_read) {
  constexpr int kMaxViews = 8;
  int views = 0;
  for (; views < kMaxViews && IsView(operand->producer->op); ++views) {
    operand = operand->producer->operands[0];
  }
  while (views > 0 && !can_read(views)) --views;
  return views;
}

std::optional<StoredOperand> FindStored(const Region& region, const Value* operand) {
  int views = 0;
  for (; region.InputIndex(operand) < 0; ++views) {
    if (!IsView(operand->producer->op) && operand->producer->op != Op::kPad) return std::nullopt;
    operand = operand->producer->operands[0];
  }
  return StoredOperand{region.InputIndex(operand), views};
}

}  // namespace opf
