// What the fp32 values of a model hold when it runs on samples.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// Of the finite elements, and 0.
struct ValueRange {
  double lowest = 0, highest = 0;

  static ValueRange Of(const Tensor& fp32);
  double largest() const { return std::max(-lowest, highest); }
  void Include(const ValueRange& other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }
};

struct Measurement {
  ValueRange range;
  // Sums over its elements, and over how far each moves when its node's operands are rounded.
  double squares = 0, squared_errors = 0;

  double relative_error() const { return squares > 0 ? std::sqrt(squared_errors / squares) : 0; }
};

// By the name of the value.
using Measurements = std::map<std::string, Measurement>;

// Runs `graph` on the CPU, and adds what it sees. Operands are rounded to the digits of `half`.
void Measure(const Graph& graph, const std::vector<Tensor>& inputs, DType half,
             Measurements& measurements);

}  // namespace opf
