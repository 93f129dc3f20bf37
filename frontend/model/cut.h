// The part of a model between named tensors, and a model that gives out inner tensors.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

// Only what `to` needs once `from` are inputs. Inputs of the model that it still reads stay. With
// no `to`, it has the model's outputs.
std::shared_ptr<const SourceModel> Cut(const SourceModel& model,
                                       const std::vector<std::string>& from,
                                       const std::vector<std::string>& to);

// The model with exactly these outputs, and with all its inputs, read or not.
std::shared_ptr<const SourceModel> WithOutputs(const SourceModel& model,
                                               const std::vector<std::string>& outputs);

}  // namespace opf
