// What the two persistent convolution kernels share: their way through the tiles, the instructions
// of a unit, and where its cells lie.
//
// The description is a struct, `Tile` here:
//   kWorkers, kGroups        A worker has this many groups of four warps.
//   kPanels, PanelAt(i)      The channels of the result that different blocks have weights for.
//   kParts, kColumns         A panel's parts, and the channels of each. A unit takes one part.
//   kPasses, kApart, kMerged A cell's phases: in different units, accumulators, and columns.
//   kCell, kUnitCell, kBox   The outputs of a cell, a thread's in a unit, and those of a box.
//   kQuadTakesRows           Four threads share out a cell's rows, and not its channels.
//   kCells, kBricks, kPatch  Of a tile.
//   kTiles, kStrip           Those of an image, and how many of them a worker takes in a row.
//   TileAt(i)                The first cell of one.
//   Products, FirstProduct   The instructions of a block of channels, and the first of each phase.
//   Sources                  Where each piece of the weights lies in a packed row, or -1 for zeros.
//   kHasZeros                Some zeros among the weights meet inputs that are no taps of theirs.
//   kHoldsNextPatch          Otherwise it waits in L2, which leaves the registers to the sums.
//   kStaggers                The groups multiply in turn, where no other work would overlap theirs.
//   kSavesRegisters          What follows from a thread's number is computed anew at each use.
//   kCollects, Collected     An output is stored in runs. They go on through kJoinedTiles tiles.
//   kOwnRuns                 Those of a worker, or of a group that holds weights.
#pragma once

#include "common/launch.cuh"
#include "conv/runs.cuh"
#include "row/partials.cuh"

#ifdef __CUDA_ARCH__
#include "common/hopper.cuh"

