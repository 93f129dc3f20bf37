#include "runtime/memory_plan.h"

#include <algorithm>

#include "runtime/launch_order.h"

namespace opf {
namespace {

constexpr int64_t kAlignment = 256;

struct Temporary {
  int buffer;
  int64_t bytes;
  int64_t first = INT64_MAX, last = 0;  // The steps that use it.
  int64_t offset = 0;
};

// For each launch, how many places later the last one lies that will run beside it, if no two
// buffers share memory.
Ints ParallelSpans(const Plan& plan, const Segment& segment, const Rates& rates) {
  constexpr int64_t kBufferDistance = int64_t{1} << 40;
  const auto range = [&](int buffer) {
    const auto [whole, offset] = plan.PlaceOf(buffer);
    return MemoryUse::Range::Of(plan.buffers[buffer], whole * kBufferDistance + offset);
  };
  std::vector<MemoryUse> uses;
  for (const Launch& launch : segment.launches) {
    MemoryUse& use = uses.emplace_back(
        MemoryUse{.runs_alone = RunsAlone(launch, rates), .time_us = launch.cost.time_us});
    std::ranges::transform(launch.inputs, std::back_inserter(use.reads), range);
    std::ranges::transform(launch.outputs, std::back_inserter(use.writes), range);
  }
  Ints spans(uses.size());
  if (ChooseWaits(uses, rates) != FindWaits(uses)) return spans;
  const std::vector<size_t> last = FindLastParallel(uses);
  for (size_t i = 0; i < spans.size(); ++i) spans[i] = static_cast<int64_t>(last[i] - i);
  return spans;
}

std::vector<Temporary> TemporariesOf(const Plan& plan, const Rates& rates) {
  std::vector<Temporary> all;
  all.reserve(plan.buffers.size());
  for (int i = 0; i < std::ssize(plan.buffers); ++i)
    all.push_back({i, RoundUp(std::max<int64_t>(plan.buffers[i].bytes, 1), kAlignment)});
  int64_t time = 0;
  const auto use = [&](const auto& step, int64_t span = 0) {
    for (const std::vector<int>* buffers : {&step.inputs, &step.outputs}) {
      for (const int buffer : *buffers) {
        Temporary& whole = all[plan.PlaceOf(buffer).whole];
        whole.first = std::min(whole.first, time);
        whole.last = std::max(whole.last, time + span);
      }
    }
    ++time;
  };
  Ints loop_starts;
  const auto cross = [&](const LoopEdge& edge) {
    if (!edge.is_end()) {
      loop_starts.push_back(time);
      return use(edge);
    }
    // The next iteration reads again what was there at the start.
    for (Temporary& own : all) {
      if (own.first <= loop_starts.back() && own.last >= loop_starts.back()) own.last = time;
    }
    loop_starts.pop_back();
    use(edge);
  };
  for (const Step& step : plan.steps) {
    if (const auto* edge = std::get_if<LoopEdge>(&step)) cross(*edge);
    if (const auto* segment = std::get_if<Segment>(&step)) {
      const Ints spans = ParallelSpans(plan, *segment, rates);
      for (size_t i = 0; i < spans.size(); ++i) use(segment->launches[i], spans[i]);
    }
  }
  std::erase_if(all, [&](const Temporary& own) {
    return plan.buffers[own.buffer].kind != Buffer::Kind::kTemporary || own.first > own.last;
  });
  return all;
}

int64_t MostAlive(const std::vector<Temporary>& temporaries) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const Temporary& own : temporaries)
    changes.insert(changes.end(), {{own.first, own.bytes}, {own.last + 1, -own.bytes}});
  std::ranges::sort(changes);
  int64_t alive = 0;
  int64_t most = 0;
  for (const auto& [time, bytes] : changes) most = std::max(most, alive = CheckedAdd(alive, bytes));
  return most;
}

// Gives each in turn the lowest offset that is free for its lifetime. Returns the bytes of all.
int64_t Pack(std::vector<Temporary>& temporaries) {
  int64_t bytes = 0;
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (auto next = temporaries.begin(); next != temporaries.end(); ++next) {
    taken.clear();
    for (const Temporary& other : std::span(temporaries.begin(), next)) {
      if (other.first <= next->last && next->first <= other.last)
        taken.emplace_back(other.offset, other.offset + other.bytes);
    }
    std::ranges::sort(taken);
    next->offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin - next->offset >= next->bytes) break;
      next->offset = std::max(next->offset, end);
    }
    bytes = std::max(bytes, CheckedAdd(next->offset, next->bytes));
  }
  return bytes;
}

}  // namespace

MemoryPlan PlanMemory(const Plan& plan, const Rates& rates) {
  std::vector<Temporary> temporaries = TemporariesOf(plan, rates);
  MemoryPlan memory{.offsets = Ints(plan.buffers.size()),
                    .bytes = INT64_MAX,
                    .most_alive_bytes = MostAlive(temporaries)};
  std::ranges::stable_sort(temporaries, std::greater<>(), &Temporary::bytes);
  // Whichever ends highest chooses first the next time. An attempt takes time with the square.
  const int64_t attempts = std::clamp<int64_t>(8192 / (std::ssize(temporaries) + 1), 1, 64);
  for (int64_t attempt = 0; attempt < attempts; ++attempt) {
    if (const int64_t bytes = Pack(temporaries); bytes < memory.bytes) {
      memory.bytes = bytes;
      for (const Temporary& own : temporaries) memory.offsets[own.buffer] = own.offset;
    }
    if (memory.bytes - memory.most_alive_bytes <= memory.bytes / 50) break;
    const auto highest = std::ranges::max_element(
        temporaries, {}, [](const Temporary& own) { return own.offset + own.bytes; });
    std::rotate(temporaries.begin(), highest, highest + 1);
  }
  return memory;
}

}  // namespace opf
