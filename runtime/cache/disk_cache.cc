#include "runtime/cache/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <map>
#include <mutex>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "ir/sizes/dim.h"
#include "support/error.h"
#include "support/pending_file.h"

namespace opf {
namespace {

constexpr size_t kDigestSize = 16;
constexpr int64_t kBlockBytes = 4096;  // What the smallest file takes.

std::string Digest(std::string_view bytes) {
  return absl::StrCat(absl::Hex(std::hash<std::string_view>()(bytes), absl::kZeroPad16));
}

std::optional<Path> CacheRoot() {
  for (const auto& [variable, below] : {std::pair("OPFUSE_CACHE_DIR", ""),
                                        {"XDG_CACHE_HOME", "opfuse"},
                                        {"HOME", ".cache/opfuse"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return Path(root) / below;
  }
  return std::nullopt;
}

int64_t CacheLimit() {
  const char* text = std::getenv("OPFUSE_CACHE_MB");
  uint32_t megabytes = 1024;
  if (text != nullptr && *text != '\0' && !absl::SimpleAtoi(text, &megabytes))
    throw InvalidInput("OPFUSE_CACHE_MB is ", Quoted(text), ", not a whole number of megabytes");
  return int64_t{megabytes} << 20;
}

// By the time of access, which a file system may not keep by itself, or only coarsely.
void MarkAsUsed(const Path& entry) {
  std::array<timespec, 2> times = {timespec{}, timespec{.tv_nsec = UTIME_OMIT}};
  clock_gettime(CLOCK_REALTIME, times.data());
  utimensat(AT_FDCWD, entry.c_str(), times.data(), 0);
}

struct CacheEntry {
  Path path;
  int64_t bytes;
  std::pair<time_t, int64_t> last_use;
};

// Also removes what killed writers left. Files of any other name are not ours.
void ListEntries(const Path& folder, std::vector<CacheEntry>& entries) {
  constexpr time_t kAbandonedSeconds = 600;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error)) {
    const std::string name = next->path().filename();
    struct stat status{};
    if (lstat(next->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    if (name.size() == kDigestSize && std::ranges::all_of(name, absl::ascii_isxdigit)) {
      entries.push_back({next->path(),
                         RoundUp(status.st_size, kBlockBytes),
                         {status.st_atim.tv_sec, status.st_atim.tv_nsec}});
    } else if (name.starts_with(".opfuse-") && name.ends_with(".tmp") &&
               status.st_mtime < std::time(nullptr) - kAbandonedSeconds) {
      std::remove(next->path().c_str());
    }
  }
}

void Trim(const Path& root, int64_t most_bytes) {
  std::vector<CacheEntry> entries;
  for (const std::string_view kind : {kKernelEntries, kTuningEntries})
    ListEntries(root / kind, entries);
  std::ranges::sort(entries, std::greater(), &CacheEntry::last_use);
  for (const CacheEntry& entry : entries) {
    most_bytes -= entry.bytes;
    if (most_bytes < 0) std::remove(entry.path.c_str());
  }
}

// Listing the folders is slow, so each trim makes room for a sixteenth of the limit besides.
void MakeRoom(const Path& root, int64_t bytes, int64_t limit) {
  static std::mutex mutex;
  static std::map<Path, int64_t> room_by_root;
  const std::scoped_lock lock(mutex);
  int64_t& room = room_by_root[root];
  if (room < bytes) {
    room = std::max(limit / 16, bytes);
    Trim(root, limit - room);
  }
  room -= bytes;
}

// A kernel's source holds a model's shapes and small constants. The cache's root is the user's to
// choose and may hold other things, so only a new one is made private.
void MakePrivateFolder(const Path& folder) {
  std::error_code ignored;
  const Path root = folder.parent_path();
  std::filesystem::create_directories(root.parent_path(), ignored);
  mkdir(root.c_str(), S_IRWXU);
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && is_directory(folder, ignored))
    chmod(folder.c_str(), S_IRWXU);
}

}  // namespace

std::optional<std::string> ReadCache(std::string_view kind, std::string_view key) {
  const std::optional<Path> root = CacheRoot();
  if (!root) return std::nullopt;
  const Path path = *root / kind / Digest(key);
  try {
    const FileBytes file = FileBytes::Read(path);
    std::string_view value = file.bytes;
    if (!absl::ConsumePrefix(&value, key) || value.size() < kDigestSize ||
        value.substr(0, kDigestSize) != Digest(value.substr(kDigestSize))) {
      return std::nullopt;
    }
    MarkAsUsed(path);
    return std::string(value.substr(kDigestSize));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void WriteCache(std::string_view kind, std::string_view key, std::string_view value) {
  const std::optional<Path> root = CacheRoot();
  const std::string entry = absl::StrCat(key, Digest(value), value);
  const int64_t bytes = RoundUp(std::ssize(entry), kBlockBytes);
  const int64_t limit = CacheLimit();
  if (!root || bytes > limit) return;
  MakeRoom(*root, bytes, limit);
  const Path path = *root / kind / Digest(key);
  MakePrivateFolder(path.parent_path());
  try {
    PendingFile file(path, Readers::OwnerOnly(), PendingFile::Durability::kCached);
    file.Append(entry);
    file.Commit();
    MarkAsUsed(path);
  } catch (const Error&) {
    return;
  }
}

}  // namespace opf
