#include "runtime/cuda/nvrtc.h"

#include <nvrtc.h>

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "kernels/headers.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/cuda/cuda_library.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

struct Nvrtc {
  CudaLibrary library{"libnvrtc.so.13"};
  OPFUSE_CUDA_FUNCTION(library, nvrtcCompileProgram);
  OPFUSE_CUDA_FUNCTION(library, nvrtcCreateProgram);
  OPFUSE_CUDA_FUNCTION(library, nvrtcDestroyProgram);
  OPFUSE_CUDA_FUNCTION(library, nvrtcGetCUBIN);
  OPFUSE_CUDA_FUNCTION(library, nvrtcGetCUBINSize);
  OPFUSE_CUDA_FUNCTION(library, nvrtcGetErrorString);
  OPFUSE_CUDA_FUNCTION(library, nvrtcGetProgramLog);
  OPFUSE_CUDA_FUNCTION(library, nvrtcGetProgramLogSize);
  OPFUSE_CUDA_FUNCTION(library, nvrtcVersion);
};

const Nvrtc& NvrtcApi() {
  static const Nvrtc kApi;
  return kApi;
}

void CheckNvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS)
    throw DeviceError("NVRTC failed: ", NvrtcApi().nvrtcGetErrorString(result));
}

std::string Compile(const std::string& source, const std::vector<std::string>& options) {
  std::vector<const char*> flags;
  flags.reserve(options.size());
  for (const std::string& option : options) flags.push_back(option.c_str());
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelHeader& header : KernelHeaders()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  CheckNvrtc(NvrtcApi().nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                           static_cast<int>(names.size()), texts.data(),
                                           names.data()));
  const absl::Cleanup destroy = [&] { NvrtcApi().nvrtcDestroyProgram(&program); };
  size_t size = 0;
  if (NvrtcApi().nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data()) !=
      NVRTC_SUCCESS) {
    CheckNvrtc(NvrtcApi().nvrtcGetProgramLogSize(program, &size));
    std::string log(size, '\0');
    CheckNvrtc(NvrtcApi().nvrtcGetProgramLog(program, log.data()));
    log.pop_back();
    throw DeviceError("NVRTC cannot compile a generated kernel:\n", log);
  }
  CheckNvrtc(NvrtcApi().nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  CheckNvrtc(NvrtcApi().nvrtcGetCUBIN(program, cubin.data()));
  return cubin;
}

std::string NvrtcVersion() {
  int major = 0;
  int minor = 0;
  CheckNvrtc(NvrtcApi().nvrtcVersion(&major, &minor));
  return absl::StrCat("// NVRTC ", major, ".", minor, "\n");
}

std::string HeaderDigests() {
  std::string text;
  for (const KernelHeader& header : KernelHeaders()) {
    absl::StrAppend(&text, "// ", header.name, " ", std::hash<std::string_view>()(header.text),
                    "\n");
  }
  return text;
}

std::vector<std::string> NvrtcFlags(int capability) {
  // Codegen decides where a product and a sum may share one rounding.
  return {absl::StrCat("-arch=sm_", capability, capability == 90 ? "a" : ""), "-std=c++20",
          "-default-device", "-fmad=false", "-w"};
}

}  // namespace

std::string KernelKey(const std::string& source, int capability) {
  static const std::string kDigests = HeaderDigests();
  return absl::StrCat(kDigests, "// ", absl::StrJoin(NvrtcFlags(capability), " "), "\n", source);
}

std::string CompileKernel(const std::string& source, int capability) {
  const std::string key = NvrtcVersion() + KernelKey(source, capability);
  if (auto cached = ReadCache(kKernelEntries, key)) return std::move(*cached);
  ThrowIfInterrupted();
  std::string cubin = Compile(source, NvrtcFlags(capability));
  WriteCache(kKernelEntries, key, cubin);
  return cubin;
}

}  // namespace opf
