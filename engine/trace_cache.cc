#include "engine/trace_cache.h"

#include <algorithm>
#include <cstdlib>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "support/error.h"

namespace opf {
namespace {

bool AreTheSameViews(std::span<const TensorView> these, std::span<const TensorView> those) {
  return std::ranges::equal(these, those, [](const TensorView& a, const TensorView& b) {
    return a.data == b.data && a.sizes == b.sizes && a.dtype == b.dtype &&
           a.on_device == b.on_device && a.name == b.name;
  });
}

size_t HashOfShapes(std::span<const TensorView> views) {
  size_t hash = 0;
  for (const TensorView& view : views) hash = absl::HashOf(hash, view.sizes);
  return hash;
}

void AddBytes(MemoryBytes& total, MemoryBytes bytes, int64_t times = 1) {
  total.host += times * bytes.host;
  total.device += times * bytes.device;
}

}  // namespace

MemoryBytes TraceCache::LimitsOfEnvironment() {
  const char* text = std::getenv("OPFUSE_PLANS_MB");
  uint32_t megabytes = 2048;
  if (text != nullptr && *text != '\0' && !absl::SimpleAtoi(text, &megabytes))
    throw InvalidInput("OPFUSE_PLANS_MB is ", Quoted(text), ", not a whole number of megabytes");
  return {.host = int64_t{megabytes} << 20, .device = int64_t{megabytes} << 16};
}

void TraceCache::MarkAsUsed(Trace& trace) {
  trace.last_use = ++uses_;
  latest_ = &trace;
}

Trace* TraceCache::FindStartingWith(const std::string& key) {
  const auto found = traces_.lower_bound(key);
  return found != traces_.end() && found->first.starts_with(key) ? &found->second : nullptr;
}

Trace* TraceCache::FindByLastCall(std::span<const TensorView> inputs,
                                  std::span<const TensorView> outputs) {
  const auto found = by_call_.find(HashOfShapes(inputs));
  if (found == by_call_.end()) return nullptr;
  const CallInPlace& call = *found->second->last_call;
  const bool is_same =
      AreTheSameViews(call.inputs, inputs) && AreTheSameViews(call.outputs, outputs);
  return is_same ? found->second : nullptr;
}

void TraceCache::SetLastCall(Trace& trace, CallInPlace call) {
  const size_t hash = HashOfShapes(call.inputs);
  trace.last_call = std::move(call);
  by_call_[hash] = &trace;
}

Trace& TraceCache::Add(Trace trace, const Footprint& footprint) {
  absl::flat_hash_set<const void*> seen;
  for (const auto& [identity, bytes] : footprint) {
    if (!seen.insert(identity).second) continue;
    trace.blocks.push_back(identity);
    SharedBlock& block = blocks_.try_emplace(identity, SharedBlock{bytes}).first->second;
    if (block.holders++ == 0) AddBytes(total_, bytes);
  }
  const std::string key = trace.key;
  Trace& added = traces_.emplace(key, std::move(trace)).first->second;
  MarkAsUsed(added);
  return added;
}

MemoryBytes TraceCache::BytesOf(std::span<Trace* const> traces) const {
  absl::flat_hash_set<const void*> seen;
  MemoryBytes bytes;
  for (const Trace* trace : traces) {
    for (const void* identity : trace->blocks) {
      if (seen.insert(identity).second) AddBytes(bytes, blocks_.at(identity).bytes);
    }
  }
  return bytes;
}

Trace TraceCache::Take(Trace& trace) {
  for (const void* identity : trace.blocks) {
    SharedBlock& block = blocks_.at(identity);
    if (--block.holders > 0) continue;
    AddBytes(total_, block.bytes, -1);
    blocks_.erase(identity);
  }
  absl::erase_if(by_call_, [&](const auto& entry) { return entry.second == &trace; });
  return std::move(traces_.extract(trace.key).mapped());
}

std::vector<Trace> TraceCache::TakeExcess() {
  if (traces_.size() <= kAlwaysKept) return {};
  std::vector<Trace*> kept;
  kept.reserve(traces_.size());
  for (auto& [key, trace] : traces_) kept.push_back(&trace);
  std::ranges::sort(kept, std::greater<>(), &Trace::last_use);
  MemoryBytes most = BytesOf(std::span(kept).first(kAlwaysKept));
  AddBytes(most, limits_);
  std::vector<Trace> excess;
  for (; total_.host > most.host || total_.device > most.device; kept.pop_back())
    excess.push_back(Take(*kept.back()));
  return excess;
}

}  // namespace opf
