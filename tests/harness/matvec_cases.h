// Matmuls of a few rows, with the work that joins them on both sides.
#pragma once

#include <vector>

#include "harness/oracle.h"

namespace opf {

// An RMS norm, a gated pair of matmuls, and a third with a residual. It is two kernels.
Case GatedLayer(const std::string& dtype, int rows, int width, int hidden);
std::vector<Case> MatVecCases(bool large);

}  // namespace opf
