#include "runtime/disk_cache.h"

#include <cstdlib>

#include "absl/strings/strip.h"
#include "ir/error.h"
#include "ir/files.h"

namespace opf {
namespace {

std::string Digest(std::string_view bytes) {
  return absl::StrCat(absl::Hex(std::hash<std::string_view>()(bytes), absl::kZeroPad16));
}

std::optional<Path> EntryPath(std::string_view kind, std::string_view key) {
  for (const auto& [variable, below] : {std::pair("OPFUSE_CACHE_DIR", ""),
                                        {"XDG_CACHE_HOME", "opfuse"},
                                        {"HOME", ".cache/opfuse"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return Path(root) / below / kind / Digest(key);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> ReadCache(std::string_view kind, std::string_view key) {
  const std::optional<Path> path = EntryPath(kind, key);
  if (!path) return std::nullopt;
  try {
    const MappedFile file = MappedFile::Open(*path);
    std::string_view value = file.bytes;
    const size_t digest_size = Digest("").size();
    if (!absl::ConsumePrefix(&value, key) || value.size() < digest_size ||
        value.substr(0, digest_size) != Digest(value.substr(digest_size))) {
      return std::nullopt;
    }
    return std::string(value.substr(digest_size));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void WriteCache(std::string_view kind, std::string_view key, std::string_view value) {
  const std::optional<Path> path = EntryPath(kind, key);
  if (!path) return;
  std::error_code ignored;
  std::filesystem::create_directories(path->parent_path(), ignored);
  try {
    WriteFile(*path, absl::StrCat(key, Digest(value), value));
  } catch (const Error&) {
    return;
  }
}

}  // namespace opf
