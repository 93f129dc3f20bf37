#include "diagnostics/compare/referee.h"

#include <algorithm>

#include "engine/inputs/random_inputs.h"
#include "ir/eval/evaluator.h"
#include "support/error.h"

namespace opf {
namespace {

// The error of fewer values is mostly chance, so a small output is pooled over several seeds.
constexpr int64_t kMinPooledValues = 256;
constexpr int64_t kMaxSeeds = 32;
constexpr int kNoiseDirections = 3;

bool QuantizesToE4m3(const Node& node) {
  return node.op == Op::kToE4m3 ||
         (node.op == Op::kComposite && std::ranges::any_of(node.body()->nodes(), QuantizesToE4m3));
}

}  // namespace

DType NarrowestFloat(const Graph& graph) {
  DType narrowest = DType::kUnknown;
  for (const Node& node : graph.nodes()) {
    // A model that only stores or casts to a type still computes in the wider one.
    if (node.op == Op::kCast || node.operands.empty()) continue;
    for (const Value* result : node.result_values()) {
      // Tensor cores keep little more of a sum of fp8 products than fp16 does.
      const DType dtype = QuantizesToE4m3(node) ? DType::kF16 : result->dtype();
      if (Tolerance(dtype, Precision::kModel) > Tolerance(narrowest, Precision::kModel))
        narrowest = dtype;
    }
  }
  return narrowest;
}

std::string PrecisionName(DType narrowest, Precision precision) {
  if (narrowest == DType::kF16) return "fp16";
  if (narrowest == DType::kBF16) return "bf16";
  return narrowest == DType::kF64 ? "fp64" : std::string(Name(precision));
}

std::vector<Tensor> Pooled(const std::vector<std::vector<Tensor>>& results) {
  std::vector<Tensor> pooled;
  for (size_t i = 0; i < results[0].size(); ++i) {
    const int64_t elements = results[0][i].elements();
    std::vector<Tensor> parts;
    for (const auto& outputs :
         std::span(results).first(elements < kMinPooledValues ? results.size() : 1))
      parts.push_back(outputs[i].Reshaped({elements}));
    const Type type{parts[0].dtype(), {elements * std::ssize(parts)}};
    pooled.push_back(parts.size() == 1
                         ? parts[0]
                         : EvaluatePrimitive(Op::kConcat, attr::Concat{0}, parts, type));
  }
  return pooled;
}

Referee::Referee(const SourceModel& model, Options options, const std::vector<TensorView>& given)
    : model_(model),
      options_(std::move(options)),
      backend_(options_),
      scope_(backend_.Enter()),
      samples_{CompleteInputs(model_, options_, given)} {
  const Graph graph = Import();
  narrowest_ = NarrowestFloat(graph);
  for (const Value* output : graph.outputs()) output_types_.push_back(output->type);
  AddSeeds(given);
}

std::vector<TensorView> Referee::Matched(const Sample& sample) const {
  return MatchPorts(model_.inputs(), ViewsOf(sample), "input");
}

Graph Referee::Import(FloatTypes floats) const {
  return ImportFor(model_, options_, ViewsOf(samples_[0]), floats);
}

bool Referee::DependsOnData() const {
  return opf::Import(model_, BindInputs(model_, options_, Matched(samples_[0]))).depends_on_data;
}

Options Referee::UnfusedOptions() const {
  Options options = options_;
  options.passes.fuse = false;
  options.passes.matmul_backend = MatMulBackend::kLibrary;
  options.passes.switches = {.in_fp32 = options_.passes.switches.in_fp32};
  return options;
}

Program Referee::Build(const Options& options) const {
  Program program(Import(), options, backend_);
  if (options.tune) program.Tune(Matched(samples_[0]));
  return program;
}

void Referee::AddSeeds(const std::vector<TensorView>& given) {
  if (samples_[0].size() == given.size() || DependsOnData()) return;
  int64_t seeds = 1;
  for (const Type& type : output_types_) {
    if (type.is_static() && type.elements() > 0)
      seeds = std::max(seeds, CeilDiv(kMinPooledValues, type.elements()));
  }
  Options reseeded = options_;
  while (std::ssize(samples_) < std::min(seeds, kMaxSeeds)) {
    ++reseeded.seed;
    samples_.push_back(CompleteInputs(model_, reseeded, given));
  }
}

std::vector<Tensor> Referee::RunPooled(Program& program, const std::vector<Sample>& samples) const {
  std::vector<std::vector<Tensor>> results;
  for (const Sample& sample : samples) {
    program.Poison();
    results.push_back(program.Run(Matched(sample),
                                  backend_.gpu() != nullptr ? backend_.gpu()->stream() : nullptr));
    // Only the first sample's large outputs are judged.
    for (Tensor& result : results.back()) {
      if (results.size() > 1 && result.elements() >= kMinPooledValues) result = {};
    }
  }
  return Pooled(results);
}

// Moving the inputs both ways along a few directions crosses any discontinuity that is near.
std::vector<Sensitivity> Referee::Probe(double noise) {
  std::vector<Sensitivity> sensitivities(model_.outputs().size(), {.noise = noise});
  for (int trial = 0; trial < 2 * kNoiseDirections; ++trial) {
    std::vector<Sample> moved = samples_;
    uint64_t seed = static_cast<uint64_t>(trial / 2) << 32;
    for (Sample& sample : moved) {
      for (NamedTensor& input : sample)
        input.tensor = Perturbed(input.tensor, trial % 2 == 0 ? noise : -noise, seed++);
    }
    const std::vector<Tensor> results = RunPooled(*in_fp64_, moved);
    for (size_t i = 0; i < results.size(); ++i) sensitivities[i].references.push_back(results[i]);
  }
  return sensitivities;
}

double Referee::ToleranceOf(size_t output) const {
  const double own = Tolerance(output_types_[output].dtype, options_.passes.precision);
  return own == 0 ? 0 : std::max(own, Tolerance(narrowest_, options_.passes.precision));
}

Judgement Referee::JudgeOutput(size_t output, const Tensor& pooled, double tolerance) {
  if (!in_fp64_) {
    const Options plain{.passes = {.strict = true, .fuse = false}};
    reference_ = RunPooled(in_fp64_.emplace(Import(FloatTypes::kAllF64), plain, backend_));
  }
  const Contest contest{reference_[output], unfused_[output], pooled};
  if (contest.reference.sizes() != pooled.sizes() || contest.unfused.sizes() != pooled.sizes()) {
    throw Unsupported("rounding changes the size of output ", Quoted(model_.outputs()[output].name),
                      " on these inputs, so there is nothing to compare; try others");
  }
  Judgement judged = Judge(contest, tolerance);
  const double model_tolerance = Tolerance(narrowest_, options_.passes.precision);
  if (judged.verdict == Verdict::kPassed || model_tolerance == 0 || DependsOnData()) return judged;
  if (sensitivities_.empty()) sensitivities_ = Probe(4 * model_tolerance);
  return Judge(contest, tolerance, sensitivities_[output]);
}

}  // namespace opf
