// Inputs of one element, as a user types them: true, 3 or 0.5.
#pragma once

#include <string_view>

#include "ir/tensor/tensor.h"

namespace opf {

bool IsScalarText(std::string_view text);
// A tensor of `type`, with every free size as 1. A value that the type cannot hold is an error.
Tensor ParseScalar(std::string_view text, const Type& type);

}  // namespace opf
