// What the plans of one context share on a GPU: an arena, graph executables and a stream, and with
// the other contexts of its engine, kernels and weights. One thread uses it at a time, with its GPU
// current.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "ir/target/device_description.h"
#include "runtime/cuda/graph_pool.h"
#include "runtime/kernel_launcher.h"
#include "runtime/libraries/cublaslt.h"
#include "runtime/libraries/cudnn.h"
#include "runtime/run_memory.h"

namespace opf {

// Device memory that plans share for as long as one of them lives.
struct Weight {
  // Null until it is filled, and again once only other weights needed it.
  std::shared_ptr<void> memory;
  Tensor source;  // Keeps the host address that identifies it from being reused.
  int64_t serial = 0;
  bool is_read_by_runs = false;
};

// A kernel stored a finite value as an infinite fp16.
struct Fp16Overflow : std::exception {};

class Gpu {
 public:
  explicit Gpu(int ordinal, bool shows_progress = false,
               std::shared_ptr<ArtifactStore> artifacts = std::make_shared<ArtifactStore>(),
               MemoryPolicy memory = {});
  ~Gpu();

  // If the target has this GPU's capability and SMs, costs take its rates, and so lead to the
  // kernels that were compiled for it elsewhere.
  void PlanAs(const DeviceDescription& target);
  // Plans become those of `target`, though their kernels are compiled for this GPU.
  void Mimic(DeviceDescription target);
  std::unique_ptr<Gpu> NewContext() const;
  // Where there are several contexts, keep this while loading or tuning a plan. Runs need none.
  std::unique_lock<std::mutex> LockForLoading() { return std::unique_lock(shared_->mutex); }

  int ordinal() const { return shared_->ordinal; }
  const DeviceDescription& description() const { return shared_->description; }
  bool shows_progress() const { return shared_->shows_progress; }
  cudaStream_t stream() const { return stream_.get(); }
  KernelStore& kernels() { return shared_->kernels; }
  ArtifactStore& artifacts() { return *shared_->artifacts; }
  RunMemory& memory() { return memory_; }
  // For the temporaries and the partial sums of whichever plan runs.
  GrowingMemory& arena() { return arena_; }
  GraphPool& graphs() { return graphs_; }
  // Once the runs are done and the plans have gone, gives the GPU back what those used.
  void ReleaseMemory();

  // The ways to run a launch, the cost model's choice first.
  Launchers LaunchersFor(const Launch& launch, int most);
  Arguments ArgumentsFor(std::vector<void*> buffers) const;
  // Throws if a kernel met an index out of range, or an Fp16Overflow, since the last call.
  void CheckFault(const Origins& suspects);
  void ClearFault() { *fault_ = 0; }

  // The same for equal texts, so that a key need not hold a long one.
  size_t NumberOf(const std::string& text) {
    return shared_->numbers.try_emplace(text, shared_->numbers.size()).first->second;
  }
  // A new one, unless a plan that lives has asked with the same key.
  std::shared_ptr<Weight> FindWeight(const std::string& key);

 private:
  struct Shared {
    Shared(int ordinal, bool shows_progress, std::shared_ptr<ArtifactStore> artifacts,
           MemoryPolicy memory);

    int ordinal;
    bool shows_progress;
    DeviceDescription description;
    std::shared_ptr<ArtifactStore> artifacts;
    MemoryPolicy memory;
    std::mutex mutex;  // For all below, and for the fields of the weights.
    KernelStore kernels;
    absl::flat_hash_map<std::string, std::weak_ptr<Weight>> weights;
    absl::flat_hash_map<std::string, size_t> numbers;
    int64_t serials = 0;
  };

  explicit Gpu(std::shared_ptr<Shared> shared);
  Launchers LibraryLaunchers(const Call& call, int most);

  std::shared_ptr<Shared> shared_;
  Stream stream_;
  std::optional<CublasLt> cublaslt_;
  std::optional<Cudnn> cudnn_;
  std::unique_ptr<int64_t, Destroyer<cudaFreeHost>> fault_;
  GrowingMemory arena_{.most_bytes = shared_->memory.most_workspace_bytes};
  GraphPool graphs_;
  RunMemory memory_{stream_.get(), shared_->memory.allocator};
  LibraryWorkspace workspace_{memory_, shared_->memory.most_workspace_bytes};
};

}  // namespace opf
