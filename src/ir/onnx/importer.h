// From a source model to a graph. Importing with the inputs' shapes is how sizes are bound.
#pragma once

#include <map>
#include <set>
#include <string>

#include "ir/onnx/source_model.h"

namespace opf {

struct Bindings {
  std::map<std::string, int64_t> dims;   // Sizes of symbolic dimensions.
  std::map<std::string, Ints> shapes;    // Shapes of inputs.
  std::map<std::string, Tensor> values;  // Inputs that are taken as constants.
};

struct Imported {
  // It has every input and output of the model, in order.
  Graph graph;
  // Inputs whose elements decide shapes: binding their values lowers nodes that are now opaque.
  std::set<std::string> shape_inputs;
};

enum class FloatTypes {
  kAsWritten,
  kAllF64,  // For a reference. Inputs keep their types, and a Cast still rounds.
};

Imported Import(const SourceModel& model, const Bindings& bindings = {},
                FloatTypes floats = FloatTypes::kAsWritten);

// The inputs' types under `bindings`. A name that the model lacks, and a size that contradicts the
// model or another size, are errors.
std::vector<Type> BindInputTypes(const SourceModel& model, const Bindings& bindings);

}  // namespace opf
