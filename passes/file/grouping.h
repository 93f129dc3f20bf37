// The groups that `optimize` can write as functions. They follow from structure alone: a matmul, a
// convolution or a fusible node, and the fusible nodes right after it that read its results.
#pragma once

#include "passes/pass.h"

namespace opf {

Pass GroupPass();

}  // namespace opf
