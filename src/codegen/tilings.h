// The shapes of tile that are worth trying for a product. Choosing them needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "passes/classify.h"

namespace opf {

// The bytes of each operand's rows in one step along K.
inline constexpr int64_t kStepBytes = 128;

// kernels/tiles.cuh and kernels/hopper_product.cuh say what these mean.
struct Tiling {
  enum class Pairing { kNone, kStacked, kSideBySide };

  bool wgmma;
  int rows, columns, groups;
  Pairing pairing = Pairing::kNone;
  int boxes = 0;

  int threads() const { return wgmma ? 384 : 128 * groups; }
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
