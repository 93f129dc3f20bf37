// The source by which any kernel also computes a MagnitudeBound, as its last output. Each warp
// leaves one partial result, and the finisher joins those.
#pragma once

#include <string>

#include "codegen/scalar/size_arguments.h"
#include "ir/plan/plan.h"

namespace opf {

struct MagnitudeBoundSource {
  // The body calls `bound(values...)` between these two, and no thread may leave before the second.
  std::string start, end;
  std::string finisher;
};

// Sets the scratch memory and the finisher's launch in `call`, whose geometry is set.
MagnitudeBoundSource WriteMagnitudeBound(size_t output, KernelCall& call, SizeArguments& sizes);

}  // namespace opf
