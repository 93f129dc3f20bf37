#include "diagnostics/compare/expected_outputs.h"

#include <algorithm>

#include "engine/engine.h"
#include "frontend/tensors/tensor_files.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

// Another runtime rounds in other places, and may use approximate functions.
constexpr double kTolerancesOfOthers = 10;

// A float may come in any width, as NumPy has no bf16.
void CheckExpectedType(const Tensor& tensor, const Type& type, const std::string& what) {
  const bool fits = IsFloat(type.dtype) ? IsFloat(tensor.dtype()) : tensor.dtype() == type.dtype;
  if (!fits || tensor.type().shape != type.shape)
    throw InvalidInput(what, " is ", tensor.type(), ", and the model gives ", type);
}

size_t OutputNamed(const SourceModel& model, const std::string& name) {
  std::vector<std::string> names;
  for (const Port& port : model.outputs()) names.push_back(port.name);
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  throw InvalidInput("the model has no output ", Quoted(name), Suggestion(name, names));
}

ExpectedResults ReadExpected(const Referee& referee) {
  const SourceModel& model = referee.model();
  const Expectations& wanted = referee.options().expected;
  std::vector<NamedTensor> tensors;
  if (!wanted.folder.empty()) tensors = ReadOutputFolder(model, wanted.folder);
  for (const auto& [name, path] : wanted.files)
    tensors.push_back({name, ReadTensorByExtension(path, name)});
  ExpectedResults expected{std::vector<Tensor>(model.outputs().size())};
  for (const auto& [name, tensor] : tensors) {
    const size_t output = OutputNamed(model, name);
    CheckExpectedType(tensor, referee.output_types()[output],
                      "the expected output " + Quoted(name));
    expected.pooled[output] = tensor.Reshaped({tensor.elements()});
  }
  return expected;
}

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

Sample InputsFor(const SourceModel& other, const Sample& sample) {
  std::vector<Port> ports = other.inputs();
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

// It runs unfused and in its own types, so that it stands for what its file says.
ExpectedResults RunSecondModel(const Referee& referee,
                               const std::shared_ptr<const SourceModel>& other) {
  const Options options{.device = referee.options().device,
                        .ordinal = referee.options().ordinal,
                        .passes = {.fuse = false, .matmul_backend = MatMulBackend::kLibrary},
                        .tune = false};
  const std::vector<size_t> sources =
      Counterparts(NamesOfAll(referee.model().outputs()), NamesOfAll(other->outputs()), "output");
  const Sample first = InputsFor(*other, referee.samples()[0]);
  Engine engine(other, options, ViewsOf(first));
  std::vector<std::vector<Tensor>> results;
  for (const Sample& sample : referee.samples()) {
    const Sample inputs = InputsFor(*other, sample);
    const std::vector<NamedTensor> outputs = engine.Run(ViewsOf(inputs), nullptr);
    std::vector<Tensor>& own = results.emplace_back();
    for (const size_t source : sources) {
      const auto& [name, tensor] = outputs[source];
      CheckExpectedType(tensor, referee.output_types()[own.size()], "its output " + Quoted(name));
      own.push_back(tensor);
    }
  }
  const DType narrowest = NarrowestFloat(ImportFor(*other, options, ViewsOf(first)));
  return {Pooled(results), Tolerance(narrowest, Precision::kModel)};
}

}  // namespace

ExpectedResults FindExpectedOutputs(const Referee& referee, size_t given) {
  const Expectations& wanted = referee.options().expected;
  const bool has_files = !wanted.folder.empty() || !wanted.files.empty();
  if (has_files && !wanted.model.empty())
    throw InvalidInput("give either expected outputs or a second model, not both");
  if (has_files) {
    if (given < referee.samples()[0].size()) {
      throw InvalidInput("expected outputs need every input that gave them",
                         IfCommandLine("; add --inputs DIR or --input NAME=FILE"));
    }
    return ReadExpected(referee);
  }
  if (wanted.model.empty()) {
    if (wanted.tolerance)
      throw InvalidInput(
          "a tolerance is for expected outputs or a second model, and none is given");
    return {std::vector<Tensor>(referee.model().outputs().size())};
  }
  const auto other = SourceModel::Load(wanted.model);
  try {
    return RunSecondModel(referee, other);
  } catch (const Error& error) {
    throw error.Within("the second model ", Quoted(wanted.model.string()));
  }
}

Agreement JudgeAgreement(Referee& referee, const ExpectedResults& expected, size_t output,
                         const Tensor& fused) {
  const Tensor& wanted = expected.pooled[output];
  const std::optional<double> given = referee.options().expected.tolerance;
  const double own = referee.ToleranceOf(output);
  const double tolerance =
      given.value_or(own == 0 ? 0 : kTolerancesOfOthers * std::max(own, expected.tolerance));
  const Judgement direct = Judge({wanted, wanted, fused}, tolerance);
  // Without a user's tolerance, it may be as far from fp64 as the model's conditioning explains.
  const bool holds =
      direct.verdict != Verdict::kMismatch ||
      (!given && referee.JudgeOutput(output, wanted, tolerance).verdict != Verdict::kMismatch);
  return {direct.fused, tolerance, holds};
}

bool Mismatches(Referee& referee, const std::vector<Tensor>& results,
                const ExpectedResults* expected) {
  const auto mismatches = [&](size_t i) {
    if (expected == nullptr)
      return referee.JudgeOutput(i, results[i], referee.ToleranceOf(i)).verdict ==
             Verdict::kMismatch;
    return expected->pooled[i].has_value() &&
           !JudgeAgreement(referee, *expected, i, results[i]).holds;
  };
  return std::ranges::any_of(Range(0, std::ssize(results)), mismatches);
}

bool Mismatches(Referee& referee, const Options& options, const ExpectedResults* expected) {
  Program program = referee.Build(options);
  return Mismatches(referee, referee.RunPooled(program), expected);
}

}  // namespace opf
