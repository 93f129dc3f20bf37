// The launches of the ops whose data decides where they read or write. See kernels/indexing.
#pragma once

#include "codegen/scalar/size_arguments.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"

namespace opf {

// The most elements of a type that one block sorts in its shared memory.
inline int64_t LongestSortedRun(DType dtype) { return ByteWidth(dtype) == 8 ? 2048 : 4096; }

struct IndexingKernel {
  KernelCall call;  // With no source yet.
  std::string header, body, finisher;
  double instructions = 0;  // Of all threads.
  double least_cycles = 0;  // Of its steps that wait for each other.
};

// For a region of one indexing op, which is lowered.
IndexingKernel PlanIndexingKernel(const Region& region, SizeArguments& arguments);

}  // namespace opf
