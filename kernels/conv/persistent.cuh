// A convolution whose weights stay in shared memory. A block has a few workers, which each go from
// tile to tile by themselves, so that the multiplications of one overlap the epilogue of another.
// While a worker computes a tile, the next one's patch is on its way into registers. The epilogue
// runs on the accumulators. codegen/conv/persistent/form.h explains units and merged phases.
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

// The eight threads of a warp that have the same channels call this together. It starts anew.
template <class Total>
inline void LeaveOfCells(Total& total, Total* partial, bool exists) {
  using Words = Vector<f32, sizeof(Total) / 4>;
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    Words other = BitCast<Words>(total);
#pragma unroll
    for (f32& word : other.lanes) word = __shfl_xor_sync(~0U, word, distance);
    total.Merge(BitCast<Total>(other));
  }
  if (exists && threadIdx.x % 32 < 4) *partial = total;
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
class PersistentConvolution {
 public:
  // The members of `code` are stage(staged), prefetch(place, thread), gather(place, thread, patch,
  // while_loading), finish(place, box, sums, collected, staged), leave(place, part, held, box along
  // the channels) and run_at(place, number). `out` is the output that is collected. finish returns
  // what stores the box.
  template <class Code>
  static void Run(const typename Tile::Operand* packed, u32 images, auto* out, Code code) {
    const PersistentConvolution worker;
    const u32 strips = images * kStrips;
    Cursor now = {strips};
    Cursor next = {worker.number() * (gridDim.x / Tile::kPanels) + blockIdx.x / Tile::kPanels};
    // The trips to memory for the first patch, the weights and their table overlap.
    code.prefetch(worker.PlaceOf(next), thread());
    worker.PrefetchWeights(packed);
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
    worker.LoadWeights(packed);
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
    code.stage(staged());
    const auto runs_of = [&](Cursor cursor) {
      return [&code, at = worker.PlaceOf(cursor)](u32 number) { return code.run_at(at, number); };
    };
    const auto make_room = [&] {
      if constexpr (Tile::kCollects) {
        Tile::Collected::MakeRoom(thread(), worker.collected(), now.joints().before,
                                  runs_of({now.strip, now.in_strip - 1}), runs_of(now));
        worker.Sync();
      }
    };
    const auto compute = [&] {
      const Place at = worker.PlaceOf(now);
      worker.Compute(at, make_room, code.finish);
      if (Tile::kHasTotals && now.ends_strip()) worker.LeaveTotals(at, now.strip, code.leave);
      if constexpr (Tile::kCollects) PublishShared();
    };
    // The first turn only gathers. All workers take it, and meet at its end for the weights.
    for (bool has_tile = false;; has_tile = true) {
      if (!Tile::kHoldsNextPatch && has_tile) {
        code.prefetch(worker.PlaceOf(next), thread());
        compute();
      }
      code.gather(worker.PlaceOf(next), thread(), worker.patch(), [&] {
        if (!has_tile) return AwaitStagedInputs();
        if constexpr (Tile::kHoldsNextPatch) compute();
        worker.Sync();
        if constexpr (Tile::kCollects)
          Tile::Collected::Copy(thread(), worker.collected(), out, now.joints(), runs_of(now));
      });
      PublishShared();
      if (has_tile) {
        worker.Sync();
      } else {
        SyncThreadsOf(0, kThreads * Tile::kWorkers);
      }
      if (next.strip >= strips) break;
      now = next;
      next = next.After();
    }
    if constexpr (Tile::kCollects) AwaitBoxes<0>();
  }

 private:
  using Operand = typename Tile::Operand;
  static constexpr int kLanes = 16 / sizeof(Operand);
  static constexpr int kThreads = 128 * Tile::kGroups;
  static constexpr int kWidth = Tile::kColumns * Tile::kMerged;  // Of an instruction.
  static constexpr int kHeld =
      Tile::kColumns / (Tile::kQuadTakesRows ? 1 : 4);    // A thread's channels.
  static constexpr int kHeldPhases = kWidth / 4 / kHeld;  // Of the merged ones.
  static constexpr int kChunks = Tile::kBlocks * Tile::kBlockChunks;
  static constexpr int kWeightsUnits = Tile::kParts * kChunks * kWidth;
  static constexpr int kStrips = (Tile::kTiles + Tile::kStrip - 1) / Tile::kStrip;
  static constexpr int kUnits = Tile::kParts * Tile::kBricks.volume() * Tile::kPasses;
  static constexpr int kFirstTurnBarrier = 1 + Tile::kWorkers;
  static constexpr Spatial kBoxes = {Tile::kUnitCell.d / Tile::kBox.d,
                                     Tile::kUnitCell.h / Tile::kBox.h,
                                     Tile::kUnitCell.w / Tile::kBox.w};
  using Sums = f32[Tile::kApart][kWidth / 2];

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

