// Split-K within a cluster, for a matmul with too few tiles to fill the GPU. Each of its kSlices
// blocks multiplies a part of K. Each warp's rows belong to one of them, which gets the others'
// sums, adds them in a fixed order, and runs the epilogue. A block has one group and one tile.
//
// `Tile` also has kSlices, and kSliceSteps, which the last block may have fewer of.
#pragma once

#include "common/hopper.cuh"

template <class Tile>
inline Problem OwnSlice(Problem problem) {
  if constexpr (Tile::kSlices > 1) {
    problem.first_step = blockIdx.x % Tile::kSlices * Tile::kSliceSteps;
    problem.steps = min(Tile::kSliceSteps, problem.steps - problem.first_step);
  }
  return problem;
}

template <class Tile, int kSlices = Tile::kSlices>
struct SliceSums {
  static constexpr int kVectors = Tile::kColumns / 8;

  float4 received[4 / kSlices][kSlices - 1][kVectors][32];
  Barrier arrivals[4 / kSlices];

  void Init() {
    for (Barrier& barrier : arrivals) {
      barrier.Init(1);
      barrier.ArriveExpecting(sizeof(received[0]));
    }
  }

  // Says whether the warp now has the whole sums.
  bool Join(int warp, Sums<Tile>& sums) {
    const int rank = blockIdx.x % kSlices;
    const int owner = warp % kSlices;
    const int lane = threadIdx.x % 32;
    using Four = Vector<Sum<Tile>, 4>;
    if (rank != owner) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Sum<Tile>* own = sums[0] + 4 * i;
        arrivals[warp / kSlices].SendTo(owner,
                                        &received[warp / kSlices][rank - (rank > owner)][i][lane],
                                        BitCast<float4>(Four{{own[0], own[1], own[2], own[3]}}));
      }
      return false;
    }
    arrivals[warp / kSlices].Wait(0);
#pragma unroll
    for (int i = 0; i < (kSlices - 1) * kVectors; ++i) {
      const float4 bits = received[warp / kSlices][i / kVectors][i % kVectors][lane];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[0][i % kVectors * 4 + j] += BitCast<Four>(bits)[j];
    }
    return true;
  }
};

template <class Tile>
struct SliceSums<Tile, 1> {
  static void Init() {}
  static bool Join(int /*warp*/, Sums<Tile>& /*sums*/) { return true; }
};
