// The kernel headers in this folder, which the build embeds into the library as text.
#pragma once

#include <span>

namespace opf {

struct KernelHeader {
  const char* name;
  const char* text;
};

std::span<const KernelHeader> KernelHeaders();

}  // namespace opf
