// Interval arithmetic on integer tensors.
#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Bounds on its least and its largest element.
std::pair<double, double> RangeOfIntegers(const Value* value);
// A bound on the magnitude of its elements.
double LargestInteger(const Value* value);
bool FitsIn(const Value* value, DType dtype);

// Sets `in_range` on each Take whose indices cannot be out of range. Such a gather needs no check,
// and so a run does not wait for it.
void MarkIndicesInRange(Graph& graph);

}  // namespace opf
