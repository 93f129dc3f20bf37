#include "engine/run_order.h"

#include "runtime/cuda/capture.h"

namespace opf {
namespace {

// The members go in reverse order, and a plan must go before its Gpu.
struct UsedByCapturedRun {
  std::shared_ptr<Gpu> gpu;
  std::shared_ptr<const void> used;
};

}  // namespace

RunOrder::RunOrder(const Backend& backend) : gpu_(backend.shared_gpu()) {
  if (!gpu_) return;
  const auto scope = backend.Enter();
  last_run_ = MakeEvent(cudaEventDisableTiming);
  last_captured_run_ = MakeEvent(cudaEventDisableTiming);
}

void RunOrder::Wait() const {
  if (gpu_) Check(cudaEventSynchronize(last_run_.get()), "running on the GPU");
}

void RunOrder::WaitQuietly() const {
  if (gpu_) cudaEventSynchronize(last_run_.get());
}

RunOrder::Turn::Turn(RunOrder& order, cudaStream_t stream) : order_(order), stream_(stream) {
  if (!order_.gpu_) return;
  scope_.emplace(order_.gpu_->ordinal());
  capture_ = CaptureOf(stream_);
  if (capture_ && capture_ == order_.last_capture_) {
    Check(cudaStreamWaitEvent(stream_, order_.last_captured_run_.get()), "ordering runs");
    return;
  }
  Uses(order_.last_run_);
  // An external event becomes a node of the caller's graph, and so counts in each replay.
  Check(cudaStreamWaitEvent(stream_, order_.last_run_.get(),
                            capture_ ? cudaEventWaitExternal : cudaEventWaitDefault),
        "ordering runs");
}

// A run that failed may have work in flight too.
RunOrder::Turn::~Turn() {
  if (!scope_) return;
  cudaEventRecordWithFlags(order_.last_run_.get(), stream_,
                           capture_ ? cudaEventRecordExternal : cudaEventRecordDefault);
  if (!capture_) return;
  cudaEventRecord(order_.last_captured_run_.get(), stream_);
  order_.last_capture_ = capture_;
}

void RunOrder::Turn::Uses(const std::shared_ptr<const void>& used) const {
  if (capture_) KeepWithCapture(std::make_shared<UsedByCapturedRun>(order_.gpu_, used), stream_);
}

}  // namespace opf