inline void PrefetchLine(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// The compiler would keep all that follows from it in registers throughout a loop.
inline u32 Anew(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
#endif

// Along depth, height and width.
struct Spatial {
  int d, h, w;

  constexpr int volume() const { return d * h * w; }
  constexpr Spatial At(int number) const { return {number / (h * w), number / w % h, number % w}; }
  constexpr Spatial operator*(Spatial other) const {
    return {d * other.d, h * other.h, w * other.w};
  }
  constexpr Spatial operator+(Spatial other) const {
    return {d + other.d, h + other.h, w + other.w};
  }
};

// One instruction. Its two chunks of weights follow each other.
struct alignas(8) Product {
  Slice slice;
  u32 weights;  // In chunks.
};

// A box of a tile, counted in boxes. `held` counts those along the channels that a thread has.
struct BoxInTile {
  int held;
  u32 c, d, h, w;
  bool exists;
};

// compute(number) returns what stores its results. With no store between them, the boxes share
// their loads, and their instructions interleave.
template <int kCount, int kFirst = 0>
inline auto ComputeEach(auto compute) {
  if constexpr (kCount == 1) {
    return compute(kFirst);
  } else {
    const auto first = ComputeEach<kCount / 2, kFirst>(compute);
    const auto second = ComputeEach<kCount - kCount / 2, kFirst + kCount / 2>(compute);
    return [=] {
      first();
      second();
    };
  }
}

// The four threads that have the channels of a cell, or the eight that have a run of cells.
template <int kFirstDistance, int kThreads>
struct Sharers {
  template <int kSite, class T, class Combine>
  static T Reduce(T value, Combine combine) {
#pragma unroll
    for (int step = 1; step < kThreads; step *= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, kFirstDistance * step));
    return value;
  }
};

// The threads of a warp that have the same channels call this together. It starts anew.
template <int kFirstDistance, int kThreads, class Total>
inline void LeaveOfCells(Total& total, Total* partial, bool exists) {
  using Words = Vector<f32, sizeof(Total) / 4>;
#pragma unroll
  for (int distance = kFirstDistance; distance < kFirstDistance * kThreads; distance *= 2) {
    Words other = BitCast<Words>(total);
#pragma unroll
    for (f32& word : other.lanes) word = __shfl_xor_sync(~0U, word, distance);
    total.Merge(BitCast<Total>(other));
  }
  if (exists && threadIdx.x / kFirstDistance % kThreads == 0) *partial = total;
  total = {};
}

// Has L2 fetch what a patch reads of an image with sizes kImage and kPlanes planes. A row has
// kRowBytes from `first_byte` on, which like the other firsts may lie in the padding.
template <int kPlanes, int kLayers, int kRows, int kRowBytes, int kThreads>
inline void PrefetchPatch(u32 thread, const void* planes, Spatial image, Spatial first) {
  constexpr int kLines = (kRowBytes + 254) / 128;
  const int begin = max(first.w, 0), last = min(first.w + kRowBytes, image.w) - 1;
  ForEach<kPlanes * kLayers * kRows, kThreads, 1>(thread, [&](u32 number, bool exists) {
    const u32 h = first.h + number % kRows, d = first.d + number / kRows % kLayers;
    const u8* row = static_cast<const u8*>(planes) +
                    i64{(number / kRows / kLayers * image.d + d) * image.h + h} * image.w;
    if (!exists || h >= image.h || d >= image.d) return;
#pragma unroll 4
    for (int line = 0; line < kLines; ++line) {
      if (begin + line * 128 < last + 128) PrefetchLine(row + min(begin + line * 128, last));
    }
  });
}

// They are stage(staged), prefetch(place, thread), gather(place, call, thread, patch,
// while_loading), finish(place, box, sums, collected, staged), leave(place, part, held, box along
// the channels) and run_at(place, number). finish returns
// what stores the box.
template <class Stage, class Prefetch, class Gather, class Finish, class Leave, class RunAt>
struct GeneratedCode {
  Stage stage;
  Prefetch prefetch;
  Gather gather;
  Finish finish;
  Leave leave;
  RunAt run_at;
};

template <class Tile>
class ResidentTiles {
 protected:
  using Operand = typename Tile::Operand;
  static constexpr int kLanes = 16 / sizeof(Operand);
  static constexpr int kChunks = Tile::kBlocks * Tile::kBlockChunks;
  static constexpr int kStrips = (Tile::kTiles + Tile::kStrip - 1) / Tile::kStrip;
  static constexpr int kUnits = Tile::kParts * Tile::kBricks.volume() * Tile::kPasses;

  struct Cursor {
    u32 strip, in_strip = 0;

    u32 tile() const { return strip % kStrips * Tile::kStrip + (Tile::kStrip > 1 ? in_strip : 0); }
    bool ends_strip() const {
      return Tile::kStrip == 1 || in_strip + 1 == Tile::kStrip || tile() + 1 == Tile::kTiles;
    }
    Cursor After() const {
      return ends_strip() ? Cursor{strip + gridDim.x / Tile::kPanels * Tile::kWorkers}
                          : Cursor{strip, in_strip + 1};
    }
    Joints joints() const {
      return {Tile::kStrip > 1 && in_strip > 0 && tile() % Tile::kJoinedTiles > 0,
              !ends_strip() && (tile() + 1) % Tile::kJoinedTiles > 0};
    }
  };

  struct Cell {
    u32 d, h, w;
    bool exists;
  };

  struct Unit {
    Spatial brick;
    u32 pass;
  };

  ResidentTiles() : warp_(WarpNumber()), panel_(Tile::PanelAt(blockIdx.x % Tile::kPanels)) {}

  static u32 Thread() { return Tile::kSavesRegisters ? Anew(threadIdx.x) : threadIdx.x; }
  static u8* staged() { return DynamicShared(); }

  Place PlaceOf(Cursor cursor) const {
    Place at = Tile::TileAt(cursor.tile());
    at.channel = panel_.channel;
    at.group = panel_.group;
    at.image = cursor.strip / kStrips;
    return at;
  }

  static int SourceOf(u32 chunk, u32 merged, int lane) {
    return Tile::Sources((chunk * Tile::kMerged + merged) * (kLanes / Tile::kPiece) +
                         lane / Tile::kPiece);
  }

  const Operand* PackedRow(const Operand* packed, u32 channel) const {
    return packed + i64{panel_.group * Tile::kGroupChannels + channel} * Tile::kPackedRow;
  }

  static Unit UnitAt(u32 number) {
    constexpr Spatial kBricks = Tile::kBricks;
    return {kBricks.At(number / Tile::kParts % kBricks.volume()),
            number / Tile::kParts / kBricks.volume() % Tile::kPasses};
  }

  static u32 BrickPlace(Spatial brick) {
    constexpr Spatial kPatch = Tile::kPatch;
    return (brick.d * kPatch.h + brick.h * Tile::kBrickRows) * kPatch.w +
           brick.w * (64 / Tile::kBrickRows);
  }

  static Cell CellAt(Spatial brick, u32 run, u32 in_run) {
    constexpr Spatial kCells = Tile::kCells, kBricks = Tile::kBricks, kPatch = Tile::kPatch;
    Cell cell = {u32(brick.d), u32(brick.h), brick.w * 64 + run * 8 + in_run, true};
    if constexpr (Tile::kBrickRows > 1) {
      cell = {cell.d, brick.h * 8 + run, brick.w * 8 + in_run, true};
    } else if constexpr (Tile::kWraps) {
      cell = {cell.d, cell.w / kPatch.w, cell.w % kPatch.w, true};
    }
    if constexpr (Tile::kWraps || kBricks.volume() * 64 > kCells.volume())
      cell.exists = (cell.w < kCells.w) & (cell.h < kCells.h);
    return cell;
  }

  // `share` counts the parts of a cell that different passes or threads have.
  static BoxInTile BoxAt(int held, u32 along_channels, Cell cell, u32 share, Spatial box) {
    constexpr Spatial kCell = Tile::kCell, kUnit = Tile::kUnitCell, kBox = Tile::kBox;
    const Spatial row = Spatial{kCell.d / kUnit.d, kCell.h / kUnit.h, 1}.At(share);
    return {held,
            along_channels,
            cell.d * (kCell.d / kBox.d) + row.d + box.d,
            cell.h * (kCell.h / kBox.h) + row.h + box.h,
            cell.w * (kCell.w / kBox.w) + box.w,
            cell.exists};
  }

  // In the 16 bytes that an instruction counts.
  static u32 AddressOf(const uint4* shared) { return SharedAddress(shared) % (1 << 18) / 16; }

  // Commits multiply(phase, brick, first chunk of weights, adds) for each. A slice's places count
  // from origin(slice). The patch is not swizzled, so a brick can begin at any place.
  static void ForEachProduct(int pass, auto origin, auto multiply) {
    FenceWgmma();
#pragma unroll
    for (int block = 0; block < Tile::kBlocks; ++block) {
#pragma unroll
      for (int phase = 0; phase < Tile::kApart; ++phase) {
        const u32 first = Tile::FirstProduct(pass * Tile::kApart + phase);
        const u32 end = Tile::FirstProduct(pass * Tile::kApart + phase + 1);
#pragma unroll
        for (int i = 0; i < Tile::kMostProducts; ++i) {
          if (first + i >= end) continue;
          const Product product = Tile::Products(first + i);
          multiply(
              phase,
              u64{Tile::kBrickPitch} << 32 |
                  origin(product.slice) + block * Tile::kBlockUnits + product.slice.place_and_apart,
              block * Tile::kBlockChunks + product.weights, block + i > 0);
        }
      }
    }
    CommitWgmma();
  }

  static void Wgmma(auto& sums, const auto& a, u64 b, bool adds) {
#ifdef __CUDA_ARCH__
    Tile::Wgmma(sums, a, b, adds);
#else
    EmulateWgmma<Tile>(sums, a, b, adds);
#endif
  }

  const u32 warp_;
  const Place panel_;
};
