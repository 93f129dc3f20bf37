// A compiled model that serves any input shapes. Threads may share one; their runs take turns.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "compiler/range_plans.h"
#include "compiler/staged_run.h"

namespace opf {

class Engine {
 public:
  // Compiles and tunes for the shapes of `examples` and of the options, if those fix every size.
  // Other shapes are compiled when they are first run, and never tuned.
  Engine(std::shared_ptr<const SourceModel> model, Options options,
         const std::vector<TensorView>& examples);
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
  void Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           cudaStream_t stream);
  std::vector<NamedTensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);

  // The plans that are kept, the least recently used going first. They share weights and kernels.
  // There is one for each set of input shapes and of values that decide shapes or branches.
  static constexpr size_t kMaxPrograms = 16;

 private:
  // The stages of one run. Traces that begin alike share their first stages.
  struct Trace {
    std::string key;
    Stages stages;
  };
  using Use = std::function<void(Program&, const std::vector<TensorView>&)>;

  void CompileAhead(const std::vector<TensorView>& examples);
  // Runs all stages but the last, after all earlier runs on any stream, and calls `use` with the
  // last one and its inputs. Stages that are new are tuned if `tune` is set.
  void WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream, const Use& use,
                   bool tune = false);
  const Stage& RunToLastStage(const std::vector<TensorView>& inputs, StagedRun& run, bool tune);
  Trace Record(const std::vector<TensorView>& inputs, StagedRun& run, bool tune) const;

  std::shared_ptr<const SourceModel> model_;
  Options options_;
  Backend backend_;
  CompileMemory untuned_memory_;
  RangePlans range_plans_;
  mutable std::mutex mutex_;
  Event last_run_;
  std::list<Trace> traces_;  // Most recent first.
};

}  // namespace opf
