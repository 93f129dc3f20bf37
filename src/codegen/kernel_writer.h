// Wraps scalar programs in a kernel, and works out its guards.
#pragma once

#include <string>
#include <vector>

#include "ir/plan.h"
#include "passes/pass.h"
#include "passes/region.h"
#include "passes/scalar_program.h"

namespace opf {

class KernelWriter {
 public:
  KernelWriter(const Region& region, const PassOptions& options);

  // The statements of `program`.
  std::string Write(const ScalarProgram& program, int indent);

  // Completes `call`, whose geometry is set, around `body`. The body sees the parameters in0...,
  // out0... and `extent`, and the type `Index`.
  KernelCall Finish(KernelCall call, std::string_view emitter, const std::string& body);

  // How many elements of the widest large tensor fill a vector.
  int vector_lanes() const;

 private:
  const Region& region_;
  const PassOptions& options_;
  std::vector<int> alignments_;  // In bytes, for each argument.
  bool checks_indices_ = false;
  bool relies_on_extent_ = false;
};

}  // namespace opf