  // One of the two that a thread has of a brick.
  struct Cell {
    u32 d, h, w;
    bool exists;
  };

  PersistentConvolution()
      : warp_(WarpNumber()), panel_(Tile::PanelAt(blockIdx.x % Tile::kPanels)) {}

  u32 number() const { return Tile::kWorkers == 1 ? 0 : warp_ / (4 * Tile::kGroups); }
  u32 group() const { return warp_ / 4 % Tile::kGroups; }
  static u32 thread() {
    return (Tile::kSavesRegisters ? Anew(threadIdx.x) : threadIdx.x) % kThreads;
  }
  static u8* staged() { return DynamicShared(); }
  static uint4* weights() { return reinterpret_cast<uint4*>(staged() + Tile::kStagedBytes); }
  uint4* patch() const { return weights() + kWeightsUnits + number() * Tile::kWorkerUnits; }
  void* collected() const { return patch() + Tile::kPatchUnits; }
  void Sync() const { SyncThreadsOf(1 + number(), kThreads); }

  Place PlaceOf(Cursor cursor) const {
    Place at = Tile::TileAt(cursor.tile());
    at.channel = panel_.channel;
    at.group = panel_.group;
    at.image = cursor.strip / kStrips;
    return at;
  }

  // The threads of a quad take the boxes along the channels in turn.
  static u32 BoxAlongChannels(u32 part, int held, u32 in_quad) {
    return part * (Tile::kColumns / Tile::kBoxChannels) +
           (Tile::kQuadTakesRows ? held : held * 4 + in_quad);
  }

  // Of a thread's column of this number.
  static u32 MergedPhase(u32 own, u32 in_quad) {
    return own / kHeld + (Tile::kQuadTakesRows ? in_quad * kHeldPhases : 0);
  }

  static int SourceOf(u32 chunk, u32 merged, int lane) {
    return Tile::Sources((chunk * Tile::kMerged + merged) * (kLanes / Tile::kPiece) +
                         lane / Tile::kPiece);
  }

  const Operand* PackedRow(const Operand* packed, u32 channel) const {
    return packed + i64{panel_.group * Tile::kGroupChannels + channel} * Tile::kPackedRow;
  }

  // The blocks of a panel share them out.
  void PrefetchWeights(const Operand* packed) const {
    const u32 rows = min(u32{Tile::kParts * Tile::kColumns}, Tile::kGroupChannels - panel_.channel);
    const u32 first = (threadIdx.x * (gridDim.x / Tile::kPanels) + blockIdx.x / Tile::kPanels) *
                      (128 / sizeof(Operand));
    if (first < rows * Tile::kPackedRow) PrefetchLine(PackedRow(packed, panel_.channel) + first);
  }

  // In shared memory they are [part][chunk][column], 16 bytes each. Their columns are so ordered
  // that a thread gets the sums of neighbouring channels, in every merged phase.
  void LoadWeights(const Operand* packed) const {
    using Piece = Vector<Operand, Tile::kPiece>;
    constexpr int kUnroll = Tile::kPiece == 1 ? 4 : 8;
    ForEach<kWeightsUnits, kThreads * Tile::kWorkers, kUnroll>(
        threadIdx.x, [&](u32 unit, bool exists) {
          const u32 column = unit % kWidth, own = column / 8 * 2 + column % 2;
          const u32 box = BoxAlongChannels(unit / kWidth / kChunks,
                                           own % kHeld / Tile::kBoxChannels, column % 8 / 2);
          const u32 channel = panel_.channel + box * Tile::kBoxChannels + own % Tile::kBoxChannels;
          const Operand* row = PackedRow(packed, channel);
          Piece pieces[kLanes / Tile::kPiece];
#pragma unroll
          for (int lane = 0; lane < kLanes; lane += Tile::kPiece) {
            const int source =
                SourceOf(unit / kWidth % kChunks, MergedPhase(own, column % 8 / 2), lane);
            pieces[lane / Tile::kPiece] = Load<Tile::kPiece>(
                row + source, exists && source >= 0 && channel < Tile::kGroupChannels);
          }
          if (exists) weights()[unit] = BitCast<uint4>(pieces);
        });
  }

