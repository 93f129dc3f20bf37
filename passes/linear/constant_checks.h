// What a rule must know of its constants before it may reorder their arithmetic.
#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Infinite if an element is NaN.
double LargestMagnitude(const Tensor& tensor);

// The constant that holds the elements of `value`, which views may have moved. Null if none does.
const Tensor* ConstantBehindViews(const Value* value);

// Whether a bias, or its product with a `gain` that follows, is so large that it is likely there
// to cancel the data's offset. What is left of the data would drown in the rounding errors of any
// step that moved before it.
bool IsLargeBias(double bias, double gain);
inline constexpr std::string_view kBiasWouldCancel =
    "a large offset would cancel after the new roundings, not before them";

}  // namespace opf
