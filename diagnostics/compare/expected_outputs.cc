#include "diagnostics/compare/expected_outputs.h"

#include <algorithm>

#include "frontend/tensors/tensor_files.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

bool HasFiles(const Expectations& wanted) {
  return !wanted.folder.empty() || !wanted.files.empty();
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

}  // namespace

void CheckExpectations(const Options& options) {
  const Expectations& wanted = options.expected;
  if (!wanted.model.empty()) {
    if (HasFiles(wanted))
      throw InvalidInput("give either expected outputs or a second model, not both");
    return;
  }
  if (!options.samples.empty() || !wanted.thresholds.empty()) {
    throw InvalidInput("samples and thresholds are for a second model; name it with ",
                       SpellOption("against"));
  }
  if (wanted.tolerance && !HasFiles(wanted))
    throw InvalidInput("a tolerance is for expected outputs or a second model, and none is given");
}

ExpectedResults ReadExpectedOutputs(const Referee& referee, size_t given) {
  if (!HasFiles(referee.options().expected))
    return {std::vector<Tensor>(referee.model().outputs().size())};
  if (given < referee.samples()[0].size()) {
    throw InvalidInput("expected outputs need every input that gave them",
                       IfCommandLine("; add --inputs DIR or --input NAME=FILE"));
  }
  return ReadExpected(referee);
}

ExpectedResults ExpectedOf(SecondModel& second, const Referee& referee) {
  std::vector<std::vector<Tensor>> results;
  for (const Sample& sample : referee.samples())
    results.push_back(second.Run(sample, referee.output_types()));
  return {Pooled(results), second.tolerance()};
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
