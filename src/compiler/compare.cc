#include "compiler/compare.h"

#include <algorithm>
#include <chrono>

#include "compiler/program.h"
#include "compiler/random_inputs.h"
#include "ir/error.h"
#include "ir/eval/evaluator.h"
#include "runtime/timing.h"

namespace opf {
namespace {

// The error of fewer values is mostly chance, so a small output is pooled over several seeds.
constexpr int64_t kMinPooledValues = 256;
constexpr int64_t kMaxSeeds = 32;
constexpr int kNoiseDirections = 3;

using Sample = std::vector<NamedTensor>;

// The narrowest float type that the model computes in.
DType NarrowestFloat(const Graph& graph) {
  DType narrowest = DType::kUnknown;
  for (const Node& node : graph.nodes()) {
    // A model that only stores or casts to a type still computes in the wider one.
    if (node.op == Op::kCast || node.operands.empty()) continue;
    for (const Value* result : node.result_values()) {
      if (ErrorFloor(result->dtype(), Precision::kModel) >
          ErrorFloor(narrowest, Precision::kModel)) {
        narrowest = result->dtype();
      }
    }
  }
  return narrowest;
}

std::string PrecisionName(DType narrowest, Precision precision) {
  if (narrowest == DType::kF16) return "fp16";
  if (narrowest == DType::kBF16) return "bf16";
  return narrowest == DType::kF64 ? "fp64" : std::string(Name(precision));
}

Comparison::Side Summarize(const Plan& plan) {
  Comparison::Side side;
  for (const Launch* launch : plan.launches()) {
    side.kernels += launch->kernels();
    side.bytes += launch->cost.bytes;
    side.flops += launch->cost.flops;
  }
  for (const Step& step : plan.steps)
    side.host_steps += std::holds_alternative<HostStep>(step) ? 1 : 0;
  return side;
}

// The ONNX nodes of the kernels that split fp32.
std::set<int> SplitProducts(const Plan& plan) {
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
  Comparer(const SourceModel& model, Options options, const std::vector<TensorView>& given)
      : model_(model),
        options_(std::move(options)),
        given_(given),
        backend_(options_),
        scope_(backend_.Enter()) {
    samples_.push_back(CompleteInputs(model_, options_, given_));
  }

  Comparison Run() && {
    const DType narrowest = NarrowestFloat(Import(FloatTypes::kAsWritten));
    comparison_.device = backend_.name();
    comparison_.precision = PrecisionName(narrowest, options_.passes.precision);

    const auto start = std::chrono::steady_clock::now();
    Program fused = Build(/*fuse=*/true);
    comparison_.compile_seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    Program unfused = Build(/*fuse=*/false);
    comparison_.fused = Summarize(fused.plan());
    comparison_.unfused = Summarize(unfused.plan());

    AddSeeds(fused.plan());
    const std::vector<Tensor> fused_results = RunPooled(fused, samples_);
    const std::vector<Tensor> unfused_results = RunPooled(unfused, samples_);
    if (backend_.gpu() != nullptr) Time(unfused, fused);
    JudgeOutputs(unfused_results, fused_results, ErrorFloor(narrowest, options_.passes.precision));
    return std::move(comparison_);
  }

 private:
  std::vector<TensorView> Matched(const Sample& sample) const {
    return MatchPorts(model_.inputs(), ViewsOf(sample), "input");
  }

  Graph Import(FloatTypes floats) const {
    return ImportFor(model_, options_, ViewsOf(samples_[0]), floats);
  }

  // Then the programs hold for the first sample alone.
  bool DependsOnData() const {
    return opf::Import(model_, BindInputs(model_, options_, Matched(samples_[0]))).depends_on_data;
  }

  void Time(Program& unfused, Program& fused) {
    std::vector<std::function<void()>> contenders = {[&] { unfused.Replay(); },
                                                     [&] { fused.Replay(); }};
    std::optional<Program> split;
    if (const std::set<int> products = SplitProducts(fused.plan()); !products.empty()) {
      split.emplace(Build(/*fuse=*/false, products)).Upload(Matched(samples_[0]));
      contenders.emplace_back([&] { split->Replay(); });
    }
    const std::vector<double> times = Stopwatch(backend_.gpu()->stream()).MedianUs(contenders);
    comparison_.unfused.time_us = times[0];
    comparison_.fused.time_us = times[1];
    if (split) comparison_.unfused_split_us = times[2];
  }

  Program Build(bool fuse, const std::set<int>& split = {}) const {
    Options options = options_;
    options.passes.fuse = fuse;
    options.passes.overruled = split;
    if (!fuse) options.passes.products = split.empty() ? Products::kLibrary : Products::kAuto;
    Program program(Import(FloatTypes::kAsWritten), options, backend_);
    if (options.tune) program.Tune(Matched(samples_[0]));
    return program;
  }

  void AddSeeds(const Plan& plan) {
    if (samples_[0].size() == given_.size() || DependsOnData()) return;
    int64_t seeds = 1;
    for (const Type& type : plan.output_types) {
      if (type.elements() > 0) seeds = std::max(seeds, CeilDiv(kMinPooledValues, type.elements()));
    }
    Options reseeded = options_;
    while (std::ssize(samples_) < std::min(seeds, kMaxSeeds)) {
      ++reseeded.seed;
      samples_.push_back(CompleteInputs(model_, reseeded, given_));
    }
  }

  // Each output as a vector: from the first sample, or from all of them if it is small.
  std::vector<Tensor> RunPooled(Program& program, const std::vector<Sample>& samples) const {
    std::vector<std::vector<Tensor>> parts(model_.outputs().size());
    for (const Sample& sample : samples) {
      program.Poison();
      const std::vector<Tensor> results = program.Run(
          Matched(sample), backend_.gpu() != nullptr ? backend_.gpu()->stream() : nullptr);
      for (size_t i = 0; i < results.size(); ++i) {
        const int64_t elements = results[i].elements();
        if (parts[i].empty() || elements < kMinPooledValues)
          parts[i].push_back(results[i].Reshaped({elements}));
      }
    }
    std::vector<Tensor> pooled;
    for (const std::vector<Tensor>& own : parts) {
      const Type type{own[0].dtype(), {own[0].elements() * std::ssize(own)}};
      pooled.push_back(own.size() == 1 ? own[0]
                                       : EvaluatePrimitive(Op::kConcat, {.axes = {0}}, own, type));
    }
    return pooled;
  }

  // Moving the inputs both ways along a few directions crosses any discontinuity that is near.
  std::vector<Sensitivity> Probe(Program& reference, double noise) const {
    std::vector<Sensitivity> sensitivities(model_.outputs().size(), {.noise = noise});
    for (int trial = 0; trial < 2 * kNoiseDirections; ++trial) {
      std::vector<Sample> moved = samples_;
      uint64_t seed = static_cast<uint64_t>(trial / 2) << 32;
      for (Sample& sample : moved) {
        for (NamedTensor& input : sample)
          input.tensor = Perturbed(input.tensor, trial % 2 == 0 ? noise : -noise, seed++);
      }
      const std::vector<Tensor> results = RunPooled(reference, moved);
      for (size_t i = 0; i < results.size(); ++i) sensitivities[i].references.push_back(results[i]);
    }
    return sensitivities;
  }

  void JudgeOutputs(const std::vector<Tensor>& unfused, const std::vector<Tensor>& fused,
                    double model_floor) {
    Options plain;
    plain.passes = {.strict = true, .fuse = false};
    Program program(Import(FloatTypes::kAllF64), plain, backend_);
    const std::vector<Tensor> reference = RunPooled(program, samples_);
    std::vector<Sensitivity> sensitivities;
    for (size_t i = 0; i < reference.size(); ++i) {
      if (reference[i].sizes() != fused[i].sizes() || unfused[i].sizes() != fused[i].sizes()) {
        throw Unsupported("rounding changes the size of output ", Quoted(model_.outputs()[i].name),
                          " on these inputs, so there is nothing to compare; try others");
      }
      const Contest contest{reference[i], unfused[i], fused[i]};
      const double own_floor = ErrorFloor(fused[i].dtype(), options_.passes.precision);
      const double floor = own_floor == 0 ? 0 : std::max(own_floor, model_floor);
      Judgement judged = Judge(contest, floor);
      if (judged.verdict != Verdict::kPassed && model_floor > 0 && !DependsOnData()) {
        if (sensitivities.empty()) sensitivities = Probe(program, 4 * model_floor);
        judged = Judge(contest, floor, sensitivities[i]);
      }
      comparison_.unfused.error = std::max(comparison_.unfused.error, judged.unfused.error);
      comparison_.fused.error = std::max(comparison_.fused.error, judged.fused.error);
      comparison_.verdict = std::max(comparison_.verdict, judged.verdict);
      comparison_.outputs.push_back({model_.outputs()[i].name, std::move(judged)});
    }
  }

  const SourceModel& model_;
  Options options_;
  const std::vector<TensorView>& given_;
  Backend backend_;
  std::unique_ptr<DeviceScope> scope_;
  std::vector<Sample> samples_;
  Comparison comparison_;
};

}  // namespace

Comparison Compare(const SourceModel& model, const Options& options,
                   const std::vector<TensorView>& given) {
  return Comparer(model, options, given).Run();
}

}  // namespace opf
