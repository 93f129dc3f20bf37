#pragma once

#include <string>

namespace opf {

// Compiles a generated kernel to a cubin for a compute capability such as 90, through the disk
// cache. Needs no GPU.
std::string CompileKernel(const std::string& source, int capability);

}  // namespace opf
