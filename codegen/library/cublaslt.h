// What cuBLASLt can take: operands as strided matrices, and its few epilogues.
#pragma once

#include <optional>

#include "ir/plan/plan.h"
#include "passes/pass.h"
#include "passes/fusion/region.h"

namespace opf {

// Whether `addend` is one row, or one number, that a product of `shape` adds to each row.
bool IsBias(const Shape& addend, const Shape& shape);

bool SuitsCublasLt(const Node& node, const PassOptions& options);

// How many of the views in front of an operand the library can read through.
int ReadableViews(const Node& matmul, int side);

// Whether `user` can be the epilogue of the product that it reads.
bool IsLibraryActivation(const Node& user);

// For a region of one MatMul, its readable views and at most one activation.
ProductCall DescribeProduct(const Region& region, const Node& matmul, const PassOptions& options);

}  // namespace opf
