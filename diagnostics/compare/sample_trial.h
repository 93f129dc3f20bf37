// Runs the model as it would be served, and a second model, on every sample.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "diagnostics/compare/fidelity.h"
#include "diagnostics/compare/second_model.h"

namespace opf {

struct SampleTrial {
  std::shared_ptr<SecondModel> second;
  size_t samples = 0;
  std::vector<Fidelity> outputs;
  // The user's or, for a quantized model, the usual ones. Without any, a tolerance decides.
  std::optional<Thresholds> thresholds;
  std::vector<std::vector<std::string>> shortfalls;  // For each output.
  // The sample on which the two are furthest apart: its file if it has one, and all its inputs.
  Path worst_path;
  Sample worst;
};

// `given` replaces those inputs in every sample. Inputs that are in neither are random.
SampleTrial TrySamples(const SourceModel& model, const Options& options,
                       const std::vector<TensorView>& given);

}  // namespace opf
