// What a chain of two matmuls exchanges with memory between them, as at the end of a residual
// block: A may follow from a residual too, and other kernels may need it. Each warp has a ring of
// boxes, one for each step. TMA fills a box with the residual a few steps ahead, and stores A from
// the same box.
//
// `Tile` also has kChainBoxes, kLoadsResidualOfA and kStoresA.
#pragma once

#include "matmul/box_epilogue.cuh"

struct ChainMaps {
  const TensorMap& residual;
  const TensorMap& a;
};

template <class Tile>
inline constexpr bool kHasChainBoxes = requires { Tile::kChainBoxes; };

template <class Tile, int kWarps, bool = kHasChainBoxes<Tile>>
struct ChainMemory {};
template <class Tile, int kWarps>
struct ChainMemory<Tile, kWarps, true> {
  u8 chain_boxes[kWarps][Tile::kChainBoxes][kBoxBytes];
};

// corner_of(nth) gives the warp's corner in the block's nth tile, whose row is negative if there is
// no such tile.
template <class Tile, class CornerOf>
class ChainBoxes {
 public:
  static constexpr int kBoxes = Tile::kChainBoxes;

  ChainBoxes(const Problem& problem, ChainMaps maps, u8 (&boxes)[kBoxes][kBoxBytes],
             Barrier (&loaded)[kBoxes], CornerOf corner_of)
      : problem_(problem),
        maps_(maps),
        boxes_(boxes),
        loaded_(loaded),
        corner_of_(corner_of),
        next_row_(corner_of(0).row) {
#pragma unroll
    for (int box = 0; box < kBoxes - 1; ++box) LoadNext(box);
  }

  void ReadResidual(f32 (&residual)[32]) {
    if constexpr (Tile::kLoadsResidualOfA) {
      loaded_[slot_.stage].Wait(slot_.lap);
      ReadBox<typename Tile::Operand>(boxes_[slot_.stage], residual);
    }
  }

  // Ends a step. The tiles of later columns have the same A, and leave it to the first.
  void StoreA(const f32 (&values)[32], Corner corner, int step) {
    if (Tile::kStoresA && corner.column == 0) {
      if constexpr (!Tile::kLoadsResidualOfA) AwaitBoxes<kBoxes - 1>();
      __syncwarp();
      SendBox<typename Tile::Operand>(values, boxes_[slot_.stage], maps_.a,
                                      {0, corner.row, (problem_.first_step + step) * 64});
    } else {
      __syncwarp();
      if (ElectOne()) CommitBulk();
    }
    LoadNext((slot_.stage + kBoxes - 1) % kBoxes);
    ++slot_;
  }

 private:
  void LoadNext(u32 box) {
    if (!Tile::kLoadsResidualOfA || next_row_ < 0) return;
    if (ElectOne()) {
      AwaitBoxes<1>();
      loaded_[box].ArriveExpecting(kBoxBytes);
      LoadBox(maps_.residual, (problem_.first_step + next_step_) * 64, next_row_, 0, boxes_[box],
              loaded_[box], CachePolicy(false));
    }
    __syncwarp();
    if (++next_step_ < problem_.steps) return;
    next_step_ = 0;
    next_row_ = corner_of_(++next_tile_).row;
  }

  const Problem& problem_;
  const ChainMaps maps_;
  u8 (&boxes_)[kBoxes][kBoxBytes];
  Barrier (&loaded_)[kBoxes];
  const CornerOf corner_of_;
  Slot<kBoxes> slot_{0};
  int next_row_, next_step_ = 0;  // To be loaded.
  u32 next_tile_ = 0;
};

// For a chain that exchanges nothing.
struct NoChainBoxes {
  static void ReadResidual(f32 (& /*residual*/)[32]) {}
  static void StoreA(const f32 (& /*values*/)[32], Corner /*corner*/, int /*step*/) {}
};
