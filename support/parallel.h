#pragma once

#include <cstdint>
#include <functional>

namespace opf {

// Runs task(0) ... task(count - 1) on the machine's cores, and rethrows the first failure.
void ParallelFor(int64_t count, const std::function<void(int64_t)>& task);
// How many threads that takes at most.
int64_t CountCores();

}  // namespace opf
