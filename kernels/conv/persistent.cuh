// A convolution whose weights stay in shared memory. A block has a few workers, which each go from
// tile to tile by themselves, so that the multiplications of one overlap the epilogue of another.
// While a worker computes a tile, the next one's patch is on its way into registers. The epilogue
// runs on the accumulators. codegen/conv/persistent/form.h explains units and merged phases.
#pragma once

#include "conv/resident_tiles.cuh"

template <class Tile>
class PersistentConvolution : ResidentTiles<Tile> {
 public:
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
      code.gather(worker.PlaceOf(next), 0, thread(), worker.patch(), [&] {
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
  using Base = ResidentTiles<Tile>;
  using Base::kChunks, Base::kLanes, Base::kStrips, Base::kUnits, Base::panel_, Base::warp_;
  using Base::PackedRow, Base::SourceOf, Base::staged;
  using typename Base::Cell, typename Base::Cursor, typename Base::Operand;
  static constexpr int kThreads = 128 * Tile::kGroups;
  static constexpr int kWidth = Tile::kColumns * Tile::kMerged;  // Of an instruction.
  static constexpr int kHeld =
      Tile::kColumns / (Tile::kQuadTakesRows ? 1 : 4);    // A thread's channels.
  static constexpr int kHeldPhases = kWidth / 4 / kHeld;  // Of the merged ones.
  static constexpr int kWeightsUnits = Tile::kParts * kChunks * kWidth;
  static constexpr int kFirstTurnBarrier = 1 + Tile::kWorkers;
  static constexpr Spatial kBoxes = {Tile::kUnitCell.d / Tile::kBox.d,
                                     Tile::kUnitCell.h / Tile::kBox.h,
                                     Tile::kUnitCell.w / Tile::kBox.w};
  using Sums = f32[Tile::kApart][kWidth / 2];

  u32 number() const { return Tile::kWorkers == 1 ? 0 : warp_ / (4 * Tile::kGroups); }
  u32 group() const { return warp_ / 4 % Tile::kGroups; }
  static u32 thread() { return Base::Thread() % kThreads; }
  static uint4* weights() { return reinterpret_cast<uint4*>(staged() + Tile::kStagedBytes); }
  uint4* patch() const { return weights() + kWeightsUnits + number() * Tile::kWorkerUnits; }
  void* collected() const { return patch() + Tile::kPatchUnits; }
  void Sync() const { SyncThreadsOf(1 + number(), kThreads); }

  // The threads of a quad take the boxes along the channels in turn.
  static u32 BoxAlongChannels(u32 part, int held, u32 in_quad) {
    return part * (Tile::kColumns / Tile::kBoxChannels) +
           (Tile::kQuadTakesRows ? held : held * 4 + in_quad);
  }

  // Of a thread's column of this number.
  static u32 MergedPhase(u32 own, u32 in_quad) {
    return own / kHeld + (Tile::kQuadTakesRows ? in_quad * kHeldPhases : 0);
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

  // From the brick's place.
  u32 CellPlace(int half) const {
    return (warp_ % 4 * 2 + half) * Tile::kBrickPitch + threadIdx.x % 32 / 4;
  }

  Cell CellOf(Spatial brick, int half) const {
    return Base::CellAt(brick, warp_ % 4 * 2 + half, threadIdx.x % 32 / 4);
  }

  void Compute(const Place& at, auto make_room, auto finish) const {
    constexpr Spatial kBoxes = PersistentConvolution::kBoxes;
#pragma unroll 1
    for (u32 unit = group(); unit < kUnits; unit += Tile::kGroups) {
      const u32 part = unit % Tile::kParts;
      const auto [brick, pass] = Base::UnitAt(unit);
      const uint4* cells = patch() + Base::BrickPlace(brick);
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

  static void Multiply(int pass, const uint4* cells, const uint4* columns, Sums& sums) {
    const u32 a = Base::AddressOf(cells), b = Base::AddressOf(columns) + (kWidth << 16);
    Base::ForEachProduct(
        pass, [&](Slice) { return a; },
        [&](int phase, u64 brick, u32 chunk, bool adds) {
          Base::Wgmma(sums[phase], brick, u64{8} << 32 | b + chunk * kWidth, adds);
        });
    AwaitWgmma<0>();
#pragma unroll
    for (auto& of_phase : sums) Pin(of_phase);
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
    constexpr Spatial kUnit = Tile::kUnitCell, kBox = Tile::kBox;
    const u32 in_quad = threadIdx.x % 4;
    f32 own[Tile::kBoxChannels * kBox.volume()];
#pragma unroll
    for (int i = 0; i < Tile::kBoxChannels * kBox.volume(); ++i) {
      const Spatial output = box * kBox + kBox.At(i % kBox.volume());
      const int phase = (output.d * kUnit.h + output.h) * kUnit.w + output.w;
      const int column =
          phase % kHeldPhases * kHeld + held * Tile::kBoxChannels + i / kBox.volume();
      own[i] = sums[phase / kHeldPhases][column / 2 * 4 + half * 2 + column % 2];
    }
    return finish(at,
                  Base::BoxAt(held, BoxAlongChannels(part, held, in_quad), cell,
                              Tile::kQuadTakesRows ? in_quad : pass, box),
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
};
