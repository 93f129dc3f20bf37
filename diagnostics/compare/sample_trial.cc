#include "diagnostics/compare/sample_trial.h"

#include <algorithm>
#include <cmath>

#include "engine/inputs/samples.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"
#include "support/progress.h"

namespace opf {
namespace {

// Quantizing moves single elements far, so only the whole tensor is judged. This error is what that
// cosine allows, and it also sees a wrong scale.
constexpr double kQuantizedCosine = 0.98;
constexpr double kQuantizedError = 0.2;
constexpr double kQuantizedEqualShare = 0.99;

Sample CompletedSample(const SourceModel& model, const Options& options, const Path& path,
                       const std::vector<TensorView>& given) {
  Sample known = path.empty() ? Sample() : ReadSample(model, path);
  for (const TensorView& view : MatchPorts(model.inputs(), given, "input")) {
    if (!view.is_given()) continue;
    std::erase_if(known, [&](const NamedTensor& input) { return input.name == view.name; });
    known.push_back({view.name, view.AsTensor()});
  }
  // What it gives may only point into `known`.
  for (const NamedTensor& input : CompleteInputs(model, options, ViewsOf(known))) {
    if (std::ranges::count(known, input.name, &NamedTensor::name) == 0) known.push_back(input);
  }
  // A second model may match them by position.
  std::ranges::sort(known, {}, [&](const NamedTensor& input) {
    return std::ranges::find(model.inputs(), input.name, &Port::name);
  });
  return known;
}

// The least tolerance that it passes, so that the worst sample stands for all.
double ToleranceNeeded(const Distance& distance, DType dtype) {
  if (distance.wrong_kind > 0 || (!IsFloat(dtype) && distance.largest > 0)) return HUGE_VAL;
  return std::max(distance.relative,
                  distance.largest / (10 * (distance.scale > 0 ? distance.scale : 1)));
}

void CheckThresholdsApply(const Thresholds& thresholds, const std::vector<Fidelity>& outputs) {
  const auto check = [&](std::string_view option, bool is_set, const auto& applies,
                         std::string_view need) {
    if (is_set && std::ranges::none_of(outputs, applies))
      throw InvalidInput(SpellOption(option), " would check nothing, since no output has ", need);
  };
  check("min-cosine", thresholds.min_cosine.has_value(), &Fidelity::is_float, "floats");
  check(
      "min-top-1", thresholds.min_top_1.has_value(),
      [](const Fidelity& output) { return output.top_1.has_value(); },
      "integers, or rows of several floats");
  check(
      "min-top-k", thresholds.min_top_k.has_value(),
      [](const Fidelity& output) { return output.top_k.has_value(); },
      "rows of more than k floats");
}

void ApplyThresholds(const Expectations& wanted, SampleTrial& trial) {
  const bool is_quantized = trial.second->relation() == Relation::kQuantized;
  CheckThresholdsApply(wanted.thresholds, trial.outputs);
  // Whatever the thresholds, NaN and infinities must be in the same places.
  for (const Fidelity& output : trial.outputs) trial.shortfalls.push_back(Shortfalls(output, {}));
  if (wanted.thresholds.empty() && (!is_quantized || wanted.tolerance)) return;
  trial.thresholds = wanted.thresholds.empty()
                         ? Thresholds{.min_cosine = kQuantizedCosine,
                                      .max_errors = {{"relative", kQuantizedError}}}
                         : wanted.thresholds;
  for (size_t i = 0; i < trial.outputs.size(); ++i) {
    // Integers are most often labels, which are equal or not.
    const bool are_labels = !trial.outputs[i].is_float && wanted.thresholds.max_errors.empty();
    const Thresholds for_labels{
        .min_top_1 = wanted.thresholds.min_top_1.value_or(is_quantized ? kQuantizedEqualShare : 1)};
    trial.shortfalls[i] = Shortfalls(trial.outputs[i], are_labels ? for_labels : *trial.thresholds);
  }
}

}  // namespace

SampleTrial TrySamples(const SourceModel& model, const Options& options,
                       const std::vector<TensorView>& given) {
  const std::vector<Path> paths =
      options.samples.empty() ? std::vector<Path>(1) : ListSamples(model, options.samples);
  SampleTrial trial{.samples = paths.size()};
  std::vector meters(model.outputs().size(), FidelityMeter(options.expected.top_k));
  std::optional<Engine> engine;
  double worst_need = -1;
  const auto run = [&](const Path& path) {
    const Sample sample = CompletedSample(model, options, path, given);
    if (!engine) {
      trial.second = std::make_shared<SecondModel>(model, options, sample);
      engine.emplace(std::shared_ptr<const SourceModel>(std::shared_ptr<void>(), &model), options,
                     ViewsOf(sample));
    }
    const std::vector<NamedTensor> got = engine->Run(ViewsOf(sample), nullptr);
    std::vector<Type> types;
    types.reserve(got.size());
    for (const NamedTensor& output : got) types.push_back(output.tensor.type());
    const std::vector<Tensor> wanted = trial.second->Run(sample, types);
    double need = 0;
    for (size_t i = 0; i < got.size(); ++i)
      need =
          std::max(need, ToleranceNeeded(meters[i].Add(got[i].tensor, wanted[i]), types[i].dtype));
    if (need <= worst_need) return;
    worst_need = need;
    trial.worst_path = path;
    trial.worst = sample;
  };
  Progress progress(options.progress, "comparing samples", std::ssize(paths));
  for (const Path& path : paths) {
    ThrowIfInterrupted();
    try {
      run(path);
    } catch (const Error& error) {
      throw path.empty() ? error : error.Within("the sample ", Quoted(path.string()));
    }
    progress.Advance();
  }
  for (const FidelityMeter& meter : meters) trial.outputs.push_back(meter.Result());
  ApplyThresholds(options.expected, trial);
  return trial;
}

}  // namespace opf
