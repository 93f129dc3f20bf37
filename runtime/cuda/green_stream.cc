#include "runtime/cuda/green_stream.h"

#include <cuda.h>

#include <map>
#include <mutex>

#include "runtime/cuda/driver.h"

#define OPFUSE_DRIVER(name) FindInDriver<decltype(name)>(#name)

namespace opf {
namespace {

CUgreenCtx MakeGreenContext(int ordinal) {
  CUdevice device = 0;
  CUdevResource all{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  const bool is_made =
      OPFUSE_DRIVER(cuDeviceGet)(&device, ordinal) == CUDA_SUCCESS &&
      OPFUSE_DRIVER(cuDeviceGetDevResource)(device, &all, CU_DEV_RESOURCE_TYPE_SM) ==
          CUDA_SUCCESS &&
      OPFUSE_DRIVER(cuDevResourceGenerateDesc)(&description, &all, 1) == CUDA_SUCCESS &&
      OPFUSE_DRIVER(cuGreenCtxCreate)(&context, description, device, CU_GREEN_CTX_DEFAULT_STREAM) ==
          CUDA_SUCCESS;
  return is_made ? context : nullptr;
}

// It stays for good, as graphs name it.
CUgreenCtx GreenContext() {
  static auto* const kMutex = new std::mutex;
  static auto* const kContexts = new std::map<int, CUgreenCtx>;
  int ordinal = 0;
  Check(cudaGetDevice(&ordinal), "asking for the current GPU");
  const std::scoped_lock lock(*kMutex);
  if (!kContexts->contains(ordinal)) kContexts->emplace(ordinal, MakeGreenContext(ordinal));
  return kContexts->at(ordinal);
}

}  // namespace

Stream MakeGreenStream() {
  static auto* const kCreate = OPFUSE_DRIVER(cuGreenCtxStreamCreate);
  CUgreenCtx context = std::getenv("PLAIN_CAPTURE") ? nullptr : GreenContext();
  CUstream stream = nullptr;
  if (context != nullptr) kCreate(&stream, context, CU_STREAM_NON_BLOCKING, 0);
  return Stream(stream);
}

}  // namespace opf
