// NumPy's .npy files.
#pragma once

#include "ir/tensor/tensor.h"
#include "support/files.h"

namespace opf {

Tensor ReadNpy(const Path& path);
// NumPy has no bf16, so such a tensor is written as fp32.
void WriteNpy(const Tensor& tensor, const Path& path);

}  // namespace opf
