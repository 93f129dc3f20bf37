#pragma once

#include <string>

#include "cli/text.h"

namespace opfuse::cli {

// The part of `compare` that --against adds.
std::string SecondModelText(const Json& against);

}  // namespace opfuse::cli
