// The fuser's first step, for an EarlyEmitter: each anchor takes the run of nodes behind it that
// leaves the least time in all. A run may be legal where its beginning is not, as with a pool.
#pragma once

#include "absl/functional/function_ref.h"
#include "passes/fusion/emitter.h"
#include "passes/pass.h"

namespace opf {

// Makes a fusion around each anchor of `emitter`.
void FuseEarly(Graph& graph, PassContext& context, const EarlyEmitter& emitter);

// For a prologue: gives `anchor` its own copies of the first few nodes in front of an operand, as
// far as `accepts` does, and returns them in order.
std::vector<const Node*> CopyPrologue(Graph& graph, Node& anchor, size_t operand,
                                      absl::FunctionRef<bool(const Value*)> accepts,
                                      const PassOptions& options);

// The longest reduction that one thread of an epilogue does alone.
inline constexpr int64_t kLongestWindowReduction = 128;
// Whether `node` reduces longer runs of neighbouring elements. Each tile then leaves a partial
// result.
bool IsPlaneReduction(const Node& node);

}  // namespace opf
