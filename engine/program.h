// A model compiled for one set of input shapes, ready to run on a backend.
#pragma once

#include <optional>
#include <vector>

#include "engine/backend.h"
#include "engine/inputs/inputs.h"
#include "engine/pipelines.h"
#include "engine/tuning/product_race.h"
#include "runtime/executable.h"

namespace opf {

// Views come one for each port, as MatchPorts gives them. The backend's GPU must be current.
class Program {
 public:
  Program(Graph graph, const Options& options, const Backend& backend,
          const CompileMemory& memory = {});
  // For a GPU only.
  Program(Plan plan, const Options& options, const Backend& backend);

  const Plan& plan() const { return executable_ ? executable_->plan() : compiled_.plan; }

  // Waits for the GPU only if a host buffer takes part, or if the plan checks indices.
  void Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           cudaStream_t stream);
  std::vector<Tensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // The buffers of the last run, if they were all the caller's own, with nothing to copy.
  const std::optional<PortBuffers>& ports_in_place() const { return ports_in_place_; }
  // Runs on such buffers again, and allocates nothing. If it gives false, Run must do the work.
  bool RunInPlace(const PortBuffers& ports, cudaStream_t stream);

  // These do nothing on the CPU, and use the backend's stream.
  void Tune(const std::vector<TensorView>& inputs);
  void Poison();
  void Upload(const std::vector<TensorView>& inputs);
  // Enqueues the plan on the host inputs of the last run or upload, which are still on the GPU.
  // Once a run has overflowed, that is the plan for tf32.
  void Replay();

 private:
  void Load(Plan plan);
  // These two throw an Fp16Overflow.
  void RunOnCpu(const std::vector<TensorView>& inputs,
                const std::vector<TensorView>& outputs) const;
  void RunOnGpu(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
                cudaStream_t stream);
  PortBuffers Stage(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
                    cudaStream_t stream);
  PortBuffers StagedPorts();

  // Under fp16 precision: compiles the same for tf32, which runs inputs that overflow.
  std::function<std::unique_ptr<Program>()> widen_;
  std::unique_ptr<Program> wide_;
  Recompile recompile_;  // Set if the tuner may choose who computes each product.
  Compiled compiled_;
  Gpu* gpu_;
  bool async_;
  std::optional<Executable> executable_;
  std::optional<PortBuffers> ports_in_place_;
  // For buffers that are on the host, or misaligned. Allocated when first needed.
  std::vector<DeviceMemory> staged_inputs_, staged_outputs_;
};

}  // namespace opf
