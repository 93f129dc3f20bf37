#include "diagnostics/compare/compare.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "diagnostics/compile_log.h"
#include "runtime/cuda/timing.h"

namespace opf {
namespace {

Comparison::Side Summarize(const Plan& plan) {
  Comparison::Side side;
  for (const Launch* launch : plan.launches()) {
    side.kernels += launch->kernels();
    side.bytes += launch->cost.bytes;
    side.flops += launch->cost.flops;
  }
  return side;
}

// The ONNX nodes of the kernels that split fp32.
std::set<int> SplitGemms(const Plan& plan) {
  std::set<int> positions;
  for (const Launch* launch : plan.launches()) {
    const auto* kernel = std::get_if<KernelCall>(&launch->candidates.front());
    if (kernel == nullptr || !kernel->splits_fp32) continue;
    for (const auto& origin : launch->origins) positions.insert(origin->position);
  }
  return positions;
}

class Comparer {
 public:
  Comparer(const SourceModel& model, const Options& options, const std::vector<TensorView>& given,
           std::optional<SampleTrial> trial)
      : referee_(model, options, given), expected_(ReadExpectedOutputs(referee_, given.size())) {
    if (trial && (!trial->thresholds || options.expected.tolerance))
      expected_ = ExpectedOf(*trial->second, referee_);
    comparison_.trial = std::move(trial);
  }

  Comparison Run() && {
    const Options& options = referee_.options();
    comparison_.device = referee_.backend().name();
    comparison_.target = referee_.backend().target();
    comparison_.precision = PrecisionName(referee_.narrowest(), options.passes.precision);
    const std::vector<Tensor> fused = RunBothSides();
    const bool breaks_rule = JudgeOutputs(fused);
    if (log_.has_widened) NameOverflows();
    if (comparison_.trial) FindCause(*comparison_.trial, fused, breaks_rule);
    if (options.bisect && comparison_.verdict == Verdict::kMismatch) {
      comparison_.bisection = comparison_.is_fault_of_files
                                  ? Bisection()
                                  : Bisect(referee_, breaks_rule ? nullptr : &expected_);
    }
    comparison_.remarks = std::move(log_.remarks);
    return std::move(comparison_);
  }

 private:
  // Returns the fused results.
  std::vector<Tensor> RunBothSides() {
    const auto start = std::chrono::steady_clock::now();
    Program fused = referee_.Build(log_.Watching(referee_.options()));
    comparison_.compile_seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    Program unfused = referee_.Build(referee_.UnfusedOptions());
    comparison_.plan = fused.plan();
    comparison_.fused = Summarize(fused.plan());
    comparison_.unfused = Summarize(unfused.plan());

    std::vector<Tensor> results = referee_.RunPooled(fused);
    referee_.SetUnfused(referee_.RunPooled(unfused));
    if (referee_.backend().gpu() != nullptr) Time(unfused, fused);
    return results;
  }

  void Time(Program& unfused, Program& fused) {
    std::vector<std::function<void()>> contenders = {[&] { unfused.Replay(); },
                                                     [&] { fused.Replay(); }};
    std::optional<Program> split;
    if (std::set<int> matmuls = SplitGemms(fused.plan()); !matmuls.empty()) {
      Options options = referee_.UnfusedOptions();
      options.passes.matmul_backend = MatMulBackend::kAuto;
      options.passes.overruled = std::move(matmuls);
      split.emplace(referee_.Build(options)).Upload(referee_.Matched(referee_.samples()[0]));
      contenders.emplace_back([&] { split->Replay(); });
    }
    const std::vector<double> times =
        Stopwatch(referee_.backend().gpu()->stream()).MedianUs(contenders);
    comparison_.unfused.time_us = times[0];
    comparison_.fused.time_us = times[1];
    if (split) comparison_.unfused_split_us = times[2];
  }

