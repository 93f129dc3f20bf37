// The indexing kernels on the host: one thread runs each phase for its whole block. It follows
// cuda_shim.cuh, so their loads and stores are checked.
#pragma once

#define __popc __builtin_popcount
#pragma push_macro("__shared__")
#undef __shared__
#define __shared__ static
#include "indexing/non_zero.cuh"
#include "indexing/roi_align.cuh"
#include "indexing/scatter.cuh"
#include "indexing/suppress.cuh"
#include "indexing/top_k.cuh"
#pragma pop_macro("__shared__")

// Backwards, so that a phase which counts on its order fails.
template <class Work>
void InParallel(int count, Work work) {
  for (int i = count; i-- > 0;) work(i);
}
