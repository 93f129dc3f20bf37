#include "runtime/kernel_launcher.h"

#include <bit>
#include <limits>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "ir/target/architecture.h"
#include "runtime/cuda/tensor_map.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace opf {
namespace {

cudaGraphNode_t NodeBefore(cudaGraphNode_t node) {
  cudaGraphNode_t before = nullptr;
  cudaGraphEdgeData edge{};
  size_t count = 1;
  Check(cudaGraphNodeGetDependencies(node, &before, &edge, &count), "updating a CUDA graph");
  return before;
}

cudaKernel_t FindKernel(cudaLibrary_t library, const std::string& name) {
  cudaKernel_t kernel = nullptr;
  Check(cudaLibraryGetKernel(&kernel, library, name.c_str()), "finding a kernel");
  // Loading is lazy, and must not happen while a graph is recorded or a run is timed.
  cudaFuncAttributes attributes{};
  Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return kernel;
}

class KernelLauncher : public Launcher {
 public:
  KernelLauncher(KernelCall call, std::shared_ptr<CUlib_st> library, int exclusive_bytes)
      : call_(std::move(call)), library_(std::move(library)), exclusive_bytes_(exclusive_bytes) {
    if (call_.blocks > std::numeric_limits<int32_t>::max()) {
      throw Unsupported("the kernel ", call_.name, " needs ", call_.blocks,
                        " blocks, more than a GPU takes");
    }
    kernel_ = FindKernel(library_.get(), call_.name);
    if (call_.finisher_blocks > 0) finisher_ = FindKernel(library_.get(), call_.finisher_name());
    if (call_.shared_bytes > 0) {
      AllowSharedBytes(call_.resident_blocks == 2 ? std::max(call_.shared_bytes, exclusive_bytes_)
                                                  : call_.shared_bytes);
    }
    std::string().swap(call_.source);
  }

  void Enqueue(const Arguments& arguments, cudaStream_t stream) const override {
    ForEachStart(arguments, [&](cudaLaunchConfig_t config, cudaKernel_t kernel, void** parameters) {
      config.stream = stream;
      Check(cudaLaunchKernelExC(&config, kernel, parameters),
            absl::StrCat("launching ", call_.name));
    });
  }

  GraphNodes AddTo(GraphBuilder& graph, const GraphNodes& before,
                   const Arguments& arguments) const override {
    GraphNodes ends = before;
    ForEachStart(arguments, [&](cudaLaunchConfig_t config, cudaKernel_t kernel, void** parameters) {
      ends = graph.AddKernel(ends, config, kernel, parameters);
    });
    return ends;
  }

  bool Update(const Arguments& arguments, const GraphNodes& last,
              PooledGraph& graph) const override {
    WithParameters(arguments, [&](void** parameters) {
      const auto set = [&](cudaGraphNode_t node, cudaKernel_t kernel, const Geometry& geometry) {
        graph.SetKernel(node, {.func = kernel,
                               .gridDim = dim3(geometry.blocks),
                               .blockDim = dim3(geometry.threads),
                               .sharedMemBytes = static_cast<unsigned>(geometry.shared_bytes),
                               .kernelParams = parameters});
      };
      cudaGraphNode_t node = last.at(0);
      if (finisher_ != nullptr) {
        set(node, finisher_, FinisherGeometry());
        node = NodeBefore(node);
      }
      set(node, kernel_, GeometryFor(arguments));
    });
    return true;
  }

  bool MayReserveSms() const override { return call_.is_one_light_wave; }
  bool IsReversible() const override { return call_.is_reversible; }
  int64_t scratch_bytes() const override { return call_.scratch_bytes; }

 private:
  struct Geometry {
    int64_t blocks;
    int threads, cluster = 1, shared_bytes = 0;
  };

  Geometry GeometryFor(const Arguments& arguments) const {
    return {call_.blocks, call_.threads, call_.cluster,
            arguments.reserves_sms ? exclusive_bytes_ : call_.shared_bytes};
  }
  Geometry FinisherGeometry() const {
    return {call_.finisher_blocks, KernelCall::kFinisherThreads};
  }

