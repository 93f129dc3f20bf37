// The cost model of GEMMs. It ranks tilings, split-K and the forms of fp32, tells the fuser what an
// epilogue costs, and weighs our kernel against the library's. No time includes a launch.
#pragma once

#include "codegen/matmul/tilings.h"

namespace opf {

// Of the SM that has most to do.
double PredictCycles(const GemmProblem& problem, const GemmTiling& tiling,
                     const DeviceDescription& device);
// What a single wave loses beyond that between other kernels, as whole runs of networks showed.
double CrowdingCycles(const GemmProblem& problem, const GemmTiling& tiling,
                      const DeviceDescription& device);

double PeakFlopsPerUs(GemmForm form, const DeviceDescription& device);
// What no tiling can beat, where its bytes take `memory_us`.
double GemmRooflineUs(const GemmProblem& problem, double memory_us,
                      const DeviceDescription& device);
// With the best tiling.
double PredictGemmUs(const GemmProblem& problem, double memory_us, const PassOptions& options);
// Where it moves only its operands and its result.
double PredictGemmUs(const GemmProblem& problem, const PassOptions& options);

// Kernels that run anyway, and can take on some of a GEMM's side work.
struct RowKernelsAround {
  bool before = false;  // It can split the input.
  bool behind = false;  // It can add the slices.
};

// Split-K: too few tiles to fill the GPU are each cut along K, and a kernel adds the slices in
// order.
struct SplitK {
  int64_t slices = 1;
  double time_us = 0;  // With adding them, and with splitting an fp32 input.
};
SplitK ChooseSplitK(const GemmProblem& problem, RowKernelsAround around,
                    const PassOptions& options);

// cuBLASLt's time. For a split form, that in plain fp32.
double PredictLibraryUs(const GemmProblem& problem, const PassOptions& options);

}  // namespace opf
