// How a scalar program's loads lie in memory.
#pragma once

#include <optional>
#include <vector>

#include "codegen/scalar/scalar_program.h"
#include "passes/fusion/region.h"

namespace opf {

// Shorter runs of neighbouring elements waste most of each memory transaction.
inline constexpr int64_t kMinCoalescedRun = 8;
inline constexpr int64_t kElementsPerBlock = 256;

// The loads that make up most of the traffic of a kernel over `domain` elements.
std::vector<const Instruction*> LargeLoads(const Region& region, const ScalarProgram& program,
                                           int64_t domain);
int64_t LoadedBytes(const std::vector<const Instruction*>& loads);
// Of all its loads.
int64_t LoadedBytes(const ScalarProgram& program);

// A digit of a variable: variable / divisor % count, with a count of 0 for "no limit".
struct Digit {
  Scalar variable;
  int64_t divisor, count;
};
std::optional<Digit> AsDigit(const ScalarProgram& program, Scalar scalar);
// The digit along which a load's addresses lie closest together.
std::optional<Digit> FastestDigit(const ScalarProgram& program, const Instruction& load);

}  // namespace opf
