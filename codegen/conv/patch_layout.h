// A convolution as matmuls of packed weights with a patch of its input in shared memory.
//
// The result is a grid of cells. The least cell is one position, or for a transposed convolution
// one of each phase of its stride. The positions in a larger cell count as phases too. The patch is
// a stack of planes over that grid, with 16 bytes at each place. Every tap of every cell then reads
// one plane at a fixed shift, which tensor cores take as an address. So the input is gathered once,
// however many taps there are.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ir/graph/convolution.h"
#include "passes/options.h"

namespace opf {

// Place p of the plane for a residue holds input (p + first_shift) * stride + residue.
struct PatchAxis {
  int64_t input = 1, output = 1;
  int64_t phases = 1, stride = 1;
  int64_t first_shift = 0, halo = 0;
  int64_t first_residue = 0, residue_step = 1, residues = 1;

  int64_t cells() const { return CeilDiv(output, phases); }
};

// Tensor cores truncate as they add. After this many instructions, fp32 begins to show it.
inline constexpr int64_t kMostChainedMatMuls = 40;

struct PatchLayout {
  static constexpr int64_t kZero = -1;
  // They share 128 bytes of each row of weights. TMA is far slower where a row ends within those.
  static constexpr int64_t kStepSlices = 4;

  // One of the values in 16 bytes: a channel of a bundle, or kZero, at a residue along the width.
  struct Lane {
    int64_t channel, residue;
  };
  // 16 bytes along K.
  struct Chunk {
    // A block's planes are ordered by bundle, by residue in depth and height, and as in `planes`.
    int64_t bundle, plane;
    std::array<int64_t, 3> shift;
    Ints weights;  // For each lane, channel in the block * taps + tap, or kZero.
  };
  // fp32 is the sum of three products of tf32 parts.
  enum class Term { kHigh, kLowImage, kLowWeights };
  // What one instruction takes. A second chunk lies behind the first, and without one it is zeros.
  struct Slice {
    Chunk first;
    std::optional<Chunk> second;
    Term term = Term::kHigh;
  };

  // `dtype` is that of the operands, where fp32 stands for tf32.
  static PatchLayout Of(const ConvShape& conv, DType dtype, const PassOptions& options);
  // The same with cells of this many least ones, along depth, height and width. Phases may then
  // share a plane of which each uses only some lanes.
  PatchLayout WithCells(const ConvShape& conv, const std::array<int64_t, 3>& multiples) const;

  DType dtype = DType::kF16;
  bool is_split = false;
  int64_t batch = 0, groups = 0, input_channels = 0, output_channels = 0, taps = 0;
  std::array<PatchAxis, 3> axes;  // Depth, height and width.
  // A bundle of channels shares its planes. With few channels, neighbours along the width do too.
  int64_t bundle_channels = 0;
  std::vector<std::vector<Lane>> planes;
  // Blocks of bundles are the parts of K that repeat.
  int64_t block_bundles = 0, blocks = 0;
  // For each phase, those of one block. A row of packed weights is [phase][block][slice][lane],
  // with each phase padded to whole steps.
  std::vector<std::vector<Slice>> slices;

  int64_t lanes() const { return 16 / ByteWidth(dtype); }
  int64_t bundle_planes() const { return axes[0].residues * axes[1].residues * std::ssize(planes); }
  int64_t block_slices() const;
  // Where each element of a packed row lies among the parts of the weights. A zero comes after
  // them.
  Ints PackingOrder(int64_t parts) const;
};

}  // namespace opf
