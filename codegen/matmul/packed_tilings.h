// The tiles and the time of a GEMM that reads packed weights. kernels/matmul/packed.cuh has the
// rest.
#pragma once

#include <string>
#include <vector>

#include "codegen/matmul/problem.h"
#include "ir/target/device_description.h"

namespace opf {

struct PackedTiling {
  int rows, columns, warp_columns, stages, stage_bytes;
  double time_us = 0;

  int threads() const { return 2 * 32 * columns / warp_columns; }
  int shared_bytes() const { return stages * stage_bytes; }
  int64_t blocks(const GemmProblem& problem) const {
    return CeilDiv(problem.m, rows) * CeilDiv(problem.n, columns);
  }
  std::string ToString() const;
};

// The fastest by the cost model come first.
std::vector<PackedTiling> ChoosePackedTilings(const GemmProblem& problem,
                                              const DeviceDescription& device);

}  // namespace opf
