// The epilogue of a box whose sums a thread holds in registers.
#pragma once

#include "codegen/conv/persistent/form.h"

namespace opf {

// A planar output whose part in a tile is collected in shared memory, so that it can be stored in
// long runs. Each element lies as far into 16 bytes there as in the output.
struct CollectedTile {
  int sink = -1;
  Box extents = {}, strides = {};
  int64_t box_stride = 0;  // Along the channels. It spreads the threads of a quad over the banks.
  int first_run_axis = 3;  // A run takes all of the tile along the axes from this one on.
  int64_t alignment = 1;   // Of the first element of every row of every tile.
  int64_t word = 1;        // The same of every run, up to a sector.
  int64_t width = 0, bytes = 0;  // Of an element, and of all.

  int64_t longest_run() const { return Product(std::span(extents).subspan(first_run_axis)); }
  // The room on each side of a run, for the rest of its sector.
  int64_t margin() const { return kSectorBytes / width - word; }
  int64_t runs() const { return Volume(extents) / longest_run(); }
};

// The program reads the array `sums`, and has effects only where `exists` holds. Part j of output
// i's total goes to `total<i>[held][j]`. The collected output begins `lead` alignments into its
// buffer.
ScalarProgram ScalarizeHeldBox(const Region& region, const ConvEpilogue& epilogue,
                               const CellForm& form, const CollectedTile& collected);

}  // namespace opf
