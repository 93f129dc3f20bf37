// A convolution with a stride of 1 as a matmul that loads each input once, not once for each tap.
// TMA loads a patch of the image, 128 bytes of channels at each place, and a tile's rows are its
// places in their order. Each tap is then the same patch from a later place on. The rows that lie
// in the halo, at the end of each line, are wasted.
//
// `Tile` also has:
//   kCellsDown, kCellsAcross    The outputs of a tile.
//   kPatchHeight, kPatchWidth   The same with the halo.
//   kTaps, kDilations, kPads    Along depth, height and width.
//   kChannels                   Of the image.
//   kPatchStages, kPatchBytes   Of their ring.
#pragma once

#include "common/hopper.cuh"

template <class Tile>
struct PatchShape {
  static constexpr int kChunk = kStepBytes / 2;
  static constexpr int kChunks = CeilDiv(Tile::kChannels, kChunk);
  static constexpr int kLastSlices = CeilDiv((Tile::kChannels - 1) % kChunk + 1, 16);
  // A tile takes one patch for each tap in depth and each chunk, and a step for each other tap.
  static constexpr int kTaps = Tile::kTaps.height * Tile::kTaps.width;

  static u32 PlaceOfTap(u32 tap) {
    return tap / Tile::kTaps.width * (Tile::kDilations.height * Tile::kPatchWidth) +
           tap % Tile::kTaps.width * Tile::kDilations.width;
  }
  // Where a step's weights begin.
  static int AlongK(u32 step) {
    const u32 patch = step / kTaps;
    return (patch / kChunks * kTaps + step % kTaps) * Tile::kChannels + patch % kChunks * kChunk;
  }
};

template <class Tile>
struct PatchRing {
  u8 (&stages)[Tile::kPatchStages][Tile::kPatchBytes];
  Ring<Tile::kPatchStages>& ring;

  // The whole rows of an inner matmul's input, for the block's nth tile.
  void LoadRows(const TensorMap& map, u32 nth, Corner corner) {
    const Slot<Tile::kPatchStages> slot(nth);
    ring.empty[slot.stage].Wait(slot.lap - 1);
    ring.full[slot.stage].ArriveExpecting(Tile::kPatchBytes);
#pragma unroll
    for (int step = 0; step < kInnerSteps<Tile>; ++step) {
      LoadBox(map, step * kStepBytes / 2, corner.row, 0,
              stages[slot.stage] + step * Tile::kRows * kStepBytes, ring.full[slot.stage],
              CachePolicy(false));
    }
  }

  // The block's nth tile is at `corner`, and the patch begins at that step of its own.
  void Load(const TensorMap& map, const Problem& problem, u32 nth, Corner corner, u32 step) {
    using Shape = PatchShape<Tile>;
    const Slot<Tile::kPatchStages> slot((nth * problem.steps + step) / Shape::kTaps);
    const u32 patch = (problem.first_step + step) / Shape::kTaps;
    const auto [plane, top, left] = CellsOf<Tile>(problem, corner);
    const auto [channel, shift] = OriginOfPart<Tile>(corner);
    const int layer =
        plane % problem.image.depth + shift.depth + patch / Shape::kChunks * Tile::kDilations.depth;
    ring.empty[slot.stage].Wait(slot.lap - 1);
    ring.full[slot.stage].ArriveExpecting(Tile::kPatchHeight * Tile::kPatchWidth * kStepBytes);
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(SharedAddress(stages[slot.stage])),
        "l"(&map), "r"(channel + patch % Shape::kChunks * Shape::kChunk),
        "r"(int(left) + shift.width - Tile::kPads.width),
        "r"(int(top) + shift.height - Tile::kPads.height), "r"(layer - Tile::kPads.depth),
        "r"(plane / problem.image.depth), "r"(ring.full[slot.stage].address())
        : "memory");
  }
};
