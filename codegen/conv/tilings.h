// The tiles that are worth trying for a convolution, and all the sizes that follow from one.
#pragma once

#include <string>
#include <vector>

#include "codegen/conv/epilogue.h"

namespace opf {

// One block of threads gathers a patch, multiplies, and runs the epilogue. Several blocks share a
// multiprocessor, so that these steps overlap. Arrays of four run over images, depth, height,
// width.
struct ConvTiling {
  bool wgmma = true;
  int64_t columns = 0;  // Output channels.
  // One instruction takes a brick of 64 cells.
  enum class Brick {
    kSquare,   // 8 rows of 8.
    kRow,      // Part of one row.
    kWrapped,  // It goes on into the next row, and wastes the places of the halo between them.
  };
  Brick brick = Brick::kSquare;
  Box bricks = {1, 1, 1, 1};
  // Groups of four warps share out the bricks along one axis.
  int64_t groups = 1;
  int shared_axis = 0;
  // A tile has one phase of each of the first spatial axes, and all phases of the others.
  int single_phase_axes = 0;

  // The rest follows from the above.
  int64_t passes = 1, phases = 1;  // The tiles that share their cells, and the phases in each.
  Box cells = {}, outputs = {};    // In a tile.
  Box tiles = {};
  int64_t column_tiles = 1;

  int64_t run = 1, run_bundles = 1;  // The neighbouring places and bundles that a thread gathers.
  int64_t lead = 0;                  // Unused places in front of each row, which align the runs.
  Box patch = {};
  int64_t round_blocks = 1;  // The blocks of channels that the patch holds.
  int64_t bundle_units = 0, part_units = 0, zero_units = 0;  // Of 16 bytes.
  int64_t gathered = 0;                                      // Runs in a round.
  int64_t gather_calls = 0, runs_per_call = 0;  // The loads of one call are in flight together.
  int64_t steps = 0, stages = 0;  // Of weights: in the longest pass, and held at once.
  bool promotes = false;          // Sums move to ordinary registers now and then.

  Box repeats = {1, 1, 1, 1};           // A thread's windows along channels, depth, height, width.
  std::array<int64_t, 5> strides = {};  // Of the sums in shared memory: images, channels, space.
  int64_t rows = 0, items = 0;          // The threads' boxes along the channels, and in space.
  int64_t item_threads = 0;
  Collected collected;
  int64_t staged_floats = 0;  // The collected runs lie behind them.

  int64_t shared_bytes = 0, resident_blocks = 0;
  double time_us = 0;

  int64_t threads() const { return 128 * groups; }
  Box brick_cells() const { return brick == Brick::kSquare ? Box{1, 1, 8, 8} : Box{1, 1, 1, 64}; }
  int64_t brick_pitch() const { return brick == Brick::kSquare ? patch[3] : 8; }
  int64_t blocks(const PatchLayout& layout) const {
    return Volume(tiles) * column_tiles * layout.groups * passes;
  }
  std::string ToString() const;
};

struct ConvProblem {
  PatchLayout layout;
  ConvEpilogue epilogue;
  bool loads_channels_last = false;
  int64_t loaded_bytes = 2;  // For each element of the input.
  int image_input = -1;      // The region's, if one has the image's size.
  int64_t stored_bytes = 0;  // In all.
};

// The largest output that is stored along its rows, and how its part in a tile divides into runs.
Collected RunsOf(const ConvProblem& problem, const ConvTiling& tiling);
// The sectors that one tile stores only a part of.
double PartialSectors(const ConvProblem& problem, const ConvTiling& tiling);
double PredictUs(const ConvProblem& problem, const ConvTiling& tiling,
                 const DeviceDescription& device);

// The fastest by a model of one multiprocessor come first. None if no tile fits.
std::vector<ConvTiling> ChooseConvTilings(const ConvProblem& problem, const PassOptions& options);

}  // namespace opf