  // The plans of other shapes may launch the same kernel with more.
  void AllowSharedBytes(int bytes) const {
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, kernel_), "loading a kernel");
    if (attributes.maxDynamicSharedSizeBytes >= bytes) return;
    Check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "giving a kernel shared memory");
  }

  void* ScratchFor(const Arguments& arguments) const {
    if (arguments.scratch != nullptr) return arguments.scratch;
    if (!own_scratch_) own_scratch_ = Allocate(call_.scratch_bytes, "partial sums");
    return own_scratch_.get();
  }

  void WithParameters(const Arguments& arguments, absl::FunctionRef<void(void**)> use) const {
    for (const Guard& guard : call_.guards) {
      if (!Holds(guard, arguments)) throw InternalError(call_.name, " needs ", ToString(guard));
    }
    Arguments values = arguments;
    int64_t extent = call_.extent;
    void* scratch = call_.scratch_bytes > 0 ? ScratchFor(arguments) : nullptr;
    std::vector<void*> parameters;
    std::vector<CUtensorMap> maps;
    maps.reserve(call_.tensor_maps.size());
    parameters.reserve(values.buffers.size() + call_.tensor_maps.size() + 6);
    for (void*& buffer : values.buffers) parameters.push_back(static_cast<void*>(&buffer));
    parameters.push_back(&extent);
    parameters.push_back(&values.ahead);
    parameters.push_back(&values.is_backward);
    if (!call_.sizes.empty()) parameters.push_back(const_cast<int64_t*>(call_.sizes.data()));
    if (scratch != nullptr) parameters.push_back(static_cast<void*>(&scratch));
    for (const TensorMap& map : call_.tensor_maps)
      parameters.push_back(&maps.emplace_back(Encode(map, values.buffers[map.argument])));
    parameters.push_back(static_cast<void*>(&values.fault));
    use(parameters.data());
  }

  using Starter = absl::FunctionRef<void(cudaLaunchConfig_t, cudaKernel_t, void** parameters)>;

  void ForEachStart(const Arguments& arguments, Starter start) const {
    WithParameters(arguments, [&](void** parameters) {
      Start(kernel_, GeometryFor(arguments), arguments.uses_pdl, parameters, start);
      if (finisher_ != nullptr)
        Start(finisher_, FinisherGeometry(), arguments.uses_pdl, parameters, start);
    });
  }

  static void Start(cudaKernel_t kernel, const Geometry& geometry, bool uses_pdl, void** parameters,
                    Starter start) {
    constexpr int64_t kMostThreadsOfShortKernel = 1 << 17;
    std::vector<cudaLaunchAttribute> attributes;
    const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
      return attributes.emplace_back(cudaLaunchAttribute{.id = id}).val;
    };
    if (geometry.cluster > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(geometry.cluster), 1, 1};
    }
    if (uses_pdl) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
      // Two kernels share a multiprocessor only if they divide its cache in the same way.
      if (geometry.blocks * geometry.threads <= kMostThreadsOfShortKernel)
        add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = 100;
    }
    const cudaLaunchConfig_t config{.gridDim = dim3(geometry.blocks),
                                    .blockDim = dim3(geometry.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(geometry.shared_bytes),
                                    .attrs = attributes.data(),
                                    .numAttrs = static_cast<unsigned>(attributes.size())};
    start(config, kernel, parameters);
  }

  bool Holds(const Guard& guard, const Arguments& arguments) const {
    if (guard.kind == Guard::Kind::kExtentAtMost) return call_.extent <= guard.value;
    return std::bit_cast<intptr_t>(arguments.buffers[guard.argument]) % guard.value == 0;
  }

  KernelCall call_;
  std::shared_ptr<CUlib_st> library_;
  int exclusive_bytes_;
  cudaKernel_t kernel_ = nullptr, finisher_ = nullptr;
  mutable DeviceMemory own_scratch_;
};

}  // namespace

void KernelStore::Load(const std::vector<const KernelCall*>& calls) {
  std::set<std::string> missing;
  for (const KernelCall* call :
       absl::flat_hash_set<const KernelCall*>(calls.begin(), calls.end())) {
    if (!libraries_.contains(call->source)) missing.insert(call->source);
  }
  Compile({missing.begin(), missing.end()});
}

void KernelStore::Compile(const std::vector<std::string>& sources) {
  std::vector<std::string> cubins(sources.size());
  Progress progress(shows_progress_, "compiling kernels", std::ssize(sources));
  ParallelFor(std::ssize(sources), [&](int64_t i) {
    cubins[i] = artifacts_.Kernel(sources[i], capability_);
    progress.Advance();
  });
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!has_gpu_) {
      libraries_[sources[i]] = nullptr;
      continue;
    }
    cudaLibrary_t library = nullptr;
    Check(cudaLibraryLoadData(&library, cubins[i].data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "loading a kernel");
    libraries_[sources[i]] = std::shared_ptr<CUlib_st>(library, cudaLibraryUnload);
  }
}

cudaKernel_t KernelStore::Find(const KernelCall& call) {
  if (!libraries_.contains(call.source)) Compile({call.source});
  return FindKernel(libraries_.at(call.source).get(), call.name);
}

std::shared_ptr<const Launcher> KernelStore::LauncherFor(const KernelCall& call) {
  if (!libraries_.contains(call.source)) Compile({call.source});
  return std::make_shared<KernelLauncher>(call, libraries_.at(call.source),
                                          Architecture::Of(capability_).exclusive_shared_bytes);
}

}  // namespace opf
