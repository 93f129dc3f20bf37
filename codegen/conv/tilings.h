// The tiles that are worth trying for a convolution, and all the sizes that follow from one.
#pragma once

#include <string>
#include <vector>

#include "codegen/conv/patch_tile.h"

namespace opf {

inline constexpr int64_t kConvBarrierBytes = 256;  // At the end of shared memory.

// One block of threads gathers a patch, multiplies, and runs the epilogue. Several blocks share a
// multiprocessor, so that these steps overlap.
struct ConvTiling : PatchTile {
  bool wgmma = true;
  int64_t columns = 0;  // Output channels.
  int shared_axis = 0;  // Along which the groups share out the bricks.
  // A tile has one phase of each of the first spatial axes, and all phases of the others.
  int single_phase_axes = 0;

  int64_t passes = 1, phases = 1;  // The tiles that share their cells, and the phases in each.
  int64_t column_tiles = 1;
  int64_t part_units = 0, zero_units = 0;  // Of 16 bytes.
  int64_t gather_calls = 0;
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

  int64_t blocks(const PatchLayout& layout) const {
    return Volume(tiles) * column_tiles * layout.groups * passes;
  }
  std::string ToString() const;
};

// The largest output that is stored along its rows, and how its part in a tile divides into runs.
Collected RunsOf(const ConvProblem& problem, const ConvTiling& tiling);
// The sectors that one tile stores only a part of.
double PartialSectors(const ConvProblem& problem, const ConvTiling& tiling);
double PredictUs(const ConvProblem& problem, const ConvTiling& tiling,
                 const DeviceDescription& device);

// The fastest by a model of one multiprocessor come first. None if no tile fits.
std::vector<ConvTiling> ChooseConvTilings(const ConvProblem& problem, const PassOptions& options);

// The longest of several times binds, and more so the closer the others come.
double SoftMaximum(std::initializer_list<double> bounds);

}  // namespace opf
