#include "frontend/precision/precision_plan.h"

#include <ranges>

#include "absl/strings/str_format.h"
#include "frontend/model/normalize.h"
#include "onnx/defs/schema.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

using Flow = Dataflow::Flow;
using Step = Dataflow::Step;
using FlowSet = absl::flat_hash_set<const Flow*>;

bool IsScalar(const Flow* flow) { return flow->is_constant() && flow->constant.elements() == 1; }

bool IsMatrixOfWeights(const Flow* flow) {
  return flow->is_constant() &&
         std::ranges::count_if(flow->constant.sizes(), [](int64_t size) { return size > 1; }) > 1;
}

bool IsLayer(const Step& step) {
  return step.Is({"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention"});
}

// Their floats are coordinates, running totals or draws, which 16 bits cannot tell apart. The body
// that ONNX gives MeanVarianceNormalization has constants in fp32.
bool NeedsAllDigits(const Step& step) {
  return step.Is({"AffineGrid",
                  "Bernoulli",
                  "BitCast",
                  "CastLike",
                  "CumProd",
                  "CumSum",
                  "DeformConv",
                  "Det",
                  "DFT",
                  "GridSample",
                  "MaxRoiPool",
                  "MeanVarianceNormalization",
                  "Multinomial",
                  "NonMaxSuppression",
                  "OneHot",
                  "RandomNormalLike",
                  "RandomUniformLike",
                  "Range",
                  "RoiAlign",
                  "STFT",
                  "Unique"}) ||
         step.op_type.starts_with("Sequence") || step.op_type.starts_with("Optional");
}

// Which inputs take `half` when all fp32 outputs do. None if the operator has no such form.
std::optional<std::vector<bool>> ConvertibleInputs(const Step& step, int opset, DType half) {
  const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(std::string(step.op_type), opset);
  if (schema == nullptr) return std::nullopt;
  const auto formal = [](const auto& formals, size_t index) {
    return &formals.at(std::min(index, formals.size() - 1));
  };
  const std::string_view wanted = half == DType::kF16 ? "tensor(float16)" : "tensor(bfloat16)";
  std::vector<bool> converted(step.inputs.size());
  std::set<std::string> variables;
  for (size_t i = 0; i < step.inputs.size() && !schema->inputs().empty(); ++i) {
    if (step.inputs[i] == nullptr || (step.Is({"Resize"}) && i > 0)) continue;
    const auto* parameter = formal(schema->inputs(), i);
    converted[i] = std::ranges::any_of(parameter->GetTypes(),
                                       [&](const std::string* type) { return *type == wanted; });
    if (converted[i]) variables.insert(parameter->GetTypeStr());
  }
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (step.outputs[i] != nullptr &&
        (schema->outputs().empty() ||
         !variables.contains(formal(schema->outputs(), i)->GetTypeStr())))
      return std::nullopt;
  }
  return variables.empty() ? std::nullopt : std::optional(converted);
}

class PrecisionPlanner {
 public:
  PrecisionPlanner(const Dataflow& dataflow, const ConversionRequest& request)
      : dataflow_(dataflow), request_(request), limit_(MagnitudeLimit(request.dtype)) {}

  PrecisionPlan Plan() && {
    for (const Step& step : dataflow_.steps() | std::views::reverse) FindLogits(step);
    for (const Step& step : dataflow_.steps()) {
      CheckOperator(step);
      CheckSources(step);
      CheckStatistics(step);
      CheckRanges(step);
    }
    for (const Step& step : dataflow_.steps() | std::views::reverse) {
      CheckResidualStream(step);
      CheckRounding(step);
    }
    for (const Step& step : dataflow_.steps()) Decide(step);
    return std::move(plan_);
  }

 private:
  // The first reason counts.
  template <class... Parts>
  void Keep(const Step& step, Fp32Cause cause, const Parts&... reason) {
    kept_.try_emplace(&step, Fp32Node{DisplayName(*step.node), step.node->op_type(), cause,
                                      absl::StrCat(reason...)});
  }

