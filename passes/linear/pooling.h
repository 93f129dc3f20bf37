// Sums along axes, whole or in windows, as something that can move through other operations.
//
// A moved sum is divided by a power of two that is at least its length, and multiplied back at the
// end. That is exact, and nothing in between overflows where its terms did not.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/builder.h"

namespace opf {

struct AxisPool {
  Dim length;  // Before pooling.
  Dim count;   // After it.
  int64_t size = 1, step = 1;

  static AxisPool None(const Dim& length) { return {length, length}; }
  static AxisPool Whole(int64_t length) { return {length, 1, length}; }
  bool is_none() const { return size == 1 && count == length; }
  bool is_whole() const { return size > 1 && length == size; }
};

struct Pooling : std::vector<AxisPool> {
  static Pooling None(const Shape& shape);

  bool is_none() const;
  Shape counts() const;
  double divisor() const;
  // Whether `value`, when broadcast, is the same all over each window.
  bool IsUniform(const Value* value) const;
  // The same sums of the operand of a Reshape or a Transpose.
  std::optional<Pooling> Before(const Node& view) const;
};

double PowerOfTwoFrom(int64_t count);

// The sums of `x`, which may broadcast, over `divisor`. They are fp32 or better.
Expr Pooled(Expr x, const Pooling& pooling, double divisor);

}  // namespace opf
