#include "runtime/kernel_launcher.h"

#include <bit>
#include <limits>
#include <set>

#include "ir/error.h"
#include "ir/parallel.h"
#include "runtime/nvrtc.h"
#include "runtime/tensor_map.h"

namespace opf {
namespace {

class KernelLauncher : public Launcher {
 public:
  KernelLauncher(KernelCall call, std::shared_ptr<CUlib_st> library)
      : call_(std::move(call)), library_(std::move(library)) {
    if (call_.blocks > std::numeric_limits<int32_t>::max()) {
      throw Unsupported("the kernel ", call_.name, " needs ", call_.blocks,
                        " blocks, more than a GPU takes");
    }
    kernel_ = Find(call_.name);
    if (call_.finisher_blocks > 0) {
      finisher_ = Find(call_.finisher_name());
      scratch_ = Allocate(call_.scratch_bytes, "partial sums");
    }
    if (call_.shared_bytes > 0) {
      Check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 call_.shared_bytes),
            "giving a kernel shared memory");
    }
    call_.source.clear();
  }

  void Enqueue(const Arguments& arguments, cudaStream_t stream) const override {
    for (const Guard& guard : call_.guards) {
      if (!Holds(guard, arguments)) throw InternalError(call_.name, " needs ", ToString(guard));
    }
    Arguments values = arguments;
    int64_t extent = call_.extent;
    void* scratch = scratch_.get();
    std::vector<void*> parameters;
    std::vector<CUtensorMap> maps;
    maps.reserve(call_.tensor_maps.size());
    parameters.reserve(values.buffers.size() + call_.tensor_maps.size() + 3);
    for (void*& buffer : values.buffers) parameters.push_back(static_cast<void*>(&buffer));
    parameters.push_back(&extent);
    if (scratch != nullptr) parameters.push_back(static_cast<void*>(&scratch));
    for (const TensorMap& map : call_.tensor_maps)
      parameters.push_back(&maps.emplace_back(Encode(map, values.buffers[map.argument])));
    parameters.push_back(static_cast<void*>(&values.fault));

    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {static_cast<unsigned>(call_.cluster), 1, 1};
    const cudaLaunchConfig_t config{.gridDim = dim3(call_.blocks),
                                    .blockDim = dim3(call_.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(call_.shared_bytes),
                                    .stream = stream,
                                    .attrs = &cluster,
                                    .numAttrs = call_.cluster > 1 ? 1U : 0U};
    Check(cudaLaunchKernelExC(&config, kernel_, parameters.data()),
          absl::StrCat("launching ", call_.name));
    if (finisher_ == nullptr) return;
    Check(cudaLaunchKernel(finisher_, dim3(call_.finisher_blocks),
                           dim3(KernelCall::kFinisherThreads), parameters.data(), 0, stream),
          absl::StrCat("launching ", call_.finisher_name()));
  }

 private:
  cudaKernel_t Find(const std::string& name) const {
    cudaKernel_t kernel = nullptr;
    Check(cudaLibraryGetKernel(&kernel, library_.get(), name.c_str()), "finding a kernel");
    // Loading is lazy, and must not happen while a graph is recorded or a run is timed.
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    return kernel;
  }

  bool Holds(const Guard& guard, const Arguments& arguments) const {
    if (guard.kind == Guard::Kind::kExtentAtMost) return call_.extent <= guard.value;
    return std::bit_cast<intptr_t>(arguments.buffers[guard.argument]) % guard.value == 0;
  }

  KernelCall call_;
  std::shared_ptr<CUlib_st> library_;
  cudaKernel_t kernel_ = nullptr, finisher_ = nullptr;
  DeviceMemory scratch_;
};

}  // namespace

void KernelStore::Load(const std::vector<const KernelCall*>& calls) {
  std::set<std::string> distinct;
  for (const KernelCall* call : calls) {
    if (!libraries_.contains(call->source)) distinct.insert(call->source);
  }
  const std::vector<std::string> sources(distinct.begin(), distinct.end());
  std::vector<std::string> cubins(sources.size());
  ParallelFor(std::ssize(sources),
              [&](int64_t i) { cubins[i] = CompileKernel(sources[i], capability_); });
  for (size_t i = 0; i < sources.size(); ++i) {
    cudaLibrary_t library = nullptr;
    Check(cudaLibraryLoadData(&library, cubins[i].data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "loading a kernel");
    libraries_[sources[i]] = std::shared_ptr<CUlib_st>(library, cudaLibraryUnload);
  }
}

std::shared_ptr<const Launcher> KernelStore::LauncherFor(const KernelCall& call) {
  Load({&call});
  return std::make_shared<KernelLauncher>(call, libraries_.at(call.source));
}

}  // namespace opf
