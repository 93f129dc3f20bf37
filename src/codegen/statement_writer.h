// One scalar program as C++ statements.
#pragma once

#include <string>
#include <vector>

#include "passes/region.h"
#include "passes/scalar_program.h"

namespace opf {

inline constexpr int kVectorBytes = 16;

struct Statements {
  std::vector<std::string> lines;
  std::vector<int> alignments;  // The bytes that each input, then each output, is accessed by.
  bool checks_indices = false;
};

// Neighbouring loads and stores join into vectors. With `strict`, every op rounds by itself.
Statements WriteStatements(const ScalarProgram& program, const Region& region, bool strict);

}  // namespace opf
