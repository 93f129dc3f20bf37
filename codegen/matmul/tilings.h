// The shapes of tile that are worth trying for a product. Choosing them needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "codegen/loop/schedule.h"

namespace opf {

// The bytes of each operand's rows in one step along K.
inline constexpr int64_t kStepBytes = 128;
inline constexpr int kBoxBytes = 16 * kStepBytes;
inline constexpr int kBarrierBytes = 384;
// For a block that has its multiprocessor to itself, and for a light one, which shares it.
inline constexpr int kHopperSharedBytes = 227 << 10;
inline constexpr int kLightSharedBytes = 110 << 10;
// A block that is not light can start only once the kernel before it has left.
inline constexpr double kHeavyStartCycles = 1000;

// kernels/matmul/tiles.cuh and kernels/matmul/hopper.cuh say what these mean.
struct Tiling {
  enum class Pairing { kNone, kStacked, kSideBySide };

  bool wgmma;
  int rows, columns, groups;
  Pairing pairing = Pairing::kNone;
  int boxes = 0;
  bool is_light = false;
  bool has_parts = false;
  bool stages_residual = false;
  int kept_steps = 0;  // If B stays in the stages, which then are a multiple of this.

  bool takes_turns() const { return wgmma && groups == 1 && !is_light; }
  int consumers() const { return takes_turns() ? 2 : groups; }
  int threads() const { return 128 * consumers() + (wgmma ? (is_light ? 32 : 128) : 0); }
  int cluster() const { return pairing == Pairing::kNone ? 1 : 2; }
  int stages() const;
  int shared_bytes() const;
  std::string ToString() const;
};

// With pairs, these include tiles that lie wholly beyond the result.
int64_t CountTiles(const TileSchedule& product, const Tiling& tiling);
int64_t CountSteps(const TileSchedule& product);

// The fastest by a model of one multiprocessor's cycles come first.
std::vector<Tiling> ChooseTilings(const Schedule& schedule, const PassOptions& options);

}  // namespace opf
