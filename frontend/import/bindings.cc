#include <algorithm>

#include "absl/strings/str_join.h"
#include "frontend/import/importer.h"
#include "support/error.h"

namespace opf {
namespace {

std::string ListOrNone(const std::set<std::string>& names) {
  if (names.empty()) return "none";
  return absl::StrJoin(names, ", ", [](std::string* out, auto& name) { *out += Quoted(name); });
}

void CheckNames(const SourceModel& model, const Bindings& bindings) {
  std::set<std::string> symbols;
  std::set<std::string> inputs;
  for (const Port& input : model.inputs()) {
    inputs.insert(input.name);
    for (const Dim& dim : input.type.shape) dim.CollectSymbols(symbols);
  }
  for (const auto& [name, size] : bindings.dims) {
    if (!symbols.contains(name)) {
      throw InvalidInput("the model has no dimension ", Quoted(name), "; it has ",
                         ListOrNone(symbols));
    }
  }
  for (const auto& [name, sizes] : bindings.shapes) {
    if (!inputs.contains(name)) {
      throw InvalidInput("the model has no input ", Quoted(name), "; it has ", ListOrNone(inputs));
    }
  }
}

void LearnSizes(const Port& input, const Ints& sizes, std::map<std::string, int64_t>& dims) {
  if (!input.type.has_shape) return;
  const auto mismatch = [&](const auto&... detail) {
    return InvalidInput("input ", Quoted(input.name), " has the shape ", ToString(sizes),
                        ", expected ", ToString(input.type.shape), detail...);
  };
  if (std::ssize(sizes) != input.type.rank()) throw mismatch();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const Dim& declared = input.type.shape[axis];
    if (const std::string* symbol = declared.symbol()) {
      const int64_t known = dims.emplace(*symbol, sizes[axis]).first->second;
      if (known != sizes[axis]) throw mismatch(" with ", Quoted(*symbol), " = ", known);
    } else if (declared != sizes[axis]) {
      throw mismatch();
    }
  }
}

}  // namespace

std::vector<Type> BindInputTypes(const SourceModel& model, const Bindings& bindings) {
  CheckNames(model, bindings);
  std::map<std::string, Ints> shapes = bindings.shapes;
  for (const auto& [name, tensor] : bindings.values) shapes[name] = tensor.sizes();
  std::map<std::string, int64_t> dims = bindings.dims;
  for (const Port& input : model.inputs()) {
    if (shapes.contains(input.name)) LearnSizes(input, shapes[input.name], dims);
  }
  std::vector<Type> types;
  for (const Port& input : model.inputs()) {
    Type& type = types.emplace_back(input.type);
    if (shapes.contains(input.name)) type = {type.dtype, ToShape(shapes[input.name])};
    for (Dim& dim : type.shape) {
      if (dim.symbol() != nullptr && dims.contains(*dim.symbol())) dim = dims[*dim.symbol()];
    }
    try {
      if (type.is_static()) ByteSize(type.dtype, type.sizes());
    } catch (const Error& error) {
      throw error.Within("input ", Quoted(input.name));
    }
  }
  return types;
}

}  // namespace opf
