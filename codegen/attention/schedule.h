// What the attention emitter takes. The body of such a fusion has one fixed form, which the
// evaluator can run, and marks say what its nodes are.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "ir/sizes/index_map.h"
#include "passes/fusion/region.h"
#include "codegen/scalar/scalar_program.h"

namespace opf {

inline constexpr int64_t kMaxHeadSize = 256;

// kernels/attention/problem.cuh says what these mean.
enum class Zeroes { kNone, kBlindRows, kNaNRows };

// The texts of the nodes that give these values.
namespace attention_mark {
inline constexpr std::string_view kScores = "scores";  // [heads, queries, keys]
inline constexpr std::string_view kLogits = "logits";
inline constexpr std::string_view kSums = "weighted values";
// A row's span of keys, at each of its logits.
inline constexpr std::array<std::string_view, 4> kSpan = {"first key", "end", "is plain",
                                                          "is trusted"};
inline constexpr std::array<std::string_view, 3> kZeroes = {"", "blind rows", "NaN rows"};
}  // namespace attention_mark

inline bool IsAttention(const Node& node) {
  return node.op == Op::kMatMul && node.attributes.text == attention_mark::kScores;
}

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

struct AttentionSchedule {
  int64_t heads = 0;
  HeadTensor queries, keys, values, result;
  DType dtype = DType::kF32;
  double scale = 1;
  Zeroes zeroes = Zeroes::kNone;
  Value* scores = nullptr;
  const Value* logits = nullptr;  // Null if they are the scaled scores.
  std::array<const Value*, 4> span{};
};

AttentionSchedule ScheduleAttention(const Region& region);

// The bodies of the three functions of kernels/attention/problem.cuh.
ScalarProgram ScalarizeStarts(const AttentionSchedule& schedule);
ScalarProgram ScalarizeSpan(const Region& region, const AttentionSchedule& schedule);
// With an even number of keys the two are `2 * pair` and the next. Throws a Refusal.
ScalarProgram ScalarizeLogits(const Region& region, const AttentionSchedule& schedule);

}  // namespace opf
