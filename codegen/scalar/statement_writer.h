// One scalar program as C++ statements.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codegen/scalar/scalar_program.h"
#include "codegen/scalar/size_arguments.h"
#include "passes/fusion/region.h"

namespace opf {

inline constexpr int kVectorBytes = 16;

struct Statements {
  std::vector<std::string> lines;
  std::vector<int> alignments;  // The bytes that each input, then each output, is accessed by.
  bool checks_indices = false;
};

// How exact a value has to be.
enum class Accuracy {
  kRounded,  // It becomes a 16-bit number, or follows from a matmul of such numbers.
  kFewUlps,  // It follows from an fp32 matmul.
  kLastBit,
  kStrict,  // And every op rounds by itself.
};

// As `early_weights`: all of them, which are small and which every block reads.
inline constexpr int kSharedWeights = -1;

struct StatementStyle {
  Accuracy accuracy = Accuracy::kLastBit;  // Of fp32 results.
  bool checks_fp16_range = false;
  bool loads_first = false;     // Small loads too come before anything is stored or handed over.
  bool returns_stores = false;  // The statements end by returning a lambda that does them all.
  // If set, the statements load weights, above all these, and then wait for the earlier kernels.
  // They are ordered for latency: all other loads, and then independent reductions together.
  std::optional<int> early_weights;
};

// Neighbouring loads and stores join into vectors.
Statements WriteStatements(const ScalarProgram& program, const Region& region,
                           const StatementStyle& style, SizeArguments& sizes);

}  // namespace opf
