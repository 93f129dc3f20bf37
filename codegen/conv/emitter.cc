#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "codegen/conv/kernel.h"
#include "codegen/emitters.h"
#include "ir/graph/walk.h"
#include "passes/fusion/early_fusion.h"

namespace opf {
namespace {

// Whether the kernel of a matmul, or of a depthwise convolution that nothing else reads, can end
// with `value`.
bool EndsAnotherKernel(const Value* value) {
  constexpr int kMostSteps = 8;
  const auto follows = [&](Op op, bool may_be_shared) {
    return WalkProducers(value, kMostSteps, [&](const Node& node) {
             const Value* own = node.result();
             if (own->type.elements() != value->type.elements() ||
                 (!may_be_shared && own->users.size() > 1))
               return Visit::kStop;
             if (node.op == op) return Visit::kFound;
             return FollowIf(IsElementwise(node.op) ||
                             node.op == (op == Op::kConv ? Op::kTranspose : Op::kReshape));
           }).found != nullptr;
  };
  return follows(Op::kMatMul, true) || follows(Op::kPartsGemm, true) || follows(Op::kConv, false);
}

// As x and sigmoid(x) are. The kernel that computes the one had better store the result than both.
bool JoinsCostlyOperand(const Node& node) {
  const auto is_large = [&](const Value* operand) {
    return operand->type.elements() == node.result()->type.elements();
  };
  const auto is_costly = [&](const Value* operand) {
    const Op op = operand->producer->op;
    return is_large(operand) && IsElementwise(op) && Info(op).cost > 1;
  };
  return std::ranges::count_if(node.operands, is_large) > 1 &&
         std::ranges::any_of(node.operands, is_costly);
}

// Whether the gather, which reads most elements more than once, should compute `value` itself.
bool IsCheapToRepeat(const Value* value) {
  const Node& node = *value->producer;
  if (IsView(node.op)) return node.role != Role::kInterleaves;
  // An epilogue does it once.
  if (EndsAnotherKernel(value)) return false;
  if (node.op == Op::kConvert) return true;
  if (node.op == Op::kConcat) return IsGatheredInParts(value);
  const bool is_cheap = node.op == Op::kPad || (IsElementwise(node.op) && Info(node.op).cost == 1);
  return is_cheap && value->users.size() == 1 && node.operands[0]->type.elements() > 0 &&
         !JoinsCostlyOperand(node);
}

class ConvEmitter final : public EarlyEmitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kConv; }
  bool StoresWithGaps() const override { return true; }
  bool ReadsWithGaps() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return IsPackedConv(node);
  }

  std::vector<const Node*> TakePrologue(Graph& graph, Node& conv,
                                        const PassOptions& options) const override {
    // No earlier value takes fewer bytes than a quantized one.
    const auto is_taken = [](const Value* value) {
      return IsCheapToRepeat(value) &&
             (!IsByte(value->dtype()) || value->producer->op != Op::kCast);
    };
    return CopyPrologue(graph, conv, 0, is_taken, options);
  }

  EpilogueWeigher WeighEpilogues(const Node& conv, const PassOptions& options) const override {
    // Most epilogues of one convolution have the same tiles.
    std::map<std::tuple<Box, bool, bool>, double> times;
    return [&conv, &options, times](const Region& region) mutable -> OrRefusal<double> {
      constexpr size_t kMostOutputs = 4;
      if (region.outputs.size() > kMostOutputs) {
        return Refusal{Refusal::Kind::kTooLarge,
                       absl::StrCat("an epilogue stores at most ", kMostOutputs, " results")};
      }
      OrRefusal<ConvProblem> problem = DescribeConvProblem(region, conv, options);
      if (!problem) return problem.refusal();
      const int64_t stored = std::exchange(problem->stored_bytes, 0);
      ConvEpilogue& epilogue = problem->epilogue;
      // Beside a row of factors for its channels, a longer one would not stay in registers.
      constexpr int64_t kMostHeldChannels = 64;
      if (epilogue.stores_channels_last && epilogue.held > kMostHeldChannels)
        return Refusal{Refusal::Kind::kTooLarge, "a thread would hold too many channels"};
      epilogue.instructions = epilogue.held = 0;
      const auto [known, is_new] = times.try_emplace(
          {epilogue.window, epilogue.has_totals(), epilogue.stores_channels_last});
      if (is_new) {
        const std::vector<ConvTiling> tilings = ChooseConvTilings(*problem, options);
        known->second = tilings.empty() ? HUGE_VAL : tilings[0].time_us;
      }
      if (known->second == HUGE_VAL) return NoTileFits();
      return known->second + options.device.StreamingUs(stored) +
             (epilogue.has_totals() ? options.device.rates().launch_us : 0);
    };
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    return CostOf(ScheduleConv(region, *anchor, options));
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    return AsCalls(EmitConv(region, *ScheduleConv(region, *anchor, options), options));
  }

  Refusal RefusePrologue() const override {
    return {Refusal::Kind::kOperand, "a convolution reads all but cheap work from memory"};
  }
  Refusal RefuseEpilogue() const override {
    return {
        Refusal::Kind::kEpilogue, "the convolution's epilogue ends before it",
        "an epilogue takes elementwise work, pools whose windows neither overlap nor are padded, "
        "and reductions over the channels or over whole planes"};
  }
};

}  // namespace

const EarlyEmitter& TheConvEmitter() {
  static const ConvEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
