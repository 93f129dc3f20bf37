// The precision rule: when a fused result is as good as the unfused one. See docs/precision.md.
#pragma once

#include <vector>

#include "ir/tensor/tensor.h"
#include "passes/pass.h"

namespace opf {

// From best to worst.
enum class Verdict { kPassed, kInconclusive, kMismatch };
std::string_view Name(Verdict verdict);

// The error that rounding alone explains. Zero for integers.
double Tolerance(DType dtype, Precision precision);

struct Contest {
  Tensor reference, unfused, fused;
};

struct Deviation {
  double error = 0;    // ||result - reference|| / ||reference||
  double largest = 0;  // Of one element.
};

struct Judgement {
  Verdict verdict = Verdict::kPassed;
  std::string reason;
  double tolerance = 0;
  Deviation unfused, fused;
  int64_t not_finite = 0;
  int64_t near_discontinuity = 0;
};

// How the reference moves when the inputs move by `noise`, which is about their rounding.
struct Sensitivity {
  double noise = 0;
  std::vector<Tensor> references;
};

Judgement Judge(const Contest& contest, double tolerance, const Sensitivity& sensitivity = {});

}  // namespace opf
