// A call of a plan, made ready to launch.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "runtime/cuda/graph_pool.h"

namespace opf {

// As kernels/common/launch.cuh has it.
struct Ahead {
  std::array<const void*, 4> data{};
  std::array<uint32_t, 4> bytes{};
};

struct Arguments {
  std::vector<void*> buffers;  // The launch's inputs, then its outputs.
  int64_t* fault = nullptr;
  // Of the launcher's scratch_bytes. Outside a run it may be null, and the launcher has its own.
  void* scratch = nullptr;
  Ahead ahead;
  // Programmatic dependent launch: the kernel may start before the one in front of it in the stream
  // ends, which writes no weights.
  bool uses_pdl = false;
  // Its blocks claim over half of a multiprocessor's shared memory, so that no two share one. They
  // otherwise would, where the kernel before them leaves some multiprocessors first.
  bool reserves_sms = false;
  bool is_backward = false;  // It goes through its tensors from their ends, if it is reversible.
};

// What every buffer that a launcher sees is aligned to, at least.
inline constexpr int64_t kBufferAlignment = 16;

class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void Enqueue(const Arguments& arguments, cudaStream_t stream) const = 0;
  virtual GraphNodes AddTo(GraphBuilder& graph, const GraphNodes& before,
                           const Arguments& arguments) const {
    return graph.AddCaptured(before, [&](cudaStream_t stream) { Enqueue(arguments, stream); });
  }
  virtual bool MayReserveSms() const { return false; }
  virtual bool IsReversible() const { return false; }
  virtual int64_t scratch_bytes() const { return 0; }
  // Gives other addresses to the nodes that it added to `graph`, which end in `last`. False
  // if they must be recorded again, as a library's must.
  virtual bool Update(const Arguments& /*arguments*/, const GraphNodes& /*last*/,
                      PooledGraph& /*graph*/) const {
    return false;
  }
};

using Launchers = std::vector<std::shared_ptr<const Launcher>>;

// A graph that launches it `times` over, one behind another.
inline GraphExecutable GraphOf(const Launcher& launcher, const Arguments& arguments, int times) {
  return Instantiate(GraphBuilder::Build([&](GraphBuilder& graph) {
    GraphNodes ends;
    for (int time = 0; time < times; ++time) ends = launcher.AddTo(graph, ends, arguments);
  }));
}

}  // namespace opf
