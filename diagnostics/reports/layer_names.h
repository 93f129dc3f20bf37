// Kernels are named for their operations, which many layers share. These say where in the model one
// is.
#pragma once

#include <string>
#include <vector>

#include "ir/plan/plan.h"

namespace opf {

// Its first matmul or convolution, or else the scope that most of its nodes are in.
std::string LayerOf(const Launch& launch);

// Where names differ only in numbers, each gets a * for those: "layer.*/fc1".
std::vector<std::string> FoldNumbers(const std::vector<std::string>& names);

}  // namespace opf
