// What cuBLASLt can take: operands as strided matrices, and its few epilogues.
#pragma once

#include "passes/options.h"

namespace opf {

bool SuitsCublasLt(const Node& node, const PassOptions& options);

// Whether `user` can be the epilogue of the matmul that it reads.
bool IsLibraryActivation(const Node& user);

}  // namespace opf
