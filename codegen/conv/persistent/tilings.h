// The tiles that are worth trying for the persistent convolution kernel.
#pragma once

#include <string>
#include <vector>

#include "codegen/conv/persistent/held_box.h"

namespace opf {

struct PersistentTiling : PatchTile {
  CellForm form;
  int64_t workers = 1;  // In a block.
  int64_t blocks = 0;
  int64_t strip = 1;  // The tiles of an image that a worker takes in a row, and has one total of.
  CollectedTile collected;
  bool holds_next_patch = false;  // In registers, while it computes a tile.
  int64_t joined_tiles = 1;       // Those in a row whose collected runs follow each other.
  int64_t patch_units = 0, worker_units = 0;  // Of 16 bytes.
  int64_t shared_bytes = 0;
  int64_t spare_registers = 0;
  double time_us = 0;

  int64_t units() const { return Volume(bricks) * form.parts * form.passes; }
  // One in each turn, if two groups take turns.
  int64_t gather_calls() const { return form.holds_weights ? units() / 2 : 1; }
  // Those that a ring gathers before a strip's first tile.
  int64_t lead_rows() const { return is_ring ? form.layout().axes[1].halo : 0; }
  bool staggers() const { return workers == 1 && groups == units() && collected.sink < 0; }
  int64_t image_tiles() const { return tiles[1] * tiles[2] * tiles[3]; }
  int64_t image_strips() const { return CeilDiv(image_tiles(), strip); }
  std::string ToString() const;
};

// The output that a tile would collect, if there is one.
CollectedTile CollectTile(const ConvProblem& problem, const PersistentTiling& tiling);

// The fastest by the model come first. None if the weights do not fit, or the epilogue.
std::vector<PersistentTiling> ChoosePersistentTilings(const Region& region, const ConvShape& conv,
                                                      const ConvProblem& problem,
                                                      const PassOptions& options);

}  // namespace opf
