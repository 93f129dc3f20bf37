// A compiled model that serves any input shapes. Threads may share one; their runs take turns.
// Runs in different contexts do not.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "engine/carried_state.h"
#include "engine/run_order.h"
#include "engine/size_plans.h"
#include "engine/staging/awaited_stages.h"
#include "engine/trace_cache.h"

namespace opf {

class Engine {
 public:
  // Compiles and tunes for the shapes of `examples` and of the options, if those fix every size.
  // Other shapes are padded to a bucket where they can be. Its plan, or else their own, is compiled
  // and tuned now if a range has it. Else it is compiled when it first runs, and never tuned.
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
  std::optional<std::string> LastBucket() const;
  // That this context keeps.
  int CountPlans() const;
  // Of all plans so far. A shape that adds none has compiled nothing.
  int CountLoadedKernels() const;
  // That came from a plan file as they were.
  int stored_plans() const {
    return backend_.gpu() == nullptr ? 0 : backend_.gpu()->artifacts().stored_plans();
  }

  std::vector<Type> OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // With the device buffers that these shapes had last time, it allocates nothing.
  void Run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
           cudaStream_t stream);
  std::vector<NamedTensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // As the last, but the tensors' data is in GPU memory.
  std::vector<NamedTensor> RunToDevice(const std::vector<TensorView>& inputs, cudaStream_t stream);
  // `place` gets each output's position and type, and says where it goes.
  using PlaceOutput = absl::FunctionRef<TensorView(size_t position, const Type& type)>;
  void RunPlacing(const std::vector<TensorView>& inputs, PlaceOutput place, cudaStream_t stream);
  // For every run that has been enqueued. It reports a bad index that those did not wait for.
  void Wait();
  // With Options::state, a run may leave out carried inputs and outputs, and returns no carried
  // output. After this, the next one starts as the first did.
  void ResetState();
  // Waits, and unloads every plan with its weights and memory. The state stays.
  void ReleaseMemory();

 private:
  // The end of a run.
  struct LastStage {
    Trace& trace;
    Program& program;
    std::vector<TensorView> inputs;  // Finishing takes them.
    const RunOrder::Turn& turn;
    std::optional<BucketedRun> bucketed;
    bool has_run = false;  // Its counts had to be read first.

    const std::vector<Type>& output_types() const {
      return bucketed ? bucketed->sizes.outputs : program.plan().output_types;
    }
  };
  using Use = std::function<void(LastStage&)>;

  void CompileAhead(const std::vector<TensorView>& examples);
  void PlanRanges();
  void WarmUp(const SizePlan& planned);
  std::shared_ptr<Stage> Load(const SizePlan& planned, bool is_one_of_many = true) const;
  // False unless this was a trace's last call.
  bool Repeat(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
              cudaStream_t stream);
  // Whether the run has so far gone the way of the one that was tuned, here or for a plan file.
  bool FollowsTuned(const StagedRun& run) const;
  // Runs all stages but the last, after all earlier runs on any stream, and calls `use` with the
  // last one. Stages that are new are tuned if `tune` is set.
  void WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream, const Use& use,
                   bool tune = false);
  void RunWith(std::vector<TensorView> inputs, std::optional<BucketedRun> bucketed,
               const RunOrder::Turn& turn, cudaStream_t stream, const Use& use, bool tune);
  void RunWithFixedSizes(const std::vector<TensorView>& inputs, const RunOrder::Turn& turn,
                         cudaStream_t stream, const Use& use, bool tune);
  // False if the run needs more exact sizes, as does one that fails: its error would name
  // capacities.
  bool RunInSymbolicStages(const std::vector<TensorView>& inputs, bool keeps_sizes,
                           const RunOrder::Turn& turn, cudaStream_t stream, const Use& use,
                           bool tune);
  Trace& TraceOf(const StageInRun& run, const std::vector<TensorView>& inputs, cudaStream_t stream,
                 bool tune);
  // See Program::Run.
  std::optional<PortBuffers> Finish(LastStage& last, const std::vector<TensorView>& outputs,
                                    cudaStream_t stream);
  // Into new memory, from `allocate`.
  using Allocator =
      std::function<std::vector<NamedTensor>(const std::vector<Port>&, const std::vector<Type>&)>;
  std::vector<NamedTensor> FinishIntoNew(LastStage& last, const Allocator& allocate, bool on_device,
                                         cudaStream_t stream);
  void PlanSeenSizes(const Bucket& needed);
  Trace& TraceOf(const Bucket& bucket, cudaStream_t stream);
  Trace& Keep(Trace trace, cudaStream_t stream);
  Trace& RunToLastStage(const std::vector<TensorView>& inputs, StagedRun& run, bool tune);
  Trace Record(const std::vector<TensorView>& inputs, StagedRun& run, bool tune) const;
  void DropOldTraces(cudaStream_t stream);

  std::shared_ptr<const SourceModel> model_;
  Options options_;
  Backend backend_;
  CompileMemory untuned_memory_;
  std::shared_ptr<Buckets> buckets_;
  std::shared_ptr<SymbolicStages> symbolic_stages_;
  std::shared_ptr<const SizePlans> size_plans_;  // May be null.
  // Of the inputs' shapes that it was compiled for, which are never padded.
  std::optional<std::string> exact_shapes_;
  std::optional<std::string> tuned_key_;
  std::set<std::string> tuned_buckets_;
  bool has_met_question_ = false;  // Until then, no import with symbols is spent on fixed sizes.
  int kernels_of_earlier_stages_ = 0;
  mutable ForkSafeMutex mutex_;
  RunOrder order_{backend_};
  std::shared_ptr<StagingBuffers> staging_ = std::make_shared<StagingBuffers>();
  PaddedRunner padded_runner_{backend_};
  AwaitedStages awaited_stages_{backend_};
  CarriedState state_{*model_, options_.state, backend_};
  TraceCache traces_;
  size_t dropped_traces_ = 0;
  std::map<std::string, SizePlan> planned_ahead_;  // Of buckets that have yet to run.
};

}  // namespace opf
