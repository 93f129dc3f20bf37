#include "diagnostics/compare/bisect.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "diagnostics/compile_log.h"
#include "support/progress.h"

namespace opf {
namespace {

using Trial = std::function<bool(const Options&)>;
using Settings = std::vector<std::pair<std::string, std::string>>;

// The least count of decisions that fails, given that `failing` does.
int FirstFailingCount(const Trial& fails, Options options, int failing) {
  Progress progress(options.progress, "bisecting", std::bit_width(static_cast<unsigned>(failing)));
  for (int passing = -1; failing - passing > 1; progress.Advance()) {
    const int middle = passing + (failing - passing) / 2;
    options.passes.switches.most_decisions = middle;
    (fails(options) ? failing : passing) = middle;
  }
  return failing;
}

// The switches that would undo the decision and little else.
Settings SwitchesAgainst(const Remark& culprit) {
  constexpr size_t kMostTriedNodes = 4;
  if (culprit.kind != Remark::Kind::kFused) return {{"disable-rule", culprit.rule}};
  const std::vector<std::string> names = Names(culprit.origins);
  Settings switches;
  // A kernel grows at its ends.
  for (size_t i = 0; i < std::min(names.size(), kMostTriedNodes); ++i)
    switches.emplace_back("isolate", names[i % 2 == 0 ? names.size() - 1 - i / 2 : i / 2]);
  return switches;
}

std::vector<std::string> FirstThatPasses(const Trial& fails, const Options& options,
                                         const Settings& settings) {
  for (const auto& [name, value] : settings) {
    Options changed = options;
    changed.Set(name, value);
    if (!fails(changed)) return {"--" + name, value};
  }
  return {};
}

}  // namespace

Bisection Bisect(Referee& referee, const ExpectedResults* expected) {
  using enum Bisection::Cause;
  if (expected != nullptr && Mismatches(referee, referee.unfused(), expected))
    return {.cause = kExpectation};
  const Trial fails = [&](const Options& tried) { return Mismatches(referee, tried, expected); };
  Options options = referee.options();
  options.tune = false;
  CompileLog log;
  if (!fails(log.Watching(options))) return {.cause = kTuning, .workaround = {"--no-tune"}};
  Bisection found{.cause = kNoDecision};
  for (const Remark& remark : log.remarks)
    found.decisions = std::max(found.decisions, remark.decision);
  const int first = FirstFailingCount(fails, options, found.decisions);
  if (first == 0) {
    found.workaround = FirstThatPasses(fails, options, {{"products", "library"}});
    return found;
  }
  found.cause = kDecision;
  const Remark& culprit =
      found.culprit.emplace(*std::ranges::find(log.remarks, first, &Remark::decision));
  found.workaround = FirstThatPasses(fails, options, SwitchesAgainst(culprit));
  if (found.workaround.empty()) found.workaround = {"--stop-after", absl::StrCat(first - 1)};
  if (!options.reproducer.empty())
    found.reproducer = WriteReproducer(referee, culprit.origins, expected != nullptr);
  return found;
}

}  // namespace opf
