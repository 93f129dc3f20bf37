// The runs of one context use the same arena and workspace, so on the GPU each goes behind the
// last, whatever their streams. That holds for replays of a caller's CUDA graph too.
#pragma once

#include <memory>
#include <optional>

#include "engine/backend.h"

namespace opf {

// One thread uses it at a time. On the CPU it does nothing.
class RunOrder {
 public:
  explicit RunOrder(const Backend& backend);

  // For all runs and replays that have been enqueued.
  void Wait() const;
  // The same for a destructor, which can do nothing about a failure.
  void WaitQuietly() const;

  // Makes the GPU current while a run enqueues its work.
  class Turn {
   public:
    Turn(RunOrder& order, cudaStream_t stream);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    bool is_captured() const { return capture_.has_value(); }
    // If the stream is captured, the caller's graph keeps this, even after the engine is freed.
    void Uses(const std::shared_ptr<const void>& used) const;

   private:
    RunOrder& order_;
    cudaStream_t stream_;
    std::optional<DeviceScope> scope_;
    std::optional<uint64_t> capture_;
  };

 private:
  std::shared_ptr<Gpu> gpu_;
  std::optional<uint64_t> last_stream_;  // CUDA's id, since a handle may be reused.
  // Orders the runs within one capture, which may span streams.
  Event last_captured_run_;
  std::optional<uint64_t> last_capture_;
};

}  // namespace opf
