// A matmul's columns may be cut into sections that go different ways, as rotated queries and keys
// and plain values do. Joining them again makes one result, which the matmul's kernel can store.
#pragma once

#include "passes/pass.h"

namespace opf {

// The Concat that joins them has Role::kColumnSections.
void JoinSections(Graph& graph, PassContext& context);

}  // namespace opf
