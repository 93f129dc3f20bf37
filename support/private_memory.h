// Room for copies of files, which may together be larger than the machine's memory.
#pragma once

#include <cstdint>
#include <memory>

namespace opf {

// Aligned to 64 bytes, and not initialized. Once half of the machine's memory is held, it is backed
// by a nameless file in $TMPDIR or /var/tmp, so that the kernel can page it out.
std::shared_ptr<void> AllocatePrivateMemory(int64_t bytes);

}  // namespace opf
