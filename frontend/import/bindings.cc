#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "frontend/import/importer.h"
#include "ir/sizes/formula.h"
#include "support/error.h"

namespace opf {
namespace {

std::string ListOrNone(const std::set<std::string>& names) {
  if (names.empty()) return "none";
  return absl::StrJoin(names, ", ", [](std::string* out, auto& name) { *out += Quoted(name); });
}

using SizesByName = std::map<std::string, int64_t>;

std::set<std::string> SizeNames(const SourceModel& model) {
  std::set<std::string> names;
  for (const Port& input : model.inputs()) {
    for (const Dim& dim : input.type.shape) dim.CollectSymbols(names);
  }
  return names;
}

// None if `name` is a plain name.
std::set<std::string> FormulaParts(const std::string& name) {
  std::set<std::string> parts;
  if (const std::optional<Dim> formula = EvaluateFormula(name, Dim::Symbol))
    formula->CollectSymbols(parts);
  parts.erase(name);
  return parts;
}

void CheckNames(const SourceModel& model, const Bindings& bindings) {
  const std::set<std::string> symbols = SizeNames(model);
  std::set<std::string> inputs;
  for (const Port& input : model.inputs()) inputs.insert(input.name);
  for (const std::string& name : std::views::keys(bindings.dims)) {
    const auto is_made_from_it = [&](const std::string& other) {
      return FormulaParts(other).contains(name);
    };
    if (!symbols.contains(name) && !model.placeholders().contains(name) &&
        std::ranges::none_of(symbols, is_made_from_it)) {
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

void LearnSizes(const Port& input, const Ints& sizes, SizesByName& dims) {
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
      // Any axis of an empty cache may be the 0. Optimum's merged decoders give it no batch.
      if (known != sizes[axis] && sizes[axis] != 0)
        throw mismatch(" with ", Quoted(*symbol), " = ", known);
    } else if (declared != sizes[axis]) {
      throw mismatch();
    }
  }
}

// Empty tensors come last, since their other sizes need not agree with the rest.
void LearnAllSizes(const SourceModel& model, const std::map<std::string, Ints>& shapes,
                   SizesByName& dims) {
  for (const bool is_empty : {false, true}) {
    for (const Port& input : model.inputs()) {
      const auto given = shapes.find(input.name);
      if (given != shapes.end() && (std::ranges::count(given->second, 0) > 0) == is_empty)
        LearnSizes(input, given->second, dims);
    }
  }
}

// A number in a formula may be the size of the exporter's example, as in Optimum's
// `past_sequence_length + 1`, which holds for one new token alone.
bool IsBinding(const std::string& formula) {
  const Dim size = *EvaluateFormula(formula, Dim::Symbol);
  return size.offset() == 0 && std::ranges::all_of(size.terms(), [](const auto& term) {
           return term.second > 0 && std::ranges::all_of(term.first, [](const Dim::Factor& factor) {
                    return factor.kind == Dim::Factor::Kind::kSymbol;
                  });
         });
}

void ComputeFormulas(const SourceModel& model, SizesByName& dims) {
  const auto is_known = [&](const std::string& name) { return dims.contains(name); };
  for (const std::string& name : SizeNames(model)) {
    const std::set<std::string> parts = FormulaParts(name);
    if (parts.empty() || !std::ranges::all_of(parts, is_known)) continue;
    if (is_known(name) && !IsBinding(name)) continue;
    const std::optional<Dim> size = EvaluateFormula(name, [&](const std::string& part) {
      return is_known(part) ? Dim(dims.at(part)) : Dim::Symbol(part);
    });
    const auto error = [&](const auto&... fault) {
      const auto with_size = [&](std::string* out, const std::string& part) {
        absl::StrAppend(out, Quoted(part), " = ", dims.at(part));
      };
      return InvalidInput("the dimension ", Quoted(name), fault..., " with ",
                          absl::StrJoin(parts, " and ", with_size));
    };
    if (!size || size->constant() < 0) throw error(" is no size");
    const int64_t given = dims.emplace(name, size->constant()).first->second;
    if (*size != given) throw error(" is ", given, ", expected ", *size);
  }
}

}  // namespace

bool FollowsFromOtherSizes(const SourceModel& model, const std::string& name) {
  const std::set<std::string> parts = FormulaParts(name);
  return !parts.empty() && std::ranges::includes(SizeNames(model), parts);
}

std::vector<Type> BindInputTypes(const SourceModel& model, const Bindings& bindings) {
  CheckNames(model, bindings);
  std::map<std::string, Ints> shapes = bindings.shapes;
  for (const auto& [name, tensor] : bindings.values) shapes[name] = tensor.sizes();
  SizesByName dims = bindings.dims;
  LearnAllSizes(model, shapes, dims);
  for (const auto& [placeholder, own] : model.placeholders()) {
    if (bindings.dims.contains(placeholder)) dims.emplace(own, bindings.dims.at(placeholder));
  }
  ComputeFormulas(model, dims);
  std::vector<Type> types;
  for (const Port& input : model.inputs()) {
    Type& type = types.emplace_back(input.type);
    if (shapes.contains(input.name)) type = {type.dtype, ToShape(shapes[input.name])};
    for (Dim& dim : type.shape) {
      if (dim.symbol() == nullptr) continue;
      const std::string name = *dim.symbol();
      if (bindings.formulas.contains(name)) dim = bindings.formulas.at(name);
      if (dims.contains(name)) dim = dims.at(name);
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
