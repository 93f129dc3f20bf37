// A compiled model that serves any input shapes. Threads may share one; their runs take turns.
// Runs in different contexts do not.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "engine/run_order.h"
#include "engine/size_plans.h"
#include "engine/trace_cache.h"

namespace opf {

class Engine {
 public:
  // Compiles and tunes for the shapes of `examples` and of the options, if those fix every size.
  // Other shapes are compiled when they are first run, and never tuned.
  Engine(std::shared_ptr<const SourceModel> model, Options options,
         const std::vector<TensorView>& examples,
         const std::shared_ptr<ArtifactStore>& artifacts = std::make_shared<ArtifactStore>());
  // Another context: it has the weights, kernels and tuning of `first`, and loads plans of its own,
  // into its own arena, when they first run. It may outlive `first`.
  struct ContextOf {
    const Engine& first;
  };
  explicit Engine(ContextOf context);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const SourceModel& model() const { return *model_; }
  const Backend& backend() const { return backend_; }
  // Of the plan that was used last.
  int CountKernels() const;
  // Of all plans so far. A shape that adds none has compiled nothing.
  int CountLoadedKernels() const;

  std::vector<Type> OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // With the device buffers that these shapes had last time, it allocates nothing.
  void Run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
           cudaStream_t stream);
  std::vector<NamedTensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // As the last, but the tensors' data is in GPU memory.
  std::vector<NamedTensor> RunToDevice(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // For every run that has been enqueued. It reports a bad index that those did not wait for.
  void Wait();

 private:
  // The end of a run.
  struct LastStage {
    Trace& trace;
    Program& program;
    std::vector<TensorView> inputs;
    const RunOrder::Turn& turn;
  };
  using Use = std::function<void(const LastStage&)>;

  void CompileAhead(const std::vector<TensorView>& examples);
  void PlanOtherSizes(const Bindings& first);
  // False unless this was a trace's last call.
  bool Repeat(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
              cudaStream_t stream);
  // Whether the run has so far gone the way of the one that was tuned, here or for a plan file.
  bool FollowsTuned(const StagedRun& run) const;
  // Runs all stages but the last, after all earlier runs on any stream, and calls `use` with the
  // last one. Stages that are new are tuned if `tune` is set.
  void WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream, const Use& use,
                   bool tune = false);
  Trace& RunToLastStage(const std::vector<TensorView>& inputs, StagedRun& run, bool tune);
  Trace Record(const std::vector<TensorView>& inputs, StagedRun& run, bool tune) const;
  void DropOldTraces(cudaStream_t stream);

  std::shared_ptr<const SourceModel> model_;
  Options options_;
  Backend backend_;
  CompileMemory untuned_memory_;
  std::shared_ptr<SizePlans> size_plans_;  // May be null.
  std::optional<std::string> tuned_key_;
  mutable ForkSafeMutex mutex_;
  RunOrder order_{backend_};
  std::shared_ptr<StagingBuffers> staging_ = std::make_shared<StagingBuffers>();
  TraceCache traces_;
  size_t dropped_traces_ = 0;
};

}  // namespace opf
