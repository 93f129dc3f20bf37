// Runs a model unfused, fused and in fp64, and judges the first two by the third.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnostics/compare/bisect.h"
#include "diagnostics/compare/expected_outputs.h"
#include "diagnostics/compare/layer_errors.h"
#include "diagnostics/compare/overflows.h"
#include "diagnostics/compare/sample_trial.h"

namespace opf {

struct Comparison {
  struct Side {
    std::optional<double> time_us;  // On a GPU.
    int kernels = 0;
    int64_t bytes = 0;
    double flops = 0;
    double error = 0;  // Of the worst output.
  };
  struct Output {
    std::string name;
    Judgement judgement;
    std::optional<Agreement> agreement;  // With what the user expects.
  };

  std::string device;
  std::string precision;
  double compile_seconds = 0;
  Side unfused, fused;
  // Unfused, but with the fp32 matmuls that the fused side splits onto tensor cores.
  std::optional<double> unfused_split_us;
  std::vector<Output> outputs;
  Verdict verdict = Verdict::kPassed;
  std::vector<Overflow> overflows;
  std::optional<Bisection> bisection;  // If the options ask for one, and there is a mismatch.
  // With a second model. All the rest is then about its worst sample.
  std::optional<SampleTrial> trial;
  std::optional<LayerErrors> layers;  // If they differ in kind or in result, or for a report.
  bool is_fault_of_files = false;     // There is a mismatch, and no rewrite or fusion causes it.
  // Of the fused side.
  DeviceDescription target;
  Plan plan;
  std::vector<Remark> remarks;
};

// Inputs that are not given are random.
Comparison Compare(const SourceModel& model, const Options& options,
                   const std::vector<TensorView>& given);

}  // namespace opf
