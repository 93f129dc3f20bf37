// Matmuls of a few rows, with the work that joins them on both sides.
#pragma once

#include <vector>

#include "harness/oracle.h"

namespace opf {

// An RMS norm, a gated pair of matmuls, and a third with a residual. It is two kernels.
Case GatedLayer(const std::string& dtype, int rows, int width, int hidden);
// Queries, keys and values of one token for each row. The last two go into caches of `length`, at a
// position from 0 to 4 plus `shift`.
Case CachedLayer(const std::string& dtype, int rows, int k, int length, int shift = 0);
// Some columns of a layer become the next row of a cache that grows.
Case AppendingLayer();

std::vector<Case> MatVecCases(bool large);

}  // namespace opf
