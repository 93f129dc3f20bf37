// Finds the instructions that round a float to 8 bits. The GPU does two of those at once.
#pragma once

#include <optional>
#include <string>

#include "codegen/scalar/scalar_program.h"

namespace opf {

struct ByteRounding {
  std::string function;  // Of kernels/scalar/bytes.cuh. It takes two floats.
  Scalar operand;
  // If set, the function gets the rounded operand plus this.
  std::optional<Scalar> zero_point;
};

std::optional<ByteRounding> AsByteRounding(const ScalarProgram& program, Scalar scalar);

}  // namespace opf
