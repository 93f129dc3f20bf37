// A plan that is loaded on a GPU. Like the Gpu that it uses, it is not thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/footprint.h"
#include "runtime/gpu.h"
#include "runtime/launch_order.h"
#include "runtime/memory_plan.h"

namespace opf {

// Device memory for each input and each output, aligned to kBufferAlignment.
struct PortBuffers {
  std::vector<void*> inputs, outputs;
  bool operator==(const PortBuffers&) const = default;
};

class Executable {
 public:
  // Uploads the weights, runs the preparation, and takes the first candidate of each launch.
  Executable(Plan plan, Gpu& gpu);

  const Plan& plan() const { return plan_; }
  // Of its weights in GPU memory.
  void AddFootprint(Footprint& footprint) const;

  // Of the random numbers of the runs that are enqueued from now on.
  void set_seed(uint64_t seed) { seed_ = seed; }

  // `stream` must lie behind the context's earlier runs, which use the same arena.
  void Enqueue(const PortBuffers& ports, cudaStream_t stream);
  // If kernels read at computed indices, throws if one was out of range. Without waiting for
  // them, it finds only those of earlier runs.
  void CheckIndices(cudaStream_t stream, bool waits);

  // Fills the arena and the outputs with NaN, so that a value that no kernel writes shows.
  void Poison(const PortBuffers& ports);

  // Runs once on the Gpu's stream. Before each launch, with its inputs computed, `choose` may name
  // another launcher to use from now on.
  using Chooser = std::function<std::shared_ptr<const Launcher>(const Launch&, const Arguments&)>;
  void Tune(const PortBuffers& ports, const Chooser& choose);
  // The same without a run.
  void Choose(const std::function<std::shared_ptr<const Launcher>(const Launch&)>& choose);

  // A function that runs the plan on the Gpu's stream, and gives the time of each launch.
  std::function<std::vector<double>()> LaunchTimer(const PortBuffers& ports);

 private:
  // Pairs of an output and an input with one address. They decide which launches a graph has, and
  // in which order.
  using Aliases = std::vector<std::pair<size_t, size_t>>;

  struct RecordedLaunch {
    size_t index;
    Arguments arguments;
    GraphNodes ends;
  };
  struct LoadedSegment {
    Launchers launchers;
    PooledGraph graph;
    GraphExecutable loop;  // At its start. CUDA makes only one of a graph with conditional nodes.
    std::vector<RecordedLaunch> recorded;
    std::optional<int64_t> binding;  // Whose addresses the graph has.
    Aliases aliases;
  };

  void PlaceScratch();
  void Bind(const PortBuffers& ports, cudaStream_t stream);
  std::vector<void*> BuffersOf(const Launch& launch) const;
  void* ScratchOf(const Launcher& launcher) const;
  Arguments ArgumentsOf(const Launch& launch, const Launcher& launcher) const;
  Ahead WeightsOf(const Launch& launch) const;
  Arguments ArgumentsInRun(const Segment& segment, const Launchers& launchers, size_t index) const;
  MemoryUse UseOf(const Launch& launch, const Launcher& launcher) const;
  std::vector<RecordedLaunch> Record(const Segment& segment, const Launchers& launchers,
                                     GraphBuilder& graph) const;
  // False if the segment must be recorded again.
  bool UpdateAddresses(const Segment& segment, LoadedSegment& loaded) const;
  void RunSegment(const Segment& segment, LoadedSegment& loaded, cudaStream_t stream);
  // These two take the step at which a loop starts.
  GraphNodes RecordLoop(size_t start, GraphBuilder& graph, GraphNodes before) const;
  void RunLoop(size_t start, cudaStream_t stream);
  // Where the host leads a loop: in a caller's graph, and in a pass that takes each body once.
  void Cross(const Step& edge, cudaStream_t stream);

  Plan plan_;
  Gpu& gpu_;
  MemoryPlan temporaries_;
  // Each launcher's partial sums lie behind the temporaries.
  absl::flat_hash_map<const Launcher*, int64_t> scratch_offsets_;
  int64_t arena_bytes_ = 0;
  std::vector<std::shared_ptr<Weight>> weights_;  // For each buffer; null unless it is a weight.
  std::vector<void*> addresses_;
  std::optional<PortBuffers> bound_to_;
  std::byte* arena_ = nullptr;
  Aliases aliases_;
  int64_t bindings_ = 0;
  std::vector<LoadedSegment> segments_;  // For each step.
  cudaKernel_t edge_kernel_ = nullptr;   // Null unless the plan has loops.
  uint64_t seed_ = 0;
  std::shared_ptr<void> seed_on_gpu_;  // Null unless the plan draws random numbers.
  bool has_checks_ = false;
  Origins index_readers_;
};

}  // namespace opf
