// A count is a size that data decides and that has a bound, as that of NonZero's result. It may be
// 0 or 1.
#pragma once

#include <algorithm>
#include <set>
#include <string>

#include "ir/sizes/dim.h"

namespace opf {

// The first characters of the names of counts, and of other sizes that are read from data.
inline constexpr char kCountMark = '#';
inline constexpr char kReadSizeMark = '@';

inline bool IsCount(const std::string& name) { return name.starts_with(kCountMark); }

inline bool HasCounts(const Dim& dim) {
  std::set<std::string> names;
  dim.CollectSymbols(names);
  return std::ranges::any_of(names, IsCount);
}

}  // namespace opf
