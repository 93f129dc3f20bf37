// Where two files of one network part: the error of each float tensor that both have by one name.
// The CPU evaluator runs both as they are written, so no rewrite or kernel has a part in it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnostics/compare/second_model.h"

namespace opf {

struct LayerErrors {
  struct Layer {
    std::string tensor;
    std::shared_ptr<const Origin> node;  // Of the first model.
    double error = 0;  // Relative. Infinite if elements differ in being NaN or infinite.
    double cosine = 1;
  };

  std::vector<Layer> layers;  // In the order of the first model.
  double tolerance = 0;       // What rounding explains.
  // Both are set if any is beyond that.
  std::optional<size_t> first_difference, largest_rise;
};

LayerErrors FindLayerErrors(const SourceModel& model, const Options& options,
                            const SecondModel& second, const Sample& sample);

}  // namespace opf
