// A cache by content, in $OPFUSE_CACHE_DIR or else the user's cache folder. An entry holds its
// whole key and a checksum, so a stale or damaged one is a miss. One user's processes may share it.
// Beyond $OPFUSE_CACHE_MB, the entries that were used longest ago are removed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace opf {

// The kinds of entry, each a subfolder.
inline constexpr std::string_view kKernelEntries = "kernels";
inline constexpr std::string_view kTuningEntries = "tuning";

std::optional<std::string> ReadCache(std::string_view kind, std::string_view key);
// A cache that cannot be written is no error.
void WriteCache(std::string_view kind, std::string_view key, std::string_view value);

}  // namespace opf
