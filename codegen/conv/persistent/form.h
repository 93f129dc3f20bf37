// How the persistent convolution kernel lays a cell's sums out over accumulators.
//
// A cell holds whole windows of the epilogue, so that a thread has all the sums that a pool needs.
// The phases along the last axes may be merged: they are then columns of one instruction, whose
// weights are zero where a phase has no tap. That fills the instruction where channels are few. A
// unit is what a group of four warps multiplies at once: one brick of cells, one part of the
// channels, and the phases of one pass. With weights in registers, a window may span two cells.
#pragma once

#include <memory>
#include <vector>

#include "codegen/conv/box_program.h"
#include "codegen/conv/patch_tile.h"

namespace opf {

// The instructions of one block of input channels.
struct CellProducts {
  struct Product {
    // Without a second, the first is read twice, and meets zeros.
    const PatchLayout::Chunk *first, *second;
    int64_t weights;
  };
  // For each merged phase, the weights of one chunk. Null stands for zeros.
  using WeightsChunk = std::vector<const Ints*>;

  std::shared_ptr<const PatchLayout> layout;
  int64_t merged = 1;
  std::vector<std::vector<Product>> of_phases;  // Merged phases count as one.
  std::vector<WeightsChunk> weights;            // Phases with the same taps share them.
  int64_t count = 0;
  bool has_zeros = false;  // That meet inputs.
};

// What the gather of one run takes.
struct RunLoads {
  int64_t loads = 0, registers = 0;
};

struct CellForm {
  std::shared_ptr<const CellProducts> products;
  int64_t columns = 0;  // The channels of a part.
  int64_t parts = 1;    // That one block has the weights of.
  int64_t passes = 1, apart = 1;
  Box cell = {}, unit_cell = {};  // In outputs, after a 1.
  bool quad_takes_rows = false;   // Each of its threads has all channels of one row of the cell.
  bool holds_weights = false;     // In registers. Rows are then channels, and columns cells.
  Box repeats = {1, 1, 1, 1};     // The windows in a box.
  Box sharers = {1, 1, 1, 1};     // The threads that share a window.

  int64_t instructions = 0;  // Of the epilogue, for each of a thread's units.
  int64_t total_registers = 0;
  RunLoads of_bundle;

  const PatchLayout& layout() const { return *products->layout; }
  int64_t width() const { return columns * products->merged; }
  int64_t held_channels() const { return holds_weights ? 2 : columns / (quad_takes_rows ? 1 : 4); }
  // The neighbouring cells of a row whose sums a thread has.
  int64_t held_cells() const { return holds_weights ? 2 : 1; }
  int64_t sums() const { return apart * width() / 2; }
  int64_t column_tiles() const { return CeilDiv(layout().output_channels, columns * parts); }
  int64_t panels() const { return column_tiles() * layout().groups; }
  int64_t weights_bytes() const {
    return 16 * parts * width() * layout().blocks * std::ssize(products->weights);
  }
  int64_t weights_registers() const { return holds_weights ? weights_bytes() / parts / 512 : 0; }
  int64_t shared_weights_bytes() const { return holds_weights ? 0 : weights_bytes(); }
  Box BoxOf(const Box& per_window) const { return ShareOfBox(per_window, repeats, sharers); }
  // The neighbouring channels of a total that a thread adds up together.
  int64_t JoinedChannels(const ConvEpilogue& epilogue, const ConvEpilogue::Sink& sink) const;
};

// The most promising ones.
std::vector<CellForm> ChooseCellForms(const Region& region, const ConvShape& conv,
                                      const ConvProblem& problem, const DeviceDescription& device);

}  // namespace opf
