#include "frontend/precision/measurements.h"

#include <bit>
#include <limits>

#include "ir/eval/evaluator.h"

namespace opf {
namespace {

// Rounding larger weights would take longer than the run, and errs no more than their other
// operand.
constexpr int64_t kMaxRoundedConstant = int64_t{1} << 16;

std::span<const float> FloatsOf(const Tensor& tensor) {
  return {reinterpret_cast<const float*>(tensor.data()), static_cast<size_t>(tensor.elements())};
}

// The digits of `half` with the range of fp32, since overflow is judged apart.
Tensor WithDigitsOf(DType half, const Tensor& tensor) {
  const uint32_t unit = 1U << (half == DType::kF16 ? 13 : 16);
  Tensor rounded(DType::kF32, tensor.sizes());
  auto* next = reinterpret_cast<float*>(rounded.mutable_data());
  for (const float value : FloatsOf(tensor)) {
    const auto near = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + unit / 2) & -unit);
    *next++ = std::isfinite(value) && std::isfinite(near) ? near : value;
  }
  return rounded;
}

void AddErrors(const Tensor& exact, const Tensor& rounded, Measurement& measurement) {
  const float* next = FloatsOf(rounded).data();
  for (const double value : FloatsOf(exact)) {
    const double other = *next++;
    if (!std::isfinite(value)) continue;
    const double error = std::isfinite(other) ? other - value : value;
    measurement.squares += value * value;
    measurement.squared_errors += error * error;
  }
}

class RunWatcher {
 public:
  RunWatcher(DType half, Measurements& measurements) : half_(half), measurements_(measurements) {}

  void Note(const Value* value, const Tensor& tensor) {
    const bool is_weight = value->constant() != nullptr && tensor.elements() > kMaxRoundedConstant;
    if (IsWatched(value) && !is_weight)
      measurements_[value->name].range.Include(ValueRange::Of(tensor));
  }

  void After(const Node& node, std::vector<Tensor> operands, const std::vector<Tensor>& results) {
    for (size_t i = 0; i < results.size(); ++i) Note(node.results[i].get(), results[i]);
    if (IsView(node.op) || node.op == Op::kBitCast || node.op == Op::kLoop ||
        std::ranges::none_of(node.result_values(), IsWatched) || !Round(node, operands))
      return;
    const std::vector<Tensor> rounded = EvaluateNode(node, operands);
    for (size_t i = 0; i < results.size(); ++i) {
      const Value* result = node.results[i].get();
      if (IsWatched(result)) AddErrors(results[i], rounded[i], measurements_[result->name]);
    }
  }

 private:
  static bool IsWatched(const Value* value) {
    return value->dtype() == DType::kF32 && !value->name.empty();
  }

  // Returns whether any is rounded.
  bool Round(const Node& node, std::vector<Tensor>& operands) const {
    bool rounds = false;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_weight =
          node.operands[i]->constant() != nullptr && operands[i].elements() > kMaxRoundedConstant;
      if (operands[i].dtype() != DType::kF32 || is_weight) continue;
      operands[i] = WithDigitsOf(half_, operands[i]);
      rounds = true;
    }
    return rounds;
  }

  DType half_;
  Measurements& measurements_;
};

}  // namespace

ValueRange ValueRange::Of(const Tensor& fp32) {
  constexpr float kFinite = std::numeric_limits<float>::max();
  float lowest = 0;
  float highest = 0;
  for (const float value : FloatsOf(fp32)) {
    if (value < lowest && value >= -kFinite) lowest = value;
    if (value > highest && value <= kFinite) highest = value;
  }
  return {lowest, highest};
}

void Measure(const Graph& graph, const std::vector<Tensor>& inputs, DType half,
             Measurements& measurements) {
  RunWatcher watcher(half, measurements);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].has_value()) watcher.Note(graph.inputs()[i], inputs[i]);
  }
  Evaluate(graph, inputs, std::bind_front(&RunWatcher::After, &watcher));
}

}  // namespace opf
