// An attention kernel is one of three hand-written main loops, given where each head lies, each
// row's range of keys, and the logits.
#pragma once

#include <vector>

#include "codegen/attention/schedule.h"

namespace opf {

std::vector<KernelCall> EmitAttention(const Region& region, const AttentionSchedule& attention,
                                      const PassOptions& options);

}  // namespace opf
