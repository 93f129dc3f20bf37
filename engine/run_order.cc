#include "engine/run_order.h"

#include "runtime/cuda/capture.h"

namespace opf {
namespace {

// The members go in reverse order, and a plan must go before its Gpu.
struct UsedByCapturedRun {
  std::shared_ptr<Gpu> gpu;
  std::shared_ptr<const void> used;
};

uint64_t IdOfStream(cudaStream_t stream) {
  unsigned long long id = 0;
  Check(cudaStreamGetId(stream, &id), "ordering runs");
  return id;
}

}  // namespace

RunOrder::RunOrder(const Backend& backend) : gpu_(backend.shared_gpu()) {
  if (!gpu_) return;
  const auto scope = backend.Enter();
  last_captured_run_ = MakeEvent(cudaEventDisableTiming);
}

void RunOrder::Wait() const {
  if (!gpu_) return;
  gpu_->memory().WaitForRuns();
  gpu_->memory().FreeFinished();
}

void RunOrder::WaitQuietly() const {
  if (gpu_) cudaEventSynchronize(gpu_->memory().last_run());
}

RunOrder::Turn::Turn(RunOrder& order, cudaStream_t stream) : order_(order), stream_(stream) {
  if (!order_.gpu_) return;
  scope_.emplace(order_.gpu_->ordinal());
  capture_ = CaptureOf(stream_);
  RunMemory& memory = order_.gpu_->memory();
  if (!capture_) {
    memory.FreeFinished();
    const uint64_t id = IdOfStream(stream_);
    // A replay may have come in between, on any stream.
    if (id != order_.last_stream_ || order_.last_capture_)
      Check(cudaStreamWaitEvent(stream_, memory.last_run()), "ordering runs");
    order_.last_stream_ = id;
  } else if (capture_ == order_.last_capture_) {
    Check(cudaStreamWaitEvent(stream_, order_.last_captured_run_.get()), "ordering runs");
  } else {
    Uses(order_.gpu_);
    // An external event becomes a node of the caller's graph, and so counts in each replay.
    Check(cudaStreamWaitEvent(stream_, memory.last_run(), cudaEventWaitExternal), "ordering runs");
  }
}

// A run that failed may have work in flight too.
RunOrder::Turn::~Turn() {
  if (!scope_) return;
  cudaEventRecordWithFlags(order_.gpu_->memory().last_run(), stream_,
                           capture_ ? cudaEventRecordExternal : cudaEventRecordDefault);
  if (!capture_) return;
  cudaEventRecord(order_.last_captured_run_.get(), stream_);
  order_.last_capture_ = capture_;
}

void RunOrder::Turn::Uses(const std::shared_ptr<const void>& used) const {
  if (capture_) KeepWithCapture(std::make_shared<UsedByCapturedRun>(order_.gpu_, used), stream_);
}

}  // namespace opf
