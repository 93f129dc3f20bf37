// Which convolutions cuDNN takes.
#pragma once

#include "ir/plan/plan.h"
#include "passes/pass.h"
#include "passes/fusion/region.h"

namespace opf {

// Whether cuDNN should compute `node`, once its padding is symmetric.
bool SuitsCudnn(const Node& node, const PassOptions& options);

// cuDNN 9.8 to 9.15 have tensor-core kernels for three spatial axes that give wrong results.
bool MayUseTensorCores(const ConvShape& shape, const DeviceDescription& device);

ConvCall DescribeConv(const Region& region, const Node& conv, const PassOptions& options);

}  // namespace opf
