#include "runtime/gpu.h"

#include <atomic>

#include "runtime/cuda/devices.h"
#include "support/error.h"

namespace opf {

Gpu::Shared::Shared(int ordinal, bool shows_progress, std::shared_ptr<ArtifactStore> artifacts,
                    MemoryPolicy memory)
    : ordinal(ordinal),
      shows_progress(shows_progress),
      description(FindGpus().gpus.at(ordinal)),
      artifacts(std::move(artifacts)),
      memory(std::move(memory)),
      kernels(description.capability, shows_progress, *this->artifacts) {}

Gpu::Gpu(int ordinal, bool shows_progress, std::shared_ptr<ArtifactStore> artifacts,
         MemoryPolicy memory)
    : Gpu(std::make_shared<Shared>(ordinal, shows_progress, std::move(artifacts),
                                   std::move(memory))) {}

Gpu::Gpu(std::shared_ptr<Shared> shared) : shared_(std::move(shared)), stream_(MakeStream()) {
  void* fault = nullptr;
  Check(cudaHostAlloc(&fault, sizeof(int64_t), cudaHostAllocMapped), "allocating the fault flag");
  fault_.reset(static_cast<int64_t*>(fault));
  *fault_ = 0;
}

Gpu::~Gpu() {
  // Freeing the arena does not wait.
  cudaStreamSynchronize(stream());
  memory_.FreeFinished();
}

void Gpu::PlanAs(const DeviceDescription& target) {
  DeviceDescription& own = shared_->description;
  if (own.capability != target.capability || own.multiprocessors != target.multiprocessors) return;
  own.bytes_per_us = target.bytes_per_us;
  own.clock_mhz = target.clock_mhz;
}

void Gpu::Mimic(DeviceDescription target) {
  DeviceDescription& own = shared_->description;
  const Architecture& has = own.architecture();
  const Architecture& needs = target.architecture();
  if (needs.has_mma > has.has_mma || needs.has_wgmma > has.has_wgmma ||
      needs.has_clusters > has.has_clusters || needs.block_shared_bytes > has.block_shared_bytes)
    throw Unsupported(own.name, " cannot run the kernels of ", target.name);
  // Tuning results go by the name.
  target.name = absl::StrCat(own.name, " as ", target.name);
  target.cudnn_version = own.cudnn_version;
  target.cache_bytes = own.cache_bytes;
  own = std::move(target);
}

std::unique_ptr<Gpu> Gpu::NewContext() const { return std::unique_ptr<Gpu>(new Gpu(shared_)); }

void Gpu::ReleaseMemory() {
  arena_.Release();
  graphs_.DropExecutables();
  memory_.ReleaseFreed();
}

Launchers Gpu::LibraryLaunchers(const Call& call, int most) {
  if (const auto* conv = std::get_if<ConvCall>(&call)) {
    if (!cudnn_) artifacts().Note("cuDNN", absl::StrCat(Cudnn::Version()));
    return (cudnn_ ? *cudnn_ : cudnn_.emplace()).Propose(*conv, most, workspace_);
  }
  const auto* matmul = std::get_if<CublasLtCall>(&call);
  if (matmul == nullptr) return {};
  if (!cublaslt_) artifacts().Note("cuBLASLt", absl::StrCat(CublasLt::Version()));
  return (cublaslt_ ? *cublaslt_ : cublaslt_.emplace()).Propose(*matmul, most, workspace_);
}

Launchers Gpu::LaunchersFor(const Launch& launch, int most) {
  if (Launchers algorithms = LibraryLaunchers(launch.candidates.front(), most);
      !algorithms.empty()) {
    return algorithms;
  }
  std::vector<const KernelCall*> calls;
  for (const Call& call : launch.candidates) {
    const auto* kernel = std::get_if<KernelCall>(&call);
    if (kernel != nullptr && std::ssize(calls) < most) calls.push_back(kernel);
  }
  if (calls.empty())
    throw Unsupported(Describe(launch.origins), ": the library has no algorithm for it");
  if (calls.size() > 1) kernels().Load(calls);
  Launchers launchers;
  for (const KernelCall* call : calls) launchers.push_back(kernels().LauncherFor(*call));
  return launchers;
}

Arguments Gpu::ArgumentsFor(std::vector<void*> buffers) const {
  return {std::move(buffers), fault_.get()};
}

void Gpu::CheckFault(const Origins& suspects) {
  // A kernel that still runs may set it at any time.
  if (const int64_t extent = std::atomic_ref(*fault_).exchange(0); extent != 0) {
    const auto fault = static_cast<Fault>(extent);
    if (fault == Fault::kFp16Overflow) throw Fp16Overflow();
    const std::string who = suspects.empty() ? "an earlier run" : Describe(suspects);
    if (fault == Fault::kHugeBox) throw InvalidInput(who, ": a box is too large to sample");
    if (fault == Fault::kEndlessLoop)
      throw Unsupported(who, ": it takes more than ", attr::Loop::kMostTrips, " iterations");
    if (fault == Fault::kOtherCount)
      throw Unsupported(who, ": how many elements are found changes with rounding");
    throw InvalidInput(who, ": an index is out of range for an axis of size ", extent);
  }
}

std::shared_ptr<Weight> Gpu::FindWeight(const std::string& key) {
  constexpr int64_t kSweepInterval = 1024;
  std::weak_ptr<Weight>& known = shared_->weights[key];
  if (std::shared_ptr<Weight> weight = known.lock()) return weight;
  auto weight = std::make_shared<Weight>(Weight{.serial = ++shared_->serials});
  known = weight;
  if (weight->serial % kSweepInterval == 0)
    absl::erase_if(shared_->weights, [](const auto& entry) { return entry.second.expired(); });
  return weight;
}

}  // namespace opf
