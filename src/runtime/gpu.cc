#include "runtime/gpu.h"

#include <atomic>

#include "ir/error.h"
#include "runtime/devices.h"

namespace opf {

Gpu::Gpu(int ordinal, bool shows_progress)
    : ordinal_(ordinal),
      shows_progress_(shows_progress),
      description_(FindGpus().gpus.at(ordinal)),
      stream_(MakeStream()),
      kernels_(description_.capability, shows_progress) {
  void* fault = nullptr;
  Check(cudaHostAlloc(&fault, sizeof(int64_t), cudaHostAllocMapped), "allocating the fault flag");
  fault_.reset(static_cast<int64_t*>(fault));
  *fault_ = 0;
}

Launchers Gpu::LibraryLaunchers(const Call& call, int most) {
  if (const auto* conv = std::get_if<ConvCall>(&call)) {
    return (cudnn_ ? *cudnn_ : cudnn_.emplace()).Propose(*conv, most);
  }
  const auto* product = std::get_if<ProductCall>(&call);
  if (product == nullptr) return {};
  if (!workspace_) workspace_ = Allocate(kWorkspaceBytes, "cuBLASLt's workspace");
  return (cublaslt_ ? *cublaslt_ : cublaslt_.emplace()).Propose(*product, most);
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
  if (calls.size() > 1) kernels_.Load(calls);
  Launchers launchers;
  for (const KernelCall* call : calls) launchers.push_back(kernels_.LauncherFor(*call));
  return launchers;
}

Arguments Gpu::ArgumentsFor(std::vector<void*> buffers) const {
  return {std::move(buffers), workspace_.get(), fault_.get()};
}

void Gpu::CheckFault(const Origins& suspects) {
  // A kernel that still runs may set it at any time.
  if (const int64_t extent = std::atomic_ref(*fault_).exchange(0); extent != 0) {
    if (extent < 0) throw Fp16Overflow();
    throw InvalidInput(Describe(suspects), ": an index is out of range for an axis of size ",
                       extent);
  }
}

std::shared_ptr<Weight> Gpu::FindWeight(const std::string& key) {
  if (const auto found = weights_.find(key); found != weights_.end() && !found->second.expired()) {
    return found->second.lock();
  }
  constexpr int64_t kSweepInterval = 1024;
  if (++serials_ % kSweepInterval == 0) {
    absl::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  }
  auto weight = std::make_shared<Weight>(Weight{.serial = serials_});
  weights_[key] = weight;
  return weight;
}

}  // namespace opf
