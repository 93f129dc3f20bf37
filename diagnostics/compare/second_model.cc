#include "diagnostics/compare/second_model.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "engine/inputs/fetch.h"
#include "support/error.h"

namespace opf {
namespace {

// For each of `ports`, which of `others` stands for it: by name if all are there, else by position.
std::vector<size_t> Counterparts(const std::vector<std::string>& ports,
                                 const std::vector<std::string>& others, std::string_view role) {
  std::vector<size_t> found;
  found.reserve(ports.size());
  for (const std::string& name : ports)
    found.push_back(std::ranges::find(others, name) - others.begin());
  if (std::ranges::count(found, others.size()) == 0) return found;
  if (ports.size() != others.size()) {
    throw InvalidInput("the two models have ", role, "s of other names, and not as many of them");
  }
  for (size_t i = 0; i < found.size(); ++i) found[i] = i;
  return found;
}

template <class Named>
std::vector<std::string> NamesOfAll(const std::vector<Named>& list) {
  std::vector<std::string> names;
  names.reserve(list.size());
  for (const Named& entry : list) names.push_back(entry.name);
  return names;
}

std::set<std::string> QuantizedOperators(const SourceModel& model) {
  std::set<std::string> found;
  for (const auto& node : model.nodes()) {
    const std::string& type = node->op_type;
    if (absl::StrContainsIgnoreCase(type, "quantize") || absl::StrContains(type, "Integer") ||
        type.starts_with("QLinear") || type == "QGemm" || type.ends_with("NBits")) {
      found.insert(type);
    }
  }
  return found;
}

}  // namespace

bool IsQuantized(const SourceModel& model) { return !QuantizedOperators(model).empty(); }

void CheckExpectedType(const Tensor& tensor, const Type& type, const std::string& what) {
  const bool fits = IsFloat(type.dtype) ? IsFloat(tensor.dtype()) : tensor.dtype() == type.dtype;
  if (!fits || tensor.type().shape != type.shape)
    throw InvalidInput(what, " is ", tensor.type(), ", and the model gives ", type);
}

SecondModel::SecondModel(const SourceModel& first, const Options& options, const Sample& example)
    : path_(options.expected.model),
      model_(SourceModel::Load(path_)),
      options_{.device = options.device,
               .ordinal = options.ordinal,
               .passes = {.fuse = false, .matmul_backend = MatMulBackend::kLibrary},
               .tune = false,
               .seed = options.seed} {
  const DType of_first = NarrowestFloat(ImportFor(first, options, ViewsOf(example)));
  DType own = DType::kUnknown;
  try {
    NodeNames inner;
    for (const Port& output : first.outputs()) {
      if (options.fetched.Includes({.name = output.name})) inner.patterns.push_back(output.name);
    }
    model_ = WithFetched(model_, inner);
    sources_ = Counterparts(NamesOfAll(first.outputs()), NamesOfAll(model_->outputs()), "output");
    const Sample inputs = InputsFor(example);
    engine_ = std::make_unique<Engine>(model_, options_, ViewsOf(inputs));
    own = NarrowestFloat(ImportFor(*model_, options_, ViewsOf(inputs)));
  } catch (const Error& error) {
    throw Named(error);
  }
  tolerance_ = std::max(Tolerance(own, Precision::kModel), Tolerance(of_first, Precision::kModel));
  if (own != of_first && IsFloat(own) && IsFloat(of_first)) relation_ = Relation::kConverted;
  if (QuantizedOperators(first) != QuantizedOperators(*model_)) relation_ = Relation::kQuantized;
}

Sample SecondModel::InputsFor(const Sample& sample) const {
  std::vector<Port> ports = model_->inputs();
  std::erase_if(ports, [&](const Port& port) {
    return port.default_value.has_value() &&
           std::ranges::count(sample, port.name, &NamedTensor::name) == 0;
  });
  Sample inputs;
  for (const size_t source : Counterparts(NamesOfAll(ports), NamesOfAll(sample), "input")) {
    const Port& port = ports[inputs.size()];
    const Tensor& tensor = sample[source].tensor;
    const bool converts = IsFloat(tensor.dtype()) && IsFloat(port.type.dtype);
    inputs.push_back({port.name, converts ? tensor.As(port.type.dtype) : tensor});
  }
  return inputs;
}

std::vector<Tensor> SecondModel::Run(const Sample& sample, const std::vector<Type>& types) try {
  const Sample inputs = InputsFor(sample);
  const std::vector<NamedTensor> outputs = engine_->Run(ViewsOf(inputs), nullptr);
  std::vector<Tensor> results;
  for (const size_t source : sources_) {
    const auto& [name, tensor] = outputs[source];
    CheckExpectedType(tensor, types[results.size()], "its output " + Quoted(name));
    results.push_back(tensor);
  }
  return results;
} catch (const Error& error) {
  throw Named(error);
}

Error SecondModel::Named(const Error& error) const {
  return error.Within("the second model ", Quoted(path_.string()));
}

}  // namespace opf
