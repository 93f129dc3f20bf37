// What a model is made of, without the values of its weights. Making one takes no longer for large
// weights than for small ones.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "frontend/model/source_model.h"

namespace opf {

struct ModelOutline {
  struct Stored {
    int64_t tensors = 0, elements = 0, bytes = 0;
  };

  // Each large weight is an input of it.
  std::shared_ptr<const SourceModel> model;
  // Those inputs, and whether the file too has each as one that a caller may give.
  std::map<std::string, bool> weight_inputs;

  int64_t ir_version = 0;
  std::string producer;
  std::map<std::string, int64_t> opsets;
  // These count subgraphs too. An operator of another domain is "domain.Operator".
  std::map<std::string, int64_t> operators;
  std::map<DType, Stored> weights;
  std::string data_fault;  // Why its external data cannot be read, if so.
};

ModelOutline OutlineOfFile(const Path& path);
ModelOutline OutlineOf(const SourceModel& model);

}  // namespace opf
