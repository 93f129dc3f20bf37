// Copies of tensors to, from and within one GPU.
#pragma once

#include "guarded.h"

namespace opfuse::provider {

// PCI vendors, by which ONNX Runtime tells GPUs apart.
inline constexpr uint32_t kNvidia = 0x10DE, kNoVendor = 0;

// ONNX Runtime releases it.
OrtDataTransferImpl* NewDataTransfer(int ordinal);

}  // namespace opfuse::provider
