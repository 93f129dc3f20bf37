#include "passes/switches.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "frontend/model/source_model.h"
#include "support/error.h"
#include "support/nearest_name.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

// Brackets and question marks are common in names, so only the star is special.
bool MatchesPattern(std::string_view name, std::string_view pattern) {
  const std::vector<std::string_view> pieces = absl::StrSplit(pattern, '*');
  if (pieces.size() == 1) return name == pattern;
  if (!name.starts_with(pieces.front())) return false;
  name.remove_prefix(pieces.front().size());
  for (const std::string_view piece : std::span(pieces).subspan(1, pieces.size() - 2)) {
    const size_t found = name.find(piece);
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + piece.size());
  }
  return name.ends_with(pieces.back());
}

}  // namespace

bool NodeNames::Includes(const Origin& node) const {
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return MatchesPattern(node.name, pattern); });
}

bool NodeNames::IncludesAny(const Origins& nodes) const {
  return !patterns.empty() &&
         std::ranges::any_of(nodes, [&](const auto& node) { return Includes(*node); });
}

std::string Suggestion(const std::string& typed, const std::vector<std::string>& names,
                       std::string_view otherwise) {
  const std::optional<std::string> nearest = spelling::NearestName(typed, names);
  return nearest ? absl::StrCat("; did you mean ", Quoted(*nearest), "?") : std::string(otherwise);
}

void CheckNodeNames(const NodeNames& names, const Origins& nodes, std::string_view flag) {
  if (names.patterns.empty()) return;
  const std::vector<std::string> known = NamesWithSubgraphs(nodes);
  for (const std::string& pattern : names.patterns) {
    const auto matches = [&](const std::string& name) { return MatchesPattern(name, pattern); };
    if (std::ranges::any_of(known, matches)) continue;
    throw InvalidInput(
        flag, ": the model has no node ", Quoted(pattern),
        Suggestion(pattern, known, "; " + SpellCommand("explain", "--all") + " names them"));
  }
}

void CheckNodeNames(const Switches& switches, const Origins& nodes) {
  CheckNodeNames(switches.isolated, nodes, "isolate");
  CheckNodeNames(switches.in_fp32, nodes, "keep-fp32");
}

void CheckRuleNames(const Switches& switches, const std::set<std::string>& offered_rules) {
  using namespace step;
  std::vector<std::string> known(offered_rules.begin(), offered_rules.end());
  for (const std::string_view name :
       {kFuseRule, kAttention, kChannelsLast, kConvolveTwice, kHoistTotals, kJoinMatMuls,
        kJoinSections, kMergeDuplicates, kNormInGemm, kNormIntoWeights, kPadHeads,
        kPairGatedMatMuls, kPersistentRecurrence, kRangeInEpilogue, kRangeInQuantizer, kReadInPlace,
        kStackBranches, kStoreIntoPlace}) {
    known.emplace_back(name);
  }
  for (const std::string& rule : switches.disabled_rules) {
    if (std::ranges::count(known, rule) > 0) continue;
    throw InvalidInput(
        "disable-rule: there is no rule ", Quoted(rule),
        Suggestion(rule, known, "; " + SpellCommand("explain") + " names those that apply"));
  }
}

}  // namespace opf
