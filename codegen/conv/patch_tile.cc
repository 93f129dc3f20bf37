#include "codegen/conv/patch_tile.h"

namespace opf {

void PatchTile::SizeRows(const PatchLayout& layout, bool loads_channels_last) {
  const PatchAxis& width = layout.axes[2];
  // A warp loads whole lines, and 4 bytes in each thread are the most that it can store to the
  // patch without bank conflicts.
  const bool pairs =
      IsHalf(layout.dtype) && !loads_channels_last && width.input % 2 == 0 && width.stride % 2 != 0;
  run = pairs ? 2 : 1;
  lead = FloorMod(width.first_shift, run);
  patch[3] = RoundUp(lead + cells[3] + width.halo, run);
}

// Bundles lie one bank apart, for when neighbouring threads store to neighbouring bundles.
void PatchTile::SizeBundles(const PatchLayout& layout) {
  bundle_units = RoundUp(layout.bundle_planes() * Volume(patch) - 1, 8) + 1;
}

void PatchTile::GatherInRuns(const PatchLayout& layout, int64_t bundles) {
  run_bundles = bundles;
  gathered = round_blocks * layout.block_bundles / bundles * layout.axes[0].residues *
             layout.axes[1].residues * Volume(patch) / patch[2] * gathered_rows() / run;
}

int64_t PatchTile::PlaceOf(const PatchLayout::Chunk& chunk) const {
  return chunk.bundle * bundle_units + chunk.plane * Volume(patch) +
         (chunk.shift[0] * patch[2] + chunk.shift[1]) * patch[3] + chunk.shift[2] + lead;
}

}  // namespace opf
