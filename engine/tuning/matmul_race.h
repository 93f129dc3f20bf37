// Chooses, by their times, between generated tiles and the library for each matmul and
// convolution. The choice decides what else fuses, so each side is a whole plan.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "runtime/executable.h"

namespace opf {

// Compiles the model again, with these as PassOptions::overruled.
using Recompile = std::function<Plan(const std::set<int>& overruled)>;

// Replaces the cost model's plan in `executable` if another is faster. The inputs hold real values.
void RaceMatMuls(std::optional<Executable>& executable, const Recompile& recompile,
                 const PortBuffers& ports, Gpu& gpu);

}  // namespace opf
