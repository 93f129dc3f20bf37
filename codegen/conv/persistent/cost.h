#pragma once

#include "codegen/conv/persistent/tilings.h"

namespace opf {

// By a model of one multiprocessor, without a launch.
double PredictUs(const ConvProblem& problem, const PersistentTiling& tiling,
                 const DeviceDescription& device);

}  // namespace opf
