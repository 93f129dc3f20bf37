// What a user has turned off, to find or to avoid a wrong fusion.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// The rule under which a merge of two kernels is recorded.
inline constexpr std::string_view kFuseRule = "fuse";

// The steps that rewrite a graph without being a Rule. A user turns them off in the same way.
namespace step {
inline constexpr std::string_view kAttention = "attention";
inline constexpr std::string_view kChannelsLast = "channels-last";
inline constexpr std::string_view kConvolveTwice = "convolve-twice";
inline constexpr std::string_view kHoistTotals = "hoist-totals";
inline constexpr std::string_view kJoinMatMuls = "join-products";
inline constexpr std::string_view kJoinSections = "join-sections";
inline constexpr std::string_view kMergeDuplicates = "merge-duplicates";
inline constexpr std::string_view kNormInGemm = "norm-in-gemm";
inline constexpr std::string_view kNormIntoWeights = "norm-into-weights";
inline constexpr std::string_view kPadHeads = "pad-heads";
inline constexpr std::string_view kPairGatedMatMuls = "pair-gated-products";
inline constexpr std::string_view kPersistentRecurrence = "persistent-recurrence";
inline constexpr std::string_view kRangeInEpilogue = "range-in-epilogue";
inline constexpr std::string_view kRangeInQuantizer = "range-in-quantizer";
inline constexpr std::string_view kReadInPlace = "read-in-place";
inline constexpr std::string_view kStackBranches = "stack-branches";
inline constexpr std::string_view kStoreIntoPlace = "store-into-place";
}  // namespace step

// Names of ONNX nodes, in which a * stands for any text.
struct NodeNames {
  std::vector<std::string> patterns;

  bool Includes(const Origin& node) const;
  bool IncludesAny(const Origins& nodes) const;
};

struct Switches {
  std::set<std::string, std::less<>> disabled_rules, disabled_emitters;
  NodeNames isolated;  // They share no rewrite and no kernel with another node.
  NodeNames in_fp32;   // Their matmuls ignore a lower precision.
  std::optional<int64_t> most_decisions;
};

// "; did you mean 'x'?" if one of `names` is near, and else `otherwise`.
std::string Suggestion(const std::string& typed, const std::vector<std::string>& names,
                       std::string_view otherwise = {});

// These throw for a name that matches nothing. `flag` is where the user gave it.
void CheckNodeNames(const NodeNames& names, const Origins& nodes, std::string_view flag);
void CheckNodeNames(const Switches& switches, const Origins& nodes);
void CheckRuleNames(const Switches& switches, const std::set<std::string>& offered_rules);

}  // namespace opf
