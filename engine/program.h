// A model compiled for one set of input shapes, ready to run on a backend. It chooses the runner:
// the CPU's or the GPU's, and under fp16 precision another in tf32 for values that overflow.
#pragma once

#include <optional>
#include <vector>

#include "engine/backend.h"
#include "engine/runners/cpu_runner.h"
#include "engine/runners/gpu_runner.h"

namespace opf {

// Views come one for each port, as MatchPorts gives them. The backend's GPU must be current.
class Program {
 public:
  Program(Graph graph, const Options& options, const Backend& backend,
          const CompileMemory& memory = {}, const PlanSharing& sharing = {});
  // For a GPU only.
  Program(Plan plan, const Options& options, const Backend& backend, const PlanSharing& sharing);

  const Plan& plan() const { return gpu_ ? gpu_->plan() : cpu_->plan(); }
  const KeptInputs& kept_inputs() const { return kept_inputs_; }
  void AddFootprint(Footprint& footprint) const;

  // See GpuRunner::Run.
  std::optional<PortBuffers> Run(
      const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
      cudaStream_t stream, absl::FunctionRef<void()> before_waiting = [] {});
  std::vector<Tensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // Runs again on the buffers that Run gave, and allocates nothing. If it gives false, Run must do
  // the work.
  bool RunInPlace(const PortBuffers& ports, cudaStream_t stream);

  // The rest do nothing on the CPU, and use the backend's stream.
  void Tune(const std::vector<TensorView>& inputs);
  void TuneOnMadeUpInputs(const Ints& sizes) { gpu_->TuneOnMadeUpInputs(sizes); }

  // For measuring, in program_benchmark.cc.
  void Poison();
  void Upload(const std::vector<TensorView>& inputs);
  // Enqueues the plan on the host inputs of the last run or upload, which are still on the GPU.
  // Once a run has overflowed, that is the plan for tf32.
  void Replay();

 private:
  Program& Tf32Program();

  const Backend* backend_;
  std::optional<CpuRunner> cpu_;
  std::optional<GpuRunner> gpu_;
  std::function<std::unique_ptr<Program>()> compile_tf32_;  // Set if a run may overflow.
  std::unique_ptr<Program> tf32_;
  KeptInputs kept_inputs_;
  int64_t graph_nodes_ = 0;  // Of the graphs that it keeps.
};

}  // namespace opf