  // Those that only pass values on, or that make fp32 of something else, have nothing to convert.
  static bool IsConsidered(const Step& step) {
    return !step.operands.empty() && !IsControlFlow(*step.node) &&
           (!step.Is({"Cast"}) || step.results.empty());
  }

  void CheckOperator(const Step& step) {
    if (request_.stays_fp32(DisplayName(*step.node)))
      Keep(step, Fp32Cause::kAsked, SpellOption("keep-fp32"), " names it");
    if (NeedsAllDigits(step))
      Keep(step, Fp32Cause::kOperator, step.op_type, " needs the digits of fp32");
    if (step.has_unknown_types) Keep(step, Fp32Cause::kOperator, "its types are not known");
    const int opset = dataflow_.model().opset();
    if (auto inputs = ConvertibleInputs(step, opset, request_.dtype)) {
      convertible_[&step] = std::move(*inputs);
    } else if (!step.results.empty()) {
      Keep(step, Fp32Cause::kOperator, step.node->op_type(), " has no such form in opset ", opset);
    }
  }

  void CheckSources(const Step& step) {
    if (step.Is({"Cast"})) {
      const DType from = dataflow_.model().InferredType(step.node->input(0)).dtype;
      if (IsHalf(from)) widened_.insert(step.results.begin(), step.results.end());
      // Bytes are pixels or the like.
      if (IsFloat(from) || from == DType::kU8 || from == DType::kI8) return;
    }
    if (std::ranges::any_of(step.operands, In(widened_))) {
      widened_.insert(step.results.begin(), step.results.end());
      Keep(step, Fp32Cause::kWidened, "the model casts its operands up to fp32");
    }
    const auto is_counted = [&](const Flow* flow) {
      return counted_.contains(flow) || (flow->is_constant() && !IsMatrixOfWeights(flow));
    };
    if (!step.op_type.empty() && !IsControlFlow(*step.node) &&
        std::ranges::all_of(step.operands, is_counted)) {
      counted_.insert(step.results.begin(), step.results.end());
      Keep(step, Fp32Cause::kIntegers, "only integers and constants go into it");
    }
    if (request_.measured && !step.MovesData() && !step.results.empty() &&
        std::ranges::none_of(step.results, &Flow::measured))
      Keep(step, Fp32Cause::kUnreached, "no sample shows its range");
  }

  // Values of which nothing counts but their softmax.
  void FindLogits(const Step& step) {
    const auto takes_logits = [&](const Step* reader) {
      return reader->Is({"Softmax"}) ||
             (reader->Is({"Reshape"}) && std::ranges::all_of(reader->results, In(logits_)));
    };
    for (const Flow* result : step.results) {
      if (!result->is_output && std::ranges::all_of(result->readers, takes_logits))
        logits_.insert(result);
    }
  }

  // A huge negative number hides a logit no better than the lowest that the type holds.
  const Flow* FindMask(const Step& step) const {
    constexpr size_t kMaskOfAttention = 3;
    const auto is_mask = [&](const Flow* flow) {
      return flow != nullptr && flow->range.lowest <= -limit_ && flow->range.highest < limit_ / 4;
    };
    if (step.Is({"Attention"}) && step.inputs.size() > kMaskOfAttention)
      return is_mask(step.inputs[kMaskOfAttention]) ? step.inputs[kMaskOfAttention] : nullptr;
    if (!step.Is({"Add", "Where"}) || step.operands.size() != 2 ||
        !std::ranges::any_of(step.results, In(logits_)))
      return nullptr;
    for (const int side : {0, 1}) {
      const ValueRange& scores = step.operands[1 - side]->range;
      // Their sum must stay finite, or a row that is all masked would be NaN.
      const bool sum_fits = step.Is({"Where"}) || scores.lowest > -limit_ / 128;
      if (is_mask(step.operands[side]) && scores.largest() < limit_ / 4 && sum_fits)
        return step.operands[side];
    }
    return nullptr;
  }