  static u32 BrickPlace(Spatial brick) {
    constexpr Spatial kPatch = Tile::kPatch;
    return (brick.d * kPatch.h + brick.h * Tile::kBrickRows) * kPatch.w +
           brick.w * (64 / Tile::kBrickRows);
  }

  // From the brick's place.
  u32 CellPlace(int half) const {
    return (warp_ % 4 * 2 + half) * Tile::kBrickPitch + threadIdx.x % 32 / 4;
  }

  Cell CellOf(Spatial brick, int half) const {
    constexpr Spatial kCells = Tile::kCells, kBricks = Tile::kBricks, kPatch = Tile::kPatch;
    const u32 run = warp_ % 4 * 2 + half, in_run = threadIdx.x % 32 / 4;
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

  void Compute(const Place& at, auto make_room, auto finish) const {
    constexpr Spatial kBricks = Tile::kBricks, kBoxes = PersistentConvolution::kBoxes;
#pragma unroll 1
    for (u32 unit = group(); unit < kUnits; unit += Tile::kGroups) {
      const u32 part = unit % Tile::kParts,
                pass = unit / Tile::kParts / kBricks.volume() % Tile::kPasses;
      const Spatial brick = kBricks.At(unit / Tile::kParts % kBricks.volume());
      const uint4* cells = patch() + BrickPlace(brick);
      const uint4* columns = weights() + part * kChunks * kWidth;
      Sums sums;
      const bool is_first = Tile::kStaggers && unit < Tile::kGroups;
      if (is_first && unit > 0) SyncThreadsOf(kFirstTurnBarrier + warp_ / 4, 256);
#pragma unroll
      for (int own = 0; own < Tile::kPasses; ++own) {
        if (pass == own) Multiply(own, cells, columns, sums);
      }
      if (is_first && unit + 1 < Tile::kGroups) ArriveAt(kFirstTurnBarrier + warp_ / 4 + 1, 256);
      const Cell both[] = {CellOf(brick, 0), CellOf(brick, 1)};
      if (Tile::kHasZeros && MetNoNumber(both, sums)) MultiplyPlainly(pass, cells, columns, sums);
      if (unit < Tile::kGroups) make_room();
#pragma unroll
      for (int held = 0; held < kHeld / Tile::kBoxChannels; ++held) {
        ComputeEach<2 * kBoxes.volume()>([&](int number) {
          const int half = number / kBoxes.volume();
          return FinishBox(at, part, pass, both[half], half, held,
                           kBoxes.At(number % kBoxes.volume()), sums, finish);
        })();
      }
    }
  }

  // Neither operand is swizzled, so a brick can begin at any place.
  static void Multiply(int pass, const uint4* cells, const uint4* columns, Sums& sums) {
    const u32 a = SharedAddress(cells) % (1 << 18) / 16;
    const u32 b = SharedAddress(columns) % (1 << 18) / 16 + (kWidth << 16);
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
          Wgmma(sums[phase],
                u64{Tile::kBrickPitch} << 32 |
                    a + block * Tile::kBlockUnits + product.slice.place_and_apart,
                u64{8} << 32 | b + (block * Tile::kBlockChunks + product.weights) * kWidth,
                block + i > 0);
        }
      }
    }
    CommitWgmma();
    AwaitWgmma<0>();
