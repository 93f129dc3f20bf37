// Which convolutions cuDNN takes.
#pragma once

#include "ir/graph/convolution.h"
#include "passes/options.h"

namespace opf {

// Whether cuDNN should compute `node`, once its padding is symmetric.
bool SuitsCudnn(const Node& node, const PassOptions& options);

// cuDNN 9.8 to 9.15 have tensor-core kernels for three spatial axes that give wrong results.
bool MayUseTensorCores(const ConvShape& shape, const DeviceDescription& device);

}  // namespace opf
