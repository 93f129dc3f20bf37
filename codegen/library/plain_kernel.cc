#include "codegen/library/plain_kernel.h"

#include "codegen/loop/kernels.h"
#include "codegen/row/schedule.h"

namespace opf {

std::vector<Call> WithPlainKernel(Call library_call, const Region& region, PassOptions options) {
  options.tunes = false;
  std::vector<Call> calls = {std::move(library_call)};
  // It gets the variant of a small kernel, which compiles soonest.
  if (OrRefusal<RowSchedule> rows = ScheduleRows(region, options.device)) {
    rows->cost.bytes = 0;
    calls.emplace_back(EmitRows(region, *rows, options).front());
  } else if (OrRefusal<LoopSchedule> loop = ScheduleLoop(region, options.device)) {
    loop->cost.bytes = 0;
    calls.emplace_back(
        (loop->transposed ? EmitTransposed : EmitVectors)(region, *loop, options).front());
  }
  return calls;
}

}  // namespace opf