#pragma unroll
    for (auto& of_phase : sums) Pin(of_phase);
  }

  static void Wgmma(f32 (&sums)[kWidth / 2], u64 a, u64 b, bool adds) {
#ifdef __CUDA_ARCH__
    Tile::Wgmma(sums, a, b, adds);
#else
    EmulateWgmma<Tile>(sums, a, b, adds);
#endif
  }

  // An input that is infinite or NaN shows in every column, as zero times it is NaN.
  static bool MetNoNumber(const Cell (&both)[2], const Sums& sums) {
    f32 of_cells[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * Tile::kApart; ++i) of_cells[i % 2] += sums[i / 2][i % 2 * 2];
    return (both[0].exists & !isfinite(of_cells[0])) | (both[1].exists & !isfinite(of_cells[1]));
  }

  // A thread's own sums once more, of the taps alone.
  void MultiplyPlainly(u32 pass, const uint4* cells, const uint4* columns, Sums& sums) const {
#pragma unroll 1
    for (int number = 0; number < Tile::kApart * kWidth / 2; ++number) {
      const int phase = pass * Tile::kApart + number / (kWidth / 2), i = number % (kWidth / 2);
      const f32 sum =
          PlainSum(phase, MergedPhase(i / 4 * 2 + i % 2, threadIdx.x % 4),
                   cells + CellPlace(i / 2 % 2), columns + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
#pragma unroll
      for (int own = 0; own < Tile::kApart * kWidth / 2; ++own) {
        if (own == number) sums[own / (kWidth / 2)][own % (kWidth / 2)] = sum;
      }
    }
  }

  static f32 PlainSum(int phase, int merged, const uint4* cell, const uint4* column) {
    const int first = Tile::FirstProduct(phase), count = Tile::FirstProduct(phase + 1) - first;
    f32 sum = 0;
#pragma unroll 1
    for (int step = 0; step < count * Tile::kBlocks * 2 * kLanes; ++step) {
      const int lane = step % kLanes, second = step / kLanes % 2;
      const int block = step / kLanes / 2 % Tile::kBlocks;
      const Product product = Tile::Products(first + step / kLanes / 2 / Tile::kBlocks);
      const u32 chunk = block * Tile::kBlockChunks + product.weights + second;
      if (SourceOf(chunk, merged, lane) < 0) continue;
      const uint4* inputs =
          cell + block * Tile::kBlockUnits + product.slice.place() + second * product.slice.apart();
      sum = fma(Widen(reinterpret_cast<const Operand*>(inputs)[lane]),
                Widen(reinterpret_cast<const Operand*>(column + chunk * kWidth)[lane]), sum);
    }
    return sum;
  }

  template <class Finish>
  auto FinishBox(const Place& at, u32 part, u32 pass, Cell cell, int half, int held, Spatial box,
                 const Sums& sums, Finish finish) const {
    constexpr Spatial kCell = Tile::kCell, kUnit = Tile::kUnitCell, kBox = Tile::kBox;
    const u32 in_quad = threadIdx.x % 4;
    const Spatial row =
        Spatial{kCell.d / kUnit.d, kCell.h / kUnit.h, 1}.At(Tile::kQuadTakesRows ? in_quad : pass);
    f32 own[Tile::kBoxChannels * kBox.volume()];
#pragma unroll
    for (int i = 0; i < Tile::kBoxChannels * kBox.volume(); ++i) {
      const Spatial in_box = kBox.At(i % kBox.volume());
      const int phase =
          ((box.d * kBox.d + in_box.d) * kUnit.h + box.h * kBox.h + in_box.h) * kUnit.w +
          box.w * kBox.w + in_box.w;
      const int column =
          phase % kHeldPhases * kHeld + held * Tile::kBoxChannels + i / kBox.volume();
      own[i] = sums[phase / kHeldPhases][column / 2 * 4 + half * 2 + column % 2];
    }
    return finish(at,
                  BoxInTile{held, BoxAlongChannels(part, held, in_quad),
                            cell.d * (kCell.d / kBox.d) + row.d + box.d,
                            cell.h * (kCell.h / kBox.h) + row.h + box.h,
                            cell.w * (kCell.w / kBox.w) + box.w, cell.exists},
                  own, collected(), staged());
  }

  // A group then always has the same part of the channels, and each of its warps leaves its own.
  template <class Leave>
  void LeaveTotals(const Place& at, u32 strip, Leave leave) const {
    constexpr int kSharers = Tile::kGroups / Tile::kParts;
    const u32 part = (strip % kStrips * kSharers + group() / Tile::kParts) * 4 + warp_ % 4;
#pragma unroll
    for (int held = 0; held < kHeld / Tile::kBoxChannels; ++held)
      leave(at, part, held, BoxAlongChannels(group() % Tile::kParts, held, threadIdx.x % 4));
  }

  const u32 warp_;
  const Place panel_;
};
