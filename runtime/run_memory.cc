#include "runtime/run_memory.h"

#include <algorithm>
#include <bit>

#include "runtime/cuda/capture.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {

int64_t GrownSize(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 16);
  return RoundUp(bytes, std::max<int64_t>(step, 512));
}

RunMemory::RunMemory(cudaStream_t own_stream, std::shared_ptr<const DeviceAllocator> allocator)
    : own_stream_(own_stream),
      pool_(std::move(allocator)),
      last_run_(MakeEvent(cudaEventDisableTiming)) {}

void* RunMemory::Reserve(GrowingMemory& memory, int64_t bytes, cudaStream_t stream,
                         absl::FunctionRef<std::string()> purpose) {
  if (bytes == 0) return nullptr;
  if (bytes > memory.bytes) Grow(memory, bytes, stream, purpose());
  if (IsCaptured(stream)) KeepWithCapture(memory.block, stream);
  return memory.block.get();
}

void RunMemory::Grow(GrowingMemory& memory, int64_t bytes, cudaStream_t stream,
                     const std::string& purpose) {
  if (bytes > memory.most_bytes) {
    throw DeviceError(bytes, " bytes are needed for ", purpose, "; that is more than ",
                      SpellOption("max-workspace-mb", absl::StrCat(memory.most_bytes >> 20)),
                      " allows");
  }
  if (memory.block) Retire(memory.block, stream);
  memory.Release();
  const auto allocate = [&](int64_t size) {
    std::shared_ptr<void> block = Allocate(size, purpose);
    Synchronize(own_stream_);
    memory.block = std::move(block);
    memory.bytes = size;
  };
  try {
    allocate(std::min(GrownSize(bytes), memory.most_bytes));
  } catch (const Error&) {
    // There may be room once the old memory has gone.
    for (; !retired_.empty(); retired_.pop_front())
      Check(cudaEventSynchronize(retired_.front().finished.get()), "running on the GPU");
    pool_.ReleaseFreed();
    allocate(bytes);
  }
}

void RunMemory::Retire(std::shared_ptr<const void> used, cudaStream_t stream) {
  // The caller's graph keeps what its own runs use, and an event in it would not be reached yet.
  if (IsCaptured(stream)) return WaitForRuns();
  Event finished = MakeEvent(cudaEventDisableTiming);
  Check(cudaEventRecord(finished.get(), stream), "ordering runs");
  retired_.push_back({std::move(finished), std::move(used)});
}

void RunMemory::FreeFinished() {
  while (!retired_.empty() && cudaEventQuery(retired_.front().finished.get()) == cudaSuccess)
    retired_.pop_front();
}

void RunMemory::WaitForRuns() const {
  Check(cudaEventSynchronize(last_run_.get()), "running on the GPU");
}

}  // namespace opf
