// GPU memory in place of those of a caller's buffers that kernels cannot use: on the host,
// misaligned, or an output that overlaps an input. The plans of a context share them, and each is
// as large as a run has needed it.
#pragma once

#include <optional>
#include <vector>

#include "engine/inputs/inputs.h"
#include "runtime/executable.h"

namespace opf {

// For each output, the input whose buffer it may share.
using KeptInputs = std::vector<std::optional<int>>;
KeptInputs FindKeptInputs(const Plan& plan);

MemoryUse::Range RangeOf(const TensorView& view);

class StagingBuffers {
 public:
  // The addresses to run on, with the inputs copied there. Outputs that are left out are staged.
  PortBuffers CopyIn(const Plan& plan, const std::vector<TensorView>& inputs,
                     const std::vector<TensorView>& outputs, RunMemory& memory, cudaStream_t stream,
                     const KeptInputs& kept = {});
  static void CopyOut(const PortBuffers& ports, const std::vector<TensorView>& outputs,
                      cudaStream_t stream);

  // Staging memory alone, which holds the host inputs that were last copied in.
  PortBuffers LastPorts(const Plan& plan, Gpu& gpu);

 private:
  std::vector<GrowingMemory> inputs_, outputs_;
};

}  // namespace opf
