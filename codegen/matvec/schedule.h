// A group of threads computes a few elements of the result, and with them all that they need: their
// dot products, and any work on the input, such as a norm. Each group repeats that work, which
// takes less time than another kernel would.
#pragma once

#include <vector>

#include "codegen/scalar/scalarize.h"
#include "ir/plan/plan.h"
#include "passes/fusion/slice_update.h"
#include "passes/options.h"

namespace opf {

bool SuitsMatVec(int64_t rows, int64_t columns, int64_t k, DType weights,
                 const DeviceDescription& device);

// Columns of the result that one program computes.
struct MatVecSection {
  int64_t first = 0, width = 0;
  // If set, two elements that lie this far apart need the same dot products, as in a rotary
  // embedding, and go to one group.
  int64_t pair_distance = 0;
  int64_t dots = 1;  // For one element or pair, in one row.

  int64_t units() const { return pair_distance > 0 ? width / 2 : width; }
};

// An output that gets a run of the columns.
struct MatVecPart {
  size_t output;
  int64_t first, width;
  std::optional<SliceUpdate> slice;  // If they replace one slice of an input.
};

struct MatVecSchedule {
  const Node* matvec;
  int64_t rows, columns, k;  // Of the result, which may have fewer columns than the matmul.
  // Among the outputs. The first group stores the others, which are of the input's size, such as a
  // residual sum before a norm.
  std::vector<size_t> results, others;
  std::vector<MatVecPart> parts;
  std::vector<MatVecSection> sections;
  Cost cost;
};

OrRefusal<MatVecSchedule> ScheduleMatVec(const Region& region, const Node& matvec,
                                         const DeviceDescription& device);

// Stores `units` neighbouring elements or pairs of every row. The program reads the variables
// `group`, `has_group`, `is_first_group` and `lane`.
void ScalarizeGroup(const Region& region, const MatVecSchedule& schedule,
                    const MatVecSection& section, int64_t units,
                    std::function<std::vector<Column>(int64_t length)> columns,
                    ScalarProgram& program);

std::vector<KernelCall> EmitMatVec(const Region& region, const MatVecSchedule& schedule,
                                   const PassOptions& options);

}  // namespace opf
