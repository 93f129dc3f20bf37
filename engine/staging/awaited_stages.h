// Runs the symbolic stages that the host waits for. Their outputs lie in memory of the context,
// whose addresses stay the same, until its next run.
#pragma once

#include <algorithm>
#include <vector>

#include "engine/buckets/padded_runner.h"
#include "engine/staging/symbolic_stages.h"

namespace opf {

class AwaitedStages {
 public:
  explicit AwaitedStages(const Backend& backend) : memory_(backend) {}

  // Runs a stage, and gives `run` its counts and its outputs' types. False if the counts break a
  // guard, which makes the outputs worthless.
  bool Run(StageInRun& run, Program& program, const std::vector<TensorView>& inputs,
           PaddedRunner& runner, cudaStream_t stream);

  // These are for the outputs of the stage that ran last.
  // Returns them without their padding.
  std::vector<TensorView> Unpad(const StageInRun& run, cudaStream_t stream);
  void CopyTo(const std::vector<TensorView>& outputs, cudaStream_t stream);
  // No run may be in flight.
  void ReleaseMemory() { std::ranges::for_each(blocks_, &GrowingMemory::Release); }

 private:
  struct Output {
    TensorView padded;
    void* dense = nullptr;  // Room for it without the padding, unless it has none.
  };

  void PlaceOutputs(const StageInRun& run, const Plan& plan, cudaStream_t stream);
  // Each of `views` has an output's real sizes. They end as where that output is.
  void UnpadInto(std::vector<TensorView>& views, cudaStream_t stream);

  PortMemory memory_;
  std::vector<GrowingMemory> blocks_;  // For each stage.
  std::vector<Output> outputs_;
};

}  // namespace opf
