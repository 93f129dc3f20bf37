#include "support/private_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "support/error.h"
#include "support/files.h"

namespace opf {
namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;

void* MapAnonymous(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Faulting small pages in takes longer than copying into them.
  if (memory != MAP_FAILED) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

void* MapScratchFile(int64_t bytes) {
  const char* chosen = std::getenv("TMPDIR");
  const Path folder = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
  constexpr std::string_view kVerb = "keep the weights that do not fit memory in";
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) throw FileError(kVerb, folder);
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  // Without its blocks, a full disk would be a SIGBUS.
  if (const int code = posix_fallocate(descriptor, 0, bytes); code != 0)
    throw FileError(kVerb, folder, code);
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

}  // namespace

std::shared_ptr<void> AllocatePrivateMemory(int64_t bytes) {
  if (bytes < kHugePageBytes) {
    constexpr std::align_val_t kAlignment{64};
    return {operator new(bytes, kAlignment),
            [](void* start) { operator delete(start, kAlignment); }};
  }
  static std::atomic<int64_t> held = 0;
  const bool fits = held + bytes <= sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
  void* memory = fits ? MapAnonymous(bytes) : MapScratchFile(bytes);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  if (fits) held += bytes;
  return {memory, [bytes, fits](void* start) {
            munmap(start, bytes);
            if (fits) held -= bytes;
          }};
}

}  // namespace opf