  bool IsTiny(const Flow* flow) const {
    const double largest = flow->range.largest();
    return (flow->is_constant() || flow->measured != nullptr) && largest > 0 &&
           largest < SmallestNormal(request_.dtype);
  }

  void CheckRanges(const Step& step) {
    const Flow* mask = FindMask(step);
    if (!step.Is({"Attention", "Softmax"}) &&
        (mask != nullptr || std::ranges::any_of(step.operands, In(masked_))))
      masked_.insert(step.results.begin(), step.results.end());
    const auto check = [&](const Flow* flow, bool is_addend) {
      const std::string largest = absl::StrFormat("%.3g", flow->range.largest());
      if (flow->range.largest() >= limit_ && flow != mask && !masked_.contains(flow))
        Keep(step, Fp32Cause::kOverflow, Quoted(flow->name), " reaches ", largest);
      if (IsTiny(flow) && !is_addend)
        Keep(step, Fp32Cause::kUnderflow, Quoted(flow->name), " is at most ", largest);
    };
    for (const Flow* result : step.results) check(result, /*is_addend=*/false);
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      // A tiny bias is lost in its sum anyway, but an epsilon may be all of it.
      const Flow* input = step.inputs[i];
      if (input != nullptr) check(input, (i >= 2 || step.Is({"Add", "Sub"})) && !IsScalar(input));
    }
  }

  // The input decides which layer first writes a huge value into a residual stream. So one that
  // overflows anywhere stays fp32 from its start, with the layers that write into it.
  void CheckResidualStream(const Step& step) {
    if (step.results.empty()) return;
    const Flow* result = step.results[0];
    auto computed = step.operands | std::views::filter(std::not_fn(&Flow::is_constant));
    const bool is_residual = step.Is({"Add"}) && std::ranges::distance(computed) == 2;
    if (is_residual && result->range.largest() >= limit_ && !masked_.contains(result))
      in_stream_.emplace(result, result);
    const auto found = in_stream_.find(result);
    if (found == in_stream_.end()) return;
    const Flow* peak = found->second;
    const bool is_linear = step.Is({"Add", "Dropout"}) ||
                           (step.Is({"Mul", "Div"}) && std::ranges::distance(computed) == 1);
    if (is_linear || IsLayer(step)) {
      Keep(step, Fp32Cause::kOverflow, "it adds to a residual stream that overflows at ",
           Quoted(peak->name));
    }
    if (!is_linear && !step.MovesData()) return;
    for (const Flow* operand : computed) in_stream_.emplace(operand, peak);
  }

  static bool SumsSquares(const Step& step) {
    const auto sums = [](const Step* reader) { return reader->Is({"ReduceMean", "ReduceSum"}); };
    if (step.Is({"ReduceSumSquare"})) return true;
    const bool squares = step.Is({"Pow"}) || (step.Is({"Mul"}) && step.inputs[0] == step.inputs[1]);
    return squares && !step.results.empty() && std::ranges::any_of(step.results[0]->readers, sums);
  }

  // Squares and epsilons leave the range on data that no sample need show, such as a row of zeros.
  // They stay fp32 up to the division that brings them back.
  void CheckStatistics(const Step& step) {
    constexpr std::string_view kReason = "it is part of a norm";
    const auto is_epsilon = [&](const Flow* flow) { return IsScalar(flow) && IsTiny(flow); };
    const auto is_statistic_or_constant = [&](const Flow* flow) {
      return statistics_.contains(flow) || flow->is_constant();
    };
    const bool reads_one = std::ranges::any_of(step.operands, In(statistics_));
    const bool passes_it_on =
        reads_one && std::ranges::all_of(step.operands, is_statistic_or_constant) &&
        step.Is({"ReduceMean", "ReduceSum", "Add", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Max",
                 "Clip", "Expand", "Reshape", "Unsqueeze"});
    const bool guards =
        step.Is({"Add", "Max", "Clip"}) && std::ranges::any_of(step.operands, is_epsilon);
    if (SumsSquares(step) || passes_it_on || guards)
      statistics_.insert(step.results.begin(), step.results.end());
    if (SumsSquares(step) || reads_one || guards) Keep(step, Fp32Cause::kStatistics, kReason);
    // Runtimes recognize a LayerNorm if its mean has the type of its variance.
    const Step* centring =
        SumsSquares(step) && !step.operands.empty() ? step.operands[0]->producer : nullptr;
    if (centring == nullptr || !centring->Is({"Sub"})) return;
    const Step* mean = centring->operands.empty() ? nullptr : centring->operands.back()->producer;
    if (mean == nullptr || !mean->Is({"ReduceMean"})) return;
    for (const Step* part : {centring, mean}) Keep(*part, Fp32Cause::kStatistics, kReason);
  }

  // A node that magnifies rounding errors needs unrounded operands, back to the last layer.
  void CheckRounding(const Step& step) {
    const double tolerance = request_.dtype == DType::kF16 ? 0.01 : 0.04;
    const Step* magnifier = nullptr;
    double largest = 0;
    for (const Flow* result : step.results) {
      largest = std::max(largest, result->range.largest());
      const double error = result->measured != nullptr ? result->measured->relative_error() : 0;
      if (error > tolerance) {
        Keep(step, Fp32Cause::kRounding, "rounded operands move ", Quoted(result->name), " by ",
             absl::StrFormat("%.2g%%", 100 * error));
        magnifier = &step;
      } else if (const auto found = unrounded_.find(result); found != unrounded_.end()) {
        Keep(step, Fp32Cause::kRounding, "it feeds ", Quoted(DisplayName(*found->second->node)));
        if (!IsLayer(step)) magnifier = found->second;
      }
    }
    if (magnifier == nullptr) return;
    for (const Flow* operand : step.operands) {
      // The errors of a small term do not show in its sum.
      if (!step.Is({"Add", "Sub"}) || operand->range.largest() >= largest / 8)
        unrounded_.emplace(operand, magnifier);
    }
  }

  // A node that computes no floats takes its operands as they come.
  bool GainsFromConversion(const Step& step) const {
    if (!step.results.empty() && !step.MovesData()) return true;
    auto computed = step.operands | std::views::filter(std::not_fn(&Flow::is_constant));
    if (step.results.empty())
      return !computed.empty() && std::ranges::all_of(computed, In(converted_));
    return computed.empty() || std::ranges::any_of(computed, In(converted_));
  }

  void Decide(const Step& step) {
    if (!IsConsidered(step)) return;
    const auto kept = kept_.find(&step);
    // These need no fp32 copy of what is in 16 bits already.
    const bool only_looks = step.Is({"Shape", "Size", "Cast"});
    if (kept != kept_.end() && !only_looks) {
      plan_.kept.push_back(kept->second);
    } else if (convertible_.contains(&step) && GainsFromConversion(step)) {
      plan_.converted[step.node] = convertible_.at(&step);
      converted_.insert(step.results.begin(), step.results.end());
    }
  }

  static std::function<bool(const Flow*)> In(const FlowSet& flows) {
    return [&flows](const Flow* flow) { return flows.contains(flow); };
  }

  const Dataflow& dataflow_;
  const ConversionRequest& request_;
  double limit_;
  FlowSet logits_, masked_, counted_, widened_, statistics_, converted_;
  absl::flat_hash_map<const Flow*, const Step*> unrounded_;  // With the node that needs them so.
  absl::flat_hash_map<const Flow*, const Flow*> in_stream_;  // With the value that overflows.
  absl::flat_hash_map<const Step*, std::vector<bool>> convertible_;
  absl::flat_hash_map<const Step*, Fp32Node> kept_;
  PrecisionPlan plan_;
};

}  // namespace

PrecisionPlan PlanPrecision(const Dataflow& dataflow, const ConversionRequest& request) {
  return PrecisionPlanner(dataflow, request).Plan();
}

}  // namespace opf
