// Values to tune on, for plans that the caller gave no example for.
#pragma once

#include "ir/tensor/tensor.h"

namespace opf {

// Floats are random. Integers and truth values are 1, which is a valid index and an open mask.
Tensor MadeUpInput(const Type& type);

}  // namespace opf
