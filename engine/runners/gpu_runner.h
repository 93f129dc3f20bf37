// Loads a plan on a GPU, and runs it on a caller's buffers. That GPU must be current.
#pragma once

#include <optional>
#include <vector>

#include "engine/pipelines.h"
#include "engine/runners/staging_buffers.h"
#include "engine/tuning/matmul_race.h"

namespace opf {

// How a plan lives beside the others of its context.
struct PlanSharing {
  std::shared_ptr<StagingBuffers> staging = std::make_shared<StagingBuffers>();
  // It is for one of any number of shapes, so it should keep little in GPU memory.
  bool is_one_of_many = false;
};

class GpuRunner {
 public:
  // Throws an Fp16Overflow if a weight does not fit.
  GpuRunner(Graph graph, const Options& options, Gpu& gpu, const CompileMemory& memory,
            const PlanSharing& sharing);
  GpuRunner(Plan plan, const Options& options, Gpu& gpu, const PlanSharing& sharing);

  const Plan& plan() const { return executable_->plan(); }
  void AddFootprint(Footprint& footprint) const { executable_->AddFootprint(footprint); }

  // Waits for the GPU only if a host buffer takes part, or if the plan has something to check. An
  // Fp16Overflow leaves the inputs untouched. It gives the buffers if they were all the caller's
  // own, with nothing to copy. It then also calls `before_waiting`, behind the plan's work.
  std::optional<PortBuffers> Run(const std::vector<TensorView>& inputs,
                                 const std::vector<TensorView>& outputs, const KeptInputs& kept,
                                 cudaStream_t stream, absl::FunctionRef<void()> before_waiting);
  // Runs on such buffers again, and allocates nothing. The stream must not be captured.
  void RunInPlace(const PortBuffers& ports, cudaStream_t stream);

  void Tune(const std::vector<TensorView>& inputs);
  // For a plan of a range. A bucket's plan takes `sizes` as its last input.
  void TuneOnMadeUpInputs(const Ints& sizes);

  Executable& executable() { return *executable_; }
  StagingBuffers& staging() { return *staging_; }
  Gpu& gpu() const { return *gpu_; }

 private:
  struct Planned {
    Plan plan;
    bool narrows_to_fp16;
    Recompile recompile;
  };
  static Planned PlanFor(Graph graph, const Options& options, const Gpu& gpu,
                         const CompileMemory& memory);
  GpuRunner(Planned planned, const Options& options, Gpu& gpu, const PlanSharing& sharing);

  Gpu* gpu_;
  bool waits_for_checks_;
  Recompile recompile_;  // Set if the tuner may choose who computes each matmul.
  std::shared_ptr<StagingBuffers> staging_;
  std::optional<Executable> executable_;
};

}  // namespace opf
