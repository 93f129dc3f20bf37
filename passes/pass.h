// Passes, what they record, and their driver.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "passes/options.h"

namespace opf {

struct Remark {
  enum class Kind {
    kRewritten,
    kDeclined,  // A rule's pattern matched, and its guard did not hold.
    kRefused,   // Two neighbours stay in different kernels.
    kFused,     // Neighbours become one kernel.
  };
  Kind kind;
  std::string rule;
  Origins origins;
  std::string reason;
  std::string advice;  // What a user can do about a refusal.
  int decision = 0;    // Counts from 1 the rewrites and fusions that the plan could do without.
};

struct PassContext {
  PassOptions options;
  std::vector<Remark> remarks;
  int decisions = 0;
  std::set<std::string> offered_rules;

  // Which switch forbids the next decision, or nothing.
  std::string SwitchedOff(std::string_view rule, const Origins& origins) const;
  // Whether the switches allow a decision. It is recorded either way.
  bool Decide(std::string_view rule, Origins origins);
};

struct Pass {
  std::string name;
  std::function<void(Graph&, PassContext&)> run;
};

using PassObserver = std::function<void(const std::string& pass, const Graph&)>;

// Verifies the graph after each pass, so that an error names the one that broke it. Without
// tuning, it does so only after the last.
void RunPasses(const std::vector<Pass>& passes, Graph& graph, PassContext& context,
               const PassObserver& observer = {});

}  // namespace opf
