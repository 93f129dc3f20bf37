#include "codegen/scalar/strided_operand.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/scalar_program.h"
#include "ir/graph/infer.h"

namespace opf {

std::optional<Strides> StridesThrough(const Value* operand, int views) {
  const Ints extents = {Product(BatchOf(operand->shape())).constant(),
                        operand->shape().end()[-2].constant(), operand->shape().back().constant()};
  ScalarProgram program;
  std::vector<Index> axes;
  Index position;
  for (const int64_t extent : extents) {
    axes.push_back(program.Variable(absl::StrCat(axes.size()), extent, Varies::kWithinBlock));
    position = position * extent + axes.back();
  }
  for (int i = 0; i < views; ++i, operand = operand->producer->operands[0]) {
    position = program.Apply(ViewMap(*operand->producer), position);
  }
  Ints strides(extents.size());
  for (const auto& [scalar, coefficient] : position.terms) {
    const auto axis = std::ranges::find(axes, Index{0, {{scalar, 1}}});
    if (axis == axes.end() || coefficient < 0) return std::nullopt;
    strides[axis - axes.begin()] = coefficient;
  }
  return Strides{position.constant, strides[0], strides[1], strides[2]};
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
