// Concats along an inner axis, whose parts are stored into their places.
#pragma once

#include <string>
#include <vector>

#include "harness/oracle.h"

namespace opf {

// Two matmuls of `rows` rows, one with a residual, whose results a third reads side by side.
Case JoinedLayers(const std::string& dtype, int rows, int first_width, int second_width);
// A pointwise and a 3 x 3 convolution of an image of `side` squared. A pointwise one and a pool
// read their joined channels.
Case InceptionBlock(const std::string& dtype, int side, int channels);

// A norm, a ReLU and a pointwise convolution of an image's channels and 32 more.
Case DenseLayer(int side, int channels);

std::vector<Case> PlacedConcats(bool large);

}  // namespace opf
