// Reading a model's message without its weights.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "support/files.h"

namespace opf {

// A larger tensor is a weight. A smaller one may be a shape or a table that a lowering reads.
inline constexpr int64_t kMostKeptBytes = 1 << 16;

// The same binary message, in which each large initializer and Constant has lost its data, and says
// that it is external but not where. None if `model` is no such message.
std::optional<std::string> SkipWeights(const FileReader& model);

}  // namespace opf
