// What cuBLASLt can take: operands as strided matrices, and its few epilogues.
#pragma once

#include "passes/options.h"

namespace opf {

// Of a MatMul that has byte operands.
bool AreBytesForCublasLt(const Node& matmul);
bool SuitsCublasLt(const Node& node, const PassOptions& options);

// Whether `user` can be the epilogue of the matmul that it reads.
bool IsLibraryActivation(const Node& user);

}  // namespace opf
