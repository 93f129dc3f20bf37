// The CUDA graphs of one context. A recorded graph costs host memory alone. What is launched is an
// executable, which holds GPU memory and is slow to make, so graphs of equal topology share those.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cuda/graph_builder.h"

namespace opf {

struct GraphShape {
  size_t topology = 0;  // A hash of what an update cannot change.
  int64_t nodes = 0;
};

struct ExecutableUse {
  GraphShape shape;
  int64_t last_launch = 0;
};

// The first graphs get an executable each, so that one run of each of a few shapes warms them up.
inline constexpr size_t kLeastExecutables = 32;
// The pool grows further only for graphs that come back, and to about this many nodes in all.
inline constexpr int64_t kMostExecutableNodes = 8192;

// Which of `pool` a graph should take over. None if it should get a new one.
std::optional<size_t> ChooseExecutable(std::span<const ExecutableUse> pool, GraphShape shape,
                                       bool has_run_before);
// Which of `pool` should go, if it is too large. The last of a topology stays longest.
std::optional<size_t> ChooseExecutableToDrop(std::span<const ExecutableUse> pool);

class GraphPool {
 public:
  // Meanwhile each graph counts as one that comes back, so that no later run makes an executable.
  void set_is_warming_up(bool is_warming_up) { is_warming_up_ = is_warming_up; }
  void DropExecutables();

 private:
  friend class PooledGraph;

  struct Slot {
    ExecutableUse use;
    GraphExecutable executable;  // Null once the pool has dropped it.
    int64_t holder = 0;          // The serial of the recording that it launches.
    int64_t original = 0;        // The holder, if it has never launched another.
  };

  std::vector<ExecutableUse> Uses() const;
  std::shared_ptr<Slot> Add(const Recording& recording, GraphShape shape, int64_t serial);

  std::vector<std::shared_ptr<Slot>> slots_;
  bool is_warming_up_ = false;
  int64_t clock_ = 0;  // For serials and launches.
};

// Any thread may destroy one, since that leaves the pool as it is.
class PooledGraph {
 public:
  explicit PooledGraph(GraphPool& pool) : pool_(&pool) {}

  void Replace(Recording recording);
  // Changes a recorded node for later launches.
  void SetKernel(cudaGraphNode_t node, const cudaKernelNodeParams& parameters);
  // On a stream that the caller captures, it becomes part of the caller's graph.
  void Launch(cudaStream_t stream);

 private:
  bool HoldsSlot() const { return slot_ && slot_->holder == serial_; }
  void UpdateExecutable();

  GraphPool* pool_;
  Recording recording_;
  GraphShape shape_;
  int64_t serial_ = -1;
  std::shared_ptr<GraphPool::Slot> slot_;  // That of its last launch.
  bool has_changed_ = false;               // Since that slot's executable was updated.
};

}  // namespace opf
