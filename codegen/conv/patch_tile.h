// A tile of a convolution's cells, the patch that it reads, and how threads share out the gather.
#pragma once

#include "codegen/conv/epilogue.h"

namespace opf {

struct ConvProblem {
  PatchLayout layout;
  ConvEpilogue epilogue;
  bool loads_channels_last = false;
  int64_t loaded_bytes = 2;    // For each element of the input.
  int image_input = -1;        // The region's, if one has the image's size.
  int64_t stored_bytes = 0;    // In all.
  int64_t epilogue_bytes = 0;  // Of the inputs with as many elements as the result.
};

// Arrays of four run over images, depth, height, width.
struct PatchTile {
  // One instruction takes a brick of 64 cells.
  enum class Brick {
    kSquare,   // 8 rows of 8.
    kRow,      // Part of one row.
    kWrapped,  // It goes on into the next row, and wastes the places of the halo between them.
  };
  Brick brick = Brick::kSquare;
  Box bricks = {1, 1, 1, 1};
  int64_t groups = 1;  // Of four warps.

  Box cells = {}, outputs = {};
  Box tiles = {};

  int64_t run = 1, run_bundles = 1;  // The neighbouring places and bundles that a thread gathers.
  int64_t lead = 0;                  // Unused places in front of each row, which align the runs.
  Box patch = {};
  bool is_ring = false;       // Of rows. A tile then adds one to those of the tile above.
  int64_t round_blocks = 1;   // The blocks of channels that the patch holds.
  int64_t bundle_units = 0;   // Of 16 bytes.
  int64_t gathered = 0;       // Runs in a round.
  int64_t runs_per_call = 0;  // The loads of one call are in flight together.

  int64_t threads() const { return 128 * groups; }
  int64_t gathered_rows() const { return is_ring ? 1 : patch[2]; }
  Box brick_cells() const { return brick == Brick::kSquare ? Box{1, 1, 8, 8} : Box{1, 1, 1, 64}; }
  int64_t brick_pitch() const { return brick == Brick::kSquare ? patch[3] : 8; }

  // Once the tile has its width in cells, and then once the patch has all its sizes.
  void SizeRows(const PatchLayout& layout, bool loads_channels_last);
  void SizeBundles(const PatchLayout& layout);
  void GatherInRuns(const PatchLayout& layout, int64_t bundles);
  // Of a chunk's first cell, in the first block.
  int64_t PlaceOf(const PatchLayout::Chunk& chunk) const;
};

}  // namespace opf
