// The source by which any kernel also computes a MagnitudeBound or Extremes, as its last output.
// Each warp leaves one partial result, and the finisher joins those.
#pragma once

#include <string>

#include "codegen/scalar/size_arguments.h"
#include "ir/plan/plan.h"

namespace opf {

struct BoundSource {
  // The body calls `bound(values...)` between these two, and no thread may leave before the second.
  std::string start, end;
  std::string finisher;
};

// Sets the scratch memory and the finisher's launch in `call`, whose geometry is set.
BoundSource WriteBound(Op op, size_t output, KernelCall& call, SizeArguments& sizes);

}  // namespace opf
