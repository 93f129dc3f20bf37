// The shapes of tile that are worth trying for a GEMM. Choosing them needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "codegen/matmul/problem.h"
#include "passes/options.h"

namespace opf {

inline constexpr int kBoxBytes = 16 * kStepBytes;
inline constexpr int kBarrierBytes = 384;

// kernels/matmul/tiles.cuh and hopper.cuh say what these mean.
struct GemmTiling {
  enum class Pairing { kNone, kStacked, kSideBySide };

  bool wgmma;
  int rows, columns, groups;
  int room;  // In shared memory.
  bool is_light = false;
  bool has_low_b = false;
  Pairing pairing = Pairing::kNone;
  bool has_pieces = true;  // Else the sums leave in boxes.
  int boxes = 0;
  bool stages_residual = false;
  int kept_steps = 0;  // If B stays in the stages, which then are a multiple of this.

  struct Patch {
    int cells_down, cells_across, height, width;
    int bytes, stages;

    bool operator==(const Patch&) const = default;
  };
  std::optional<Patch> patch;
  int slices = 1;       // Of K, in a cluster.
  int inner_steps = 0;  // Of a matmul that A follows from.
  int chain_boxes = 0;  // Of each warp.
  int most_turns = 2;   // The groups of a ping-pong.

  bool operator==(const GemmTiling&) const = default;
  bool is_ping_pong() const { return wgmma && groups == 1 && !is_light; }
  int turns() const { return is_ping_pong() ? most_turns : 1; }
  int consumers() const { return turns() * groups; }
  int threads() const { return 128 * consumers() + (wgmma ? (is_light ? 32 : 128) : 0); }
  int cluster() const { return pairing == Pairing::kNone ? slices : 2; }
  // Of the sums that a block gets from the other slices.
  int received_bytes() const { return rows * columns * 4 * (slices - 1) / slices; }
  int stage_bytes() const;
  int stages() const;
  int shared_bytes() const;
  std::string ToString() const;
};

// Along K: for one tile, and for its longest slice.
int64_t CountSteps(const GemmProblem& problem, const GemmTiling& tiling);
int64_t CountSliceSteps(const GemmProblem& problem, const GemmTiling& tiling);
// Whether each slice has a step, and a block of its own in one wave.
bool FitsSlices(const GemmProblem& problem, const GemmTiling& tiling,
                const DeviceDescription& device);
// Each slice counts. With pairs, these include tiles that lie wholly beyond the result.
int64_t CountTiles(const GemmProblem& problem, const GemmTiling& tiling);
// Those that fit the GPU at once, with `each` on a multiprocessor. Where B stays, they hold whole
// rows of tiles.
int64_t CountResidentBlocks(const GemmProblem& problem, const GemmTiling& tiling, int each,
                            const DeviceDescription& device);

// The fastest by the cost model come first. There may be none for a coarse column grain.
std::vector<GemmTiling> ChooseGemmTilings(const GemmProblem& problem, const PassOptions& options);

}  // namespace opf
