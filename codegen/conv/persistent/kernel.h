// The source of the persistent convolution kernel. kernels/conv/persistent.cuh says how its
// generated parts fit together.
#pragma once

#include "codegen/conv/schedule.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {

KernelCall PersistentConvKernel(const Region& region, const ConvSchedule& schedule,
                                const PersistentTiling& tiling, const PassOptions& options);

// The struct `Tile`, and its tables.
std::string WritePersistentTile(const ConvProblem& problem, const PersistentTiling& tiling,
                                bool has_weights);

}  // namespace opf
