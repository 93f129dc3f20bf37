#pragma once

#include <string>

namespace opf {

// Compiles a generated kernel to a cubin for a compute capability such as 90, through the disk
// cache. Needs no GPU.
std::string CompileKernel(const std::string& source, int capability);

// All that decides the cubin, but for NVRTC's version. It does not load NVRTC.
std::string KernelKey(const std::string& source, int capability);

}  // namespace opf
