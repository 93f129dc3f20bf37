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
  int boxes = 0;
  bool stages_residual = false;
  int kept_steps = 0;  // If B stays in the stages, which then are a multiple of this.

  bool operator==(const GemmTiling&) const = default;
  bool is_ping_pong() const { return wgmma && groups == 1 && !is_light; }
  int consumers() const { return is_ping_pong() ? 2 : groups; }
  int threads() const { return 128 * consumers() + (wgmma ? (is_light ? 32 : 128) : 0); }
  int cluster() const { return pairing == Pairing::kNone ? 1 : 2; }
  int stage_bytes() const;
  int stages() const;
  int shared_bytes() const;
  std::string ToString() const;
};

// With pairs, these include tiles that lie wholly beyond the result.
int64_t CountTiles(const GemmProblem& problem, const GemmTiling& tiling);

// The fastest by the cost model come first.
std::vector<GemmTiling> ChooseGemmTilings(const GemmProblem& problem, const PassOptions& options);

}  // namespace opf
