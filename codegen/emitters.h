// The emitters. Each has a folder with its rules, legality, cost, tilings and source.
#pragma once

#include <vector>

#include "passes/fusion/emitter.h"

namespace opf {

// In the order in which they are asked.
Emitters AllEmitters();

const EarlyEmitter& TheAttentionEmitter();
const EarlyEmitter& TheConvEmitter();
const Emitter& TheMatVecEmitter();
const Emitter& TheGemmEmitter();
const Emitter& TheCublasLtEmitter();
const Emitter& TheCudnnEmitter();
const Emitter& TheScanEmitter();
const Emitter& TheIndexingEmitter();
const Emitter& TheRowEmitter();
const Emitter& TheLoopEmitter();

template <class Schedule>
OrRefusal<Cost> CostOf(const OrRefusal<Schedule>& schedule) {
  return schedule ? OrRefusal<Cost>(schedule->cost) : schedule.refusal();
}

inline std::vector<Call> AsCalls(const std::vector<KernelCall>& kernels) {
  return {kernels.begin(), kernels.end()};
}

}  // namespace opf
