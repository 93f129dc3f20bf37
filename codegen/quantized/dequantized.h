// A layer's operand as the file has it: steps of 8 bits or so, and their scale.
#pragma once

#include <optional>

#include "ir/graph/builder.h"

namespace opf {

struct Dequantized {
  Expr steps;  // Integers with the zero point taken off, or the codes of a float8e4m3fn.
  Expr scale;
  bool is_e4m3 = false;

  // It sees through views, zeros that pad or mask, and the rounding to a 16-bit type.
  static std::optional<Dequantized> Of(Expr value);

  bool VariesOnlyAlong(int64_t axis) const;
  // Exactly, whatever the type.
  Expr As(DType dtype) const;
};

// The largest sum of magnitudes in one slice along `axis`. Infinite unless they are constants.
double LargestChannelSum(Value* integers, int64_t axis);

}  // namespace opf
