// Values that have the same place in computations that run side by side.
#pragma once

#include <algorithm>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// One of each computation.
using Counterparts = std::vector<Value*>;

inline Counterparts OperandsAt(const Counterparts& values, size_t operand) {
  Counterparts operands;
  operands.reserve(values.size());
  for (const Value* value : values) operands.push_back(value->producer->operands[operand]);
  return operands;
}

inline bool AreOneValue(const Counterparts& values) {
  return std::ranges::count(values, values[0]) == std::ssize(values);
}

}  // namespace opf
