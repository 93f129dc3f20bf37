#include "runtime/cuda/cuda_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "support/error.h"

namespace opf {

CudaLibrary::CudaLibrary(std::string file) : file_(std::move(file)) {
  std::vector<std::string> folders = {"", OPFUSE_CUDA_LIBRARY_DIR "/", "/usr/local/cuda/lib64/"};
  if (const char* home = std::getenv("CUDA_HOME"))
    folders.insert(folders.begin() + 1, absl::StrCat(home, "/lib64/"));
  for (const std::string& folder : folders) {
    handle_ = dlopen((folder + file_).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  throw DeviceError("cannot load ", file_,
                    "; install CUDA 13, or add its folder to LD_LIBRARY_PATH");
}

void* CudaLibrary::Find(const char* symbol) const {
  void* function = dlsym(handle_, symbol);
  if (function == nullptr) throw DeviceError(file_, " has no function ", symbol);
  return function;
}

}  // namespace opf
