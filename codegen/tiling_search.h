// What the emitters' searches for tilings, and their cost models, have in common.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "ir/sizes/dim.h"

namespace opf {

inline double Real(int64_t count) { return static_cast<double>(count); }

// The size of as few equal parts as `most` allows, in whole grains.
inline int64_t EvenPart(int64_t size, int64_t most, int64_t grain = 1) {
  return RoundUp(CeilDiv(size, CeilDiv(size, most)), grain);
}

// Up to `most` of them, by their predicted times.
template <class Kind, class Tiling>
std::vector<Tiling> FastestFirst(const std::map<Kind, Tiling>& of_kinds, size_t most = SIZE_MAX) {
  std::vector<Tiling> tilings;
  tilings.reserve(of_kinds.size());
  for (const auto& [kind, tiling] : of_kinds) tilings.push_back(tiling);
  std::ranges::stable_sort(tilings, {}, &Tiling::time_us);
  tilings.resize(std::min(tilings.size(), most));
  return tilings;
}

}  // namespace opf
