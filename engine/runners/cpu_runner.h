// Runs a compiled graph with the reference evaluator.
#pragma once

#include <vector>

#include "engine/inputs/inputs.h"
#include "engine/pipelines.h"

namespace opf {

class CpuRunner {
 public:
  CpuRunner(Graph graph, Options options, const DeviceDescription& target,
            const CompileMemory& memory);

  const Plan& plan() const { return compiled_.plan; }

  // An Fp16Overflow leaves the outputs untouched.
  void Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           uint64_t seed) const;

 private:
  bool narrows_to_fp16_;
  Compiled compiled_;
};

}  // namespace opf
