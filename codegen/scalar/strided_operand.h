// A matmul's operand as a stack of strided matrices, in a value that lies some views before it.
#pragma once

#include <functional>
#include <optional>

#include "ir/sizes/index_map.h"
#include "passes/fusion/region.h"

namespace opf {

// In elements. An axis of size 1 has a stride of 0.
struct Strides {
  int64_t offset, matrix, row, column;
  bool is_scattered = false;  // Its matrices only begin at multiples of `matrix` from the offset.
};

// Those of the first views in front of `operand`.
std::vector<IndexMap> ViewMaps(const Value* operand, int views);

// None if a matrix cannot be told by strides that are not negative.
std::optional<Strides> StridesThrough(const Value* operand, std::span<const IndexMap> views);

// The most views in front of `operand` that `can_read`, given their number, accepts.
int MostReadableViews(const Value* operand, const std::function<bool(int)>& can_read);

// The region's input that `operand` is a view of, perhaps with padding. None if it is computed.
struct StoredOperand {
  int argument;
  int views;
};
std::optional<StoredOperand> FindStored(const Region& region, const Value* operand);

}  // namespace opf
