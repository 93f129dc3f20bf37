// A Loop, a Scan or an If as Loop nodes, whose bodies are compiled once.
#pragma once

#include <functional>
#include <optional>

#include "frontend/flow/flow.h"

namespace opf {

// Whether a plan gains by `trips` more copies of `body`. They run a few microseconds sooner each,
// and planning them takes far longer.
bool IsWorthUnrolling(const FlowNode& node, const pb::GraphProto& body, int64_t trips);

// These give the node's outputs, or nothing if the body needs to be unrolled: its state changes its
// type, holds a sequence, or decides a size or a branch.
// `limit` is an i64 scalar, and `condition` has one element.
std::optional<Items> KeepLoop(const FlowNode& node, Value* limit, Value* condition,
                              const Items& state);
// `slices` gives an iteration's scanned inputs. The outputs are stacked on their first axes.
std::optional<Items> KeepScan(const FlowNode& node, int64_t length, const Items& state,
                              const std::function<Items(Expr iteration)>& slices);
// Each branch of an If is a loop of one iteration or none. Both must give the same types.
std::optional<Items> KeepBranches(const FlowNode& node, Value* condition);

}  // namespace opf
