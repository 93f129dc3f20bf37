// What the attention emitter takes. The body of such a fusion has one fixed form, which the
// evaluator can run, and their roles say what its nodes are.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "codegen/scalar/scalar_program.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/options.h"
#include "passes/rewrite/attention_match.h"

namespace opf {

// A warpgroup has the registers for a small head. For a large one, blocks each take a strip of the
// values' columns, which only Hopper's 16-bit main loop does.
inline constexpr int64_t kMostOfSmallHead = 256, kMostOfLargeHead = 768;
inline constexpr int kRowsOfStrip = 128;
inline bool IsLargeHead(int64_t depth, int64_t width) {
  return std::max(depth, width) > kMostOfSmallHead;
}

inline constexpr int kVectorAttentionThreads = 256;

// A row's range of keys, at each of its logits. See KeyRange in kernels/attention/problem.cuh.
inline constexpr std::array kKeyRangeRoles = {Role::kFirstKey, Role::kEndKey, Role::kIsPlainRange,
                                              Role::kIsTrustedRange};

// A tensor as [heads, rows, columns], and where in a buffer each of its elements lies.
struct HeadTensor {
  int argument = 0;  // Among the launch's inputs, then its outputs.
  int64_t rows = 0, columns = 0;
  std::vector<IndexMap> to_buffer;
  int64_t heads_apart = 1;  // This many of the body's heads make one of the kernel's.

  // None unless rows are contiguous, evenly spaced and aligned for TMA, and the heads that are
  // skipped are equal.
  std::optional<int64_t> Pitch(int64_t heads, DType dtype) const;
  Index Start(const Index& head, ScalarProgram& program) const;
};

// An input of the logits, of the queries' type, that has a matrix of queries by keys for each head.
struct Bias {
  int argument;
  int64_t pitch;
};

struct AttentionSchedule {
  int64_t heads = 0;
  HeadTensor queries, keys, values, result;
  DType dtype = DType::kF32;
  double scale = 1;
  Zeroes zeroes = Zeroes::kNone;
  Value* scores = nullptr;
  const Value* logits = nullptr;            // Null if they are the scaled scores.
  std::array<const Value*, 4> key_range{};  // With the roles of kKeyRangeRoles.
  const Value* filled_keys = nullptr;       // If set, the keys from this number on are never read.
  std::vector<Bias> biases;                 // Those that are worth loading by TMA.
  // If set, it needs no tensor cores, and so many blocks share a head. See
  // kernels/attention/vectors.cuh.
  int vector_blocks = 0;
  Cost cost;

  bool has_large_heads() const { return IsLargeHead(keys.columns, values.columns); }
};

// Refuses all behind the weighted values but the permutations and changes of type that stores can
// make.
OrRefusal<AttentionSchedule> ScheduleAttention(const Region& region, const PassOptions& options);

// It gives the number of keys to read. No kernel writes what it reads, so it need not wait.
ScalarProgram ScalarizeFilledKeys(const Region& region, const AttentionSchedule& schedule);
// The bodies of the three functions of kernels/attention/problem.cuh.
// `staged` says how many of the biases come through shared memory.
ScalarProgram ScalarizeStarts(const Region& region, const AttentionSchedule& schedule, int staged);
ScalarProgram ScalarizeKeyRange(const Region& region, const AttentionSchedule& schedule);
// With an even number of keys the two are `2 * pair` and the next.
ScalarProgram ScalarizeLogits(const Region& region, const AttentionSchedule& schedule, int staged);

}  // namespace opf
