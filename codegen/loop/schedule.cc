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
  Cost cost = KernelCost(region, (work + CountRepeatedLoads(program, true, device)) * count,
                         count / kElementsPerBlock, device);
  const double exposed_us = rates.exposed_arithmetic_share * cost.arithmetic_us;
  const double throughput_us = cost.time_us + exposed_us;
  cost.time_us = std::max(cost.time_us, LoadLatencyUs(program, device)) + exposed_us;
  return LoopSchedule{
      elements,     FindTransposed(program, loads, elements), cost, work, LoadedBytes(loads),
      throughput_us};
}

}  // namespace opf
