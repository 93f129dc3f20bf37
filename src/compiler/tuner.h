// Picks the fastest candidate of each launch, on the values that the launch really gets.
#pragma once

#include "runtime/executable.h"

namespace opf {

// A candidate may win only if it agrees with the first. Choices are kept in the disk cache.
void Tune(Executable& executable, const PortBuffers& ports, Gpu& gpu);

}  // namespace opf
