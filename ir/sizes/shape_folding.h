#pragma once

#include <optional>
#include <vector>

#include "ir/graph/builder.h"

namespace opf {

// Computes a primitive whose operands are small tensors of symbolic sizes, where the result is
// the same for all sizes. This is what removes an exporter's Shape, Gather and Concat chains.
std::optional<Expr> FoldShapeArithmetic(Builder& builder, Op op,
                                        const std::vector<Value*>& operands,
                                        const Attributes& attributes, const Type& type);

}  // namespace opf
