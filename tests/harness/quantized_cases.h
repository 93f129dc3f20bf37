// Matmuls whose operands have 8 or 4 bits, and the quantizers around them.
#pragma once

#include <vector>

#include "harness/oracle.h"

namespace opf {

// Codes of 4 bits, with a scale and a zero point for each 32.
Case PackedLayer(const std::string& dtype, int rows, int k, int columns);
std::vector<Case> QuantizedCases(bool large);

}  // namespace opf
