// The plans that a context keeps. There is one trace for each set of input shapes and of values
// that decide shapes or branches.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "engine/staging/staged_run.h"

namespace opf {

// A run that passed every check and copied nothing.
struct CallInPlace {
  std::vector<TensorView> inputs, outputs;
  PortBuffers ports;
};

// The stages of one run. Traces that begin alike share their first stages.
struct Trace {
  std::string key;
  Stages stages;
  std::optional<std::string> bucket;  // The sizes that it serves, if it pads them.
  std::optional<CallInPlace> last_call;
  // A count, and no order of a list, so that a fork in a run finds the cache whole.
  int64_t last_use = 0;
  std::vector<const void*> blocks;  // Of its footprint.
};

class TraceCache {
 public:
  // The traces that were used last stay whatever they take, and so do the model's weights with
  // them.
  static constexpr size_t kAlwaysKept = 16;
  // $OPFUSE_PLANS_MB of host memory, and a sixteenth of that on the GPU.
  static MemoryBytes LimitsOfEnvironment();

  // The limits are for what only the older traces keep.
  explicit TraceCache(MemoryBytes limits = LimitsOfEnvironment()) : limits_(limits) {}

  size_t size() const { return traces_.size(); }
  const Trace* latest() const { return latest_; }
  void MarkAsUsed(Trace& trace);

  // Null if there is none.
  Trace* FindStartingWith(const std::string& key);
  Trace* FindByLastCall(std::span<const TensorView> inputs, std::span<const TensorView> outputs);
  void SetLastCall(Trace& trace, CallInPlace call);

  Trace& Add(Trace trace, const Footprint& footprint);
  // Takes out the traces that were used longest ago, until the rest are within the limits.
  std::vector<Trace> TakeExcess();

 private:
  struct SharedBlock {
    MemoryBytes bytes;
    int64_t holders = 0;
  };

  MemoryBytes BytesOf(std::span<Trace* const> traces) const;
  Trace Take(Trace& trace);

  MemoryBytes limits_, total_;
  std::map<std::string, Trace> traces_;
  absl::flat_hash_map<size_t, Trace*> by_call_;  // By a hash of the inputs' shapes.
  absl::flat_hash_map<const void*, SharedBlock> blocks_;
  Trace* latest_ = nullptr;
  int64_t uses_ = 0;
};

}  // namespace opf
