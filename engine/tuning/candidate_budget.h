// Compiling the candidates is most of the time that a plan takes to load.
#pragma once

#include <span>

#include "ir/plan/plan.h"

namespace opf {

// Leaves at most `most` different kernels in all, or else each launch's first candidate alone. The
// other candidates that stay are those whose launches take longest together.
void LimitCandidates(std::span<Plan* const> plans, size_t most);

// They stay where equal launches take much of the plan's time.
void DropLongShots(Plan& plan);

}  // namespace opf
