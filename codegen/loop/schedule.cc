#include "codegen/loop/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/access.h"
#include "codegen/scalar/roofline.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

std::optional<LoopSchedule::Transposed> FindTransposed(const ScalarProgram& program,
                                                       const std::vector<const Instruction*>& loads,
                                                       int64_t elements) {
  for (const Instruction* load : loads) {
    const std::optional<Digit> digit = FastestDigit(program, *load);
    const auto follows_width = [&](const auto& term) {
      const std::optional<Digit> other = AsDigit(program, term.first);
      return other && other->divisor == 1;
    };
    if (!digit || digit->divisor < kMinCoalescedRun ||
        std::ranges::none_of(load->index.terms, follows_width)) {
      continue;
    }
    const int64_t height = digit->count != 0 ? digit->count : elements / digit->divisor;
    if (height >= kMinCoalescedRun && elements % (height * digit->divisor) == 0) {
      return LoopSchedule::Transposed{height, digit->divisor};
    }
  }
  return std::nullopt;
}

// For each element of a large depthwise convolution of a stored image. A thread shares the loads of
// its taps between many results, which the program of one element does not show.
std::optional<int> StencilInstructions(const Region& region, int64_t elements) {
  constexpr int64_t kLeastElements = 1 << 18;
  int64_t taps = 0;
  int others = 0;
  for (const Node* node : region.nodes) {
    if (IsElementwise(node->op)) {
      others += std::min<int>(Info(node->op).cost, kLongestFastFunction);
    } else if (!IsView(node->op)) {
      if (taps > 0 || !IsShortDepthwise(*node) || node->result()->type.elements() != elements)
        return std::nullopt;
      if (region.InputIndex(region.BeforeViews(node->operands[0])) < 0) return std::nullopt;
      taps = ReductionLength(*node);
    }
  }
  if (taps == 0 || elements < kLeastElements) return std::nullopt;
  return 2 * static_cast<int>(taps) + others;
}

}  // namespace

OrRefusal<LoopSchedule> ScheduleLoop(const Region& region, const DeviceDescription& device) {
  const int64_t elements = region.outputs[0]->type.elements();
  for (const Value* output : region.outputs) {
    if (output->type.elements() == elements) continue;
    return Refusal{Refusal::Kind::kShapes,
                   absl::StrCat("it would store results of different sizes, ",
                                region.outputs[0]->type, " and ", output->type)};
  }
  ScalarProgram program;
  ScalarizeElements(region, {program.Variable("i", elements, Varies::kWithExtent)}, program);
  if (program.refusal()) return *program.refusal();
  const auto loads = LargeLoads(region, program, elements);
  const int work = CountWork(program).per_row;
  const auto count = static_cast<double>(elements);
  const Rates& rates = device.rates();
  const auto transposed = FindTransposed(program, loads, elements);
  const int instructions = (transposed ? std::nullopt : StencilInstructions(region, elements))
                               .value_or(work + CountRepeatedLoads(program, true, device));
  Cost cost = KernelCost(region, instructions * count, count / kElementsPerBlock, device);
  const double exposed_us = rates.exposed_arithmetic_share * cost.arithmetic_us;
  const double throughput_us = cost.time_us + exposed_us;
  cost.time_us = std::max(cost.time_us, LoadLatencyUs(program, device)) + exposed_us;
  return LoopSchedule{elements, transposed, cost, work, LoadedBytes(loads), throughput_us};
}

}  // namespace opf
