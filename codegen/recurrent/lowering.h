// Chooses how each counted loop around a matmul runs: as one kernel, unrolled, or as a loop.
#pragma once

#include "passes/pass.h"

namespace opf {

Pass RecurrencesPass();

}  // namespace opf
