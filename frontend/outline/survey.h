// The work of one run, and all that keeps a model from running, by importing its outline.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/import/importer.h"
#include "frontend/outline/outline.h"

namespace opf {

struct Survey {
  struct Obstacle {
    std::string reason;
    std::vector<std::string> nodes;
  };
  struct Work {
    double flops = 0;             // Of matmuls and convolutions.
    double activation_bytes = 0;  // Of the tensors that depend on an input.
  };

  std::map<std::string, int64_t> dims;  // At which the work is counted.
  std::vector<std::string> assumed;     // Those of them that nobody gave.
  std::optional<Work> work;
  std::string why_incomplete;  // Empty if every node was imported.
  std::vector<Obstacle> obstacles;
};

Survey SurveyOf(const ModelOutline& outline, const Bindings& bindings);

}  // namespace opf
