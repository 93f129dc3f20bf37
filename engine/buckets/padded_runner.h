// Runs a bucket's plan on a caller's dense tensors. Small ones, and those with free sizes, pass
// through buffers of the context, whose addresses stay the same, so the CUDA graph seldom changes.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/buckets/buckets.h"
#include "engine/buckets/port_memory.h"
#include "engine/program.h"

namespace opf {

// Which of the views are stored at their capacities already, with zero padding if they are inputs.
struct StoredPorts {
  std::vector<bool> inputs, outputs;
};

class PaddedRunner {
 public:
  explicit PaddedRunner(const Backend& backend) : memory_(backend) {}

  // One view for each of the model's ports.
  void Run(Program& program, const BucketedRun& run, std::vector<TensorView> inputs,
           std::vector<TensorView> outputs, const StoredPorts& stored, cudaStream_t stream);
  // Calls `use` with the inputs as the plan takes them, in place of a run.
  void WithPaddedInputs(const Program& program, const BucketedRun& run,
                        std::vector<TensorView> inputs, cudaStream_t stream,
                        absl::FunctionRef<void(const std::vector<TensorView>&)> use);
  // Runs on zeros, which loads and records all that a later run needs.
  void WarmUp(Program& program, const Bucket& bucket, cudaStream_t stream);
  // No run may be in flight.
  void ReleaseMemory() { block_.Release(); }

 private:
  // It may call `unpad` once the outputs are enqueued, and says whether those are final.
  using UsePorts = absl::FunctionRef<bool(const std::vector<TensorView>& inputs,
                                          const std::vector<TensorView>& outputs,
                                          absl::FunctionRef<void()> unpad)>;
  void WithPaddedPorts(const Program& program, const BucketedRun& run,
                       std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                       const StoredPorts& stored, cudaStream_t stream, UsePorts use);
  // The place of each port of a plan, and of the sizes, in `block_`.
  PortBuffers Place(const Program& program, const Bucket& bucket, const StoredPorts& stored,
                    cudaStream_t stream);

  PortMemory memory_;
  GrowingMemory block_;
};

}  // namespace opf