  // Returns whether one breaks the precision rule.
  bool JudgeOutputs(const std::vector<Tensor>& fused) {
    bool mismatches = false;
    for (size_t i = 0; i < fused.size(); ++i) {
      auto& [name, judged, agreement] = comparison_.outputs.emplace_back(
          referee_.model().outputs()[i].name,
          referee_.JudgeOutput(i, fused[i], referee_.ToleranceOf(i)));
      if (IsWithinQuantizationNoise(i, judged)) {
        judged.verdict = Verdict::kPassed;
        judged.reason.clear();
      }
      mismatches |= judged.verdict == Verdict::kMismatch;
      if (expected_.pooled[i].has_value())
        agreement = JudgeAgreement(referee_, expected_, i, fused[i]);
      if (agreement && !agreement->holds && judged.verdict != Verdict::kMismatch) {
        judged.verdict = Verdict::kMismatch;
        judged.reason = Disagreement(*agreement);
      }
      if (comparison_.trial) ApplyShortfalls(*comparison_.trial, i);
      comparison_.unfused.error = std::max(comparison_.unfused.error, judged.unfused.error);
      comparison_.fused.error = std::max(comparison_.fused.error, judged.fused.error);
      comparison_.verdict = std::max(comparison_.verdict, judged.verdict);
    }
    return mismatches;
  }

  // Any rounding flips some of a quantizer's decisions. Over many layers that moves the result
  // about as far as quantizing did, which the precision rule would take for a fault.
  bool IsWithinQuantizationNoise(size_t output, const Judgement& judged) const {
    const std::optional<SampleTrial>& trial = comparison_.trial;
    return trial && trial->thresholds && trial->second->relation() == Relation::kQuantized &&
           IsQuantized(referee_.model()) &&
           judged.fused.error <= 2 * trial->outputs[output].errors.at("relative");
  }

  void ApplyShortfalls(const SampleTrial& trial, size_t output) {
    if (!trial.thresholds && trial.shortfalls[output].empty()) return;
    auto& [name, judged, agreement] = comparison_.outputs[output];
    const std::map<std::string, double>& errors = trial.outputs[output].errors;
    const std::map<std::string, double> most = trial.thresholds.value_or(Thresholds{}).max_errors;
    if (!agreement) {
      agreement = {{errors.at("relative"), errors.at("max")},
                   most.contains("relative") ? most.at("relative") : HUGE_VAL};
    }
    if (trial.shortfalls[output].empty()) return;
    agreement->holds = false;
    if (std::exchange(judged.verdict, Verdict::kMismatch) != Verdict::kMismatch)
      judged.reason = absl::StrCat("it differs from the second model's: ",
                                   absl::StrJoin(trial.shortfalls[output], "; "));
  }

  void FindCause(const SampleTrial& trial, const std::vector<Tensor>& fused, bool breaks_rule) {
    const bool mismatches = comparison_.verdict == Verdict::kMismatch;
    if (mismatches || trial.second->relation() != Relation::kSameTypes ||
        !referee_.options().report.empty())
      comparison_.layers =
          FindLayerErrors(referee_.model(), referee_.options(), *trial.second, trial.worst);
    comparison_.is_fault_of_files = mismatches && !breaks_rule &&
                                    (!Mismatches(referee_, fused, &expected_) ||
                                     Mismatches(referee_, referee_.unfused(), &expected_));
  }

  std::string Disagreement(const Agreement& agreement) const {
    const auto& [distance, tolerance, holds] = agreement;
    const std::string_view other =
        referee_.options().expected.model.empty() ? "the expected output" : "the second model's";
    if (distance.largest == 0)
      return absl::StrCat("it differs from ", other, " in being NaN or infinite");
    return absl::StrFormat(
        "it differs from %s by %.2g, and by %.2g in one element; the tolerance is %.2g", other,
        distance.error, distance.largest, tolerance);
  }

  void NameOverflows() {
    for (const Sample& sample : referee_.samples()) {
      comparison_.overflows = FindOverflows(referee_.Import(), log_.graph, referee_.options(),
                                            referee_.Matched(sample));
      if (!comparison_.overflows.empty()) return;
    }
  }

  Referee referee_;
  ExpectedResults expected_;
  CompileLog log_;
  Comparison comparison_;
};

}  // namespace

Comparison Compare(const SourceModel& model, const Options& options,
                   const std::vector<TensorView>& given) {
  CheckExpectations(options);
  if (options.bisect && !options.reproducer.empty()) CheckReproducerFolder(options.reproducer);
  Options fused = options;
  fused.passes.fuse = true;
  if (options.expected.model.empty()) return Comparer(model, fused, given, {}).Run();
  const SampleTrial trial = TrySamples(model, fused, given);
  return Comparer(model, fused, options.samples.empty() ? given : ViewsOf(trial.worst), trial)
      .Run();
}

}  // namespace opf
