// The generated code in front of a GEMM's main loop. See OperandCode in kernels/matmul/hopper.cuh.
#pragma once

#include "codegen/matmul/schedule.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {

// Of operands whose A is computed. It takes the stored elements `first` and `second` at `row` and
// `pair`, and hands A's to `give`. It has a refusal if the region does not suit it.
ScalarProgram ScalarizePrologue(const Region& region, const Node& gemm,
                                const GemmOperands& operands);

// Defines `code`, and adds the maps that it needs to `call`. Windows that come from patches need
// none.
std::string OperandCodeSource(const Region& region, const GemmSchedule& gemm, bool has_patches,
                              KernelWriter& writer, KernelCall& call);

}  // namespace opf
