#include "runtime/launch_order.h"

#include <algorithm>
#include <bitset>

namespace opf {
namespace {

// Launches that lie this far apart keep their order.
constexpr size_t kReach = 32;

bool Meet(const std::vector<MemoryUse::Range>& a, const std::vector<MemoryUse::Range>& b) {
  return std::ranges::find_first_of(a, b, &MemoryUse::Range::Overlaps) != a.end();
}

bool Conflict(const MemoryUse& a, const MemoryUse& b) {
  return a.runs_alone || b.runs_alone || Meet(a.writes, b.reads) || Meet(a.writes, b.writes) ||
         Meet(a.reads, b.writes);
}

struct Order {
  std::vector<std::vector<size_t>> waits;
  // Bit d says that the launch d places earlier is over when this one is.
  std::vector<std::bitset<2 * kReach>> over;
};

Order OrderOf(const std::vector<MemoryUse>& launches) {
  Order order;
  auto& [waits, over] = order;
  waits.resize(launches.size());
  over.resize(launches.size(), 1);
  for (size_t i = 0; i < launches.size(); ++i) {
    for (size_t distance = 1; distance <= std::min(i, 2 * kReach - 1); ++distance) {
      if (over[i][distance] ||
          (distance < kReach && !Conflict(launches[i - distance], launches[i])))
        continue;
      waits[i].push_back(i - distance);
      over[i] |= over[i - distance] << distance;
    }
  }
  return order;
}

}  // namespace

MemoryUse::Range MemoryUse::Range::Of(const Buffer& buffer, intptr_t begin) {
  const auto [width, pitch] = buffer.spacing.value_or(RowSpacing{0, 0});
  const int64_t element = ByteWidth(buffer.dtype);
  return {begin, begin + buffer.bytes, width * element, pitch * element};
}

bool MemoryUse::Range::Overlaps(Range other) const {
  if (begin >= other.end || other.begin >= end) return false;
  if (pitch == 0 || pitch != other.pitch) return true;
  const int64_t further = ((other.begin - begin) % pitch + pitch) % pitch;
  return further < width || further + other.width > pitch;
}

bool RunsAlone(const Launch& launch, const Rates& rates) {
  return IsLibrary(launch.emitter) || launch.cost.time_us > rates.short_launch_us;
}

std::vector<size_t> FindLastParallel(const std::vector<MemoryUse>& launches) {
  const Order order = OrderOf(launches);
  std::vector<size_t> last(launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    for (size_t distance = 0; distance <= std::min(i, kReach - 1); ++distance) {
      if (distance == 0 || !order.over[i][distance]) last[i - distance] = i;
    }
  }
  return last;
}

std::vector<std::vector<size_t>> FindWaits(const std::vector<MemoryUse>& launches) {
  return OrderOf(launches).waits;
}

std::vector<std::vector<size_t>> ChooseWaits(const std::vector<MemoryUse>& launches,
                                             const Rates& rates) {
  std::vector<std::vector<size_t>> waits = FindWaits(launches);
  std::vector<double> ends;
  double in_line_us = 0;
  for (const std::vector<size_t>& own : waits) {
    double start = 0;
    for (const size_t earlier : own) start = std::max(start, ends[earlier]);
    const double time_us = launches[ends.size()].time_us;
    ends.push_back(start + time_us + (own.size() > 1 ? rates.join_us : 0));
    in_line_us += time_us;
  }
  if (ends.empty() || std::ranges::max(ends) + rates.branching_us < in_line_us) return waits;
  for (size_t i = 1; i < waits.size(); ++i) waits[i] = {i - 1};
  return waits;
}

}  // namespace opf
