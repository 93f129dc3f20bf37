// One scalar program as C++ statements.
#pragma once

#include <string>
#include <vector>

#include "codegen/scalar/scalar_program.h"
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

// An index that may follow from a size which the model leaves free. It stands between two marks,
// which KernelWriter takes out.
inline constexpr char kSizeMark = '\1';
std::string SizeText(int64_t number);

// Neighbouring loads and stores join into vectors. `accuracy` is that of fp32 results.
Statements WriteStatements(const ScalarProgram& program, const Region& region, Accuracy accuracy,
                           bool checks_fp16_range);

}  // namespace opf
