// A persistent convolution whose weights stay in registers. They are the instruction's rows, and
// the cells its columns, so it reads half as much shared memory. A tile is a whole row of cells,
// and the patch is a ring of rows, to which each tile adds one.
//
// A block has two groups of four warps, which multiply in turn. While one does, the other finishes
// its unit and gathers a share of the next row. Their turns also order the accesses to the ring.
#pragma once

#include "conv/resident_tiles.cuh"

template <class Tile>
class HeldWeightsConvolution : ResidentTiles<Tile> {
 public:
  template <class Code>
  static void Run(const typename Tile::Operand* packed, u32 images, auto* out, Code code) {
    HeldWeightsConvolution own;
    const u32 strips = images * Base::kStrips;
    Row now = {{blockIdx.x / Tile::kPanels}}, gathered = now;
    if (now.tile.strip >= strips) return;
    code.prefetch(own.PlaceOfRow(now), threadIdx.x);
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
    own.LoadWeights(packed);
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
    code.stage(Base::staged());

    // The second group gathers one share further ahead, since the next tile begins right after its
    // last turn.
    u32 turn = 0, share = 0, early_shares = kTurns + own.group();
#pragma unroll 1
    while (now.tile.strip < strips) {
      // From further ahead, some lines would leave L2 again.
      if (share + 1 == kTurns) code.prefetch(own.PlaceOfRow(gathered.After()), Base::Thread());
      if (early_shares == 0) own.TakeTurn(now, turn, now.After().tile.strip < strips, code);
      code.gather(own.PlaceOfRow(gathered), share, Base::Thread(),
                  ring() + gathered.slot * Tile::kPatch.w, [&] {
                    if (early_shares > 0 || ++turn < kTurns) return;
                    own.EndRow(now, out, code);
                    turn = 0;
                    now = now.After();
                  });
      if (++share == kTurns) {
        PublishShared();
        share = 0;
        gathered = gathered.After();
      }
      if (early_shares > 0 && --early_shares == 0) {
        AwaitStagedInputs();
        if (own.group() == 1) own.PassTurn();
      }
    }
    if constexpr (Tile::kCollects) AwaitBoxes<0>();
  }

 private:
  using Base = ResidentTiles<Tile>;
  using Base::kChunks, Base::kLanes, Base::panel_, Base::warp_;
  using typename Base::Cell, typename Base::Cursor, typename Base::Operand;
  static constexpr u32 kTurns = Base::kUnits / 2;  // Of each group, in a tile.
  static constexpr u32 kSlots = Tile::kPatch.h, kHalo = kSlots - 2;
  static constexpr int kFirstTurnBarrier = 1, kFirstGroupBarrier = 3;
  using Sums = f32[Tile::kApart][32];

  // A row of a tile's patch. Only a strip's first tile has more than its last one to gather.
  struct Row {
    Cursor tile;
    u32 missing = kHalo;  // Those that the tile lacks after it.
    u32 slot = 0;

    Row After() const {
      const u32 next = slot + 1 == kSlots ? 0 : slot + 1;
      if (missing > 0) return {tile, missing - 1, next};
      return {tile.After(), tile.ends_strip() ? kHalo : 0, next};
    }
  };

  u32 group() const { return warp_ / 4; }
  // A thread has two neighbouring channels, which make a box.
  u32 BoxAlongChannels() const {
    return (group() % Tile::kParts * 4 + warp_ % 4) * 8 + Base::Thread() % 32 / 4;
  }
  static uint4* ring() { return reinterpret_cast<uint4*>(Base::staged() + Tile::kStagedBytes); }
  static void* collected() { return ring() + Tile::kPatchUnits; }
  void AwaitTurn() const { SyncThreadsOf(kFirstTurnBarrier + group(), 256); }
  void PassTurn() const { ArriveAt(kFirstTurnBarrier + 1 - group(), 256); }
  void SyncGroup() const { SyncThreadsOf(kFirstGroupBarrier + group(), 128); }

  Place PlaceOfRow(Row row) const {
    Place at = this->PlaceOf(row.tile);
    at.h += kHalo - row.missing;
    return at;
  }

  void LoadWeights(const Operand* packed) {
    constexpr int kInWord = kLanes / 4, kPiece = Tile::kPiece == 1 ? 1 : kInWord;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const u32 channel = panel_.channel + 2 * BoxAlongChannels() + i % 2;
      const Operand* row = this->PackedRow(packed, min(channel, Tile::kGroupChannels - 1U));
      Vector<Operand, kPiece> pieces[kInWord / kPiece];
#pragma unroll
      for (int in_word = 0; in_word < kInWord; in_word += kPiece) {
        const int lane = threadIdx.x % 4 * kInWord + in_word;
        const int source = Base::SourceOf(i / 2, 0, Tile::kPiece == 1 ? lane : 0);
        pieces[in_word / kPiece] = Load<kPiece>(row + source + lane % Tile::kPiece, source >= 0);
      }
      weights_[i / 4][i % 4] = BitCast<u32>(pieces);
    }
  }

  void TakeTurn(Row row, u32 turn, bool has_next_row, auto& code) const {
    const auto unit = Base::UnitAt(2 * turn + group());
    const bool is_last = turn + 1 == kTurns;
    AwaitTurn();
    if (row.missing > 0) return PassTurn();
    Sums sums;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      if (unit.pass == pass) Multiply(pass, row.slot, unit.brick, sums);
    }
    // After a tile's last turn, the other group overwrites the oldest row.
    if (!is_last) PassTurn();
    AwaitWgmma<0>();
#pragma unroll
    for (auto& of_phase : sums) Pin(of_phase);
    if (is_last && (has_next_row || group() == 0)) PassTurn();
    if (turn == 0) MakeRoom(row.tile, code);
    Finish(this->PlaceOf(row.tile), unit.brick, unit.pass, sums, code.finish);
  }

  void Multiply(int pass, u32 last_slot, Spatial brick, Sums& sums) const {
    constexpr Spatial kPatch = Tile::kPatch;
    const u32 cells = Base::AddressOf(ring() + Base::BrickPlace(brick));
    const auto origin = [&](Slice slice) {
      const u32 row = slice.place() / kPatch.w % kSlots;
      return cells + ((last_slot + kSlots - kHalo + row) % kSlots - row) * kPatch.w;
    };
    Base::ForEachProduct(pass, origin, [&](int phase, u64 columns, u32 chunk, bool adds) {
      Base::Wgmma(sums[phase], weights_[chunk / 2], columns, adds);
    });
  }

  // A thread has two neighbouring cells in each of a brick's eight runs.
  void Finish(const Place& at, Spatial brick, u32 pass, const Sums& sums, auto finish) const {
    constexpr Spatial kUnit = Tile::kUnitCell, kBox = Tile::kBox;
    constexpr Spatial kBoxes = {kUnit.d / kBox.d, kUnit.h / kBox.h, 2 * kUnit.w / kBox.w};
    ComputeEach<8 * kBoxes.volume()>([&](int number) {
      const int run = number / kBoxes.volume();
      const Spatial box = kBoxes.At(number % kBoxes.volume());
      f32 own[2 * kBox.volume()];
#pragma unroll
      for (int i = 0; i < 2 * kBox.volume(); ++i) {
        const Spatial output = box * kBox + kBox.At(i % kBox.volume());
        const int phase = (output.d * kUnit.h + output.h) * kUnit.w + output.w % kUnit.w;
        own[i] = sums[phase][run * 4 + i / kBox.volume() * 2 + output.w / kUnit.w];
      }
      const Cell pair = Base::CellAt(brick, run, Base::Thread() % 4 * 2);
      BoxInTile in_tile = Base::BoxAt(0, BoxAlongChannels(), pair, pass, box);
      in_tile.w = pair.w / 2 * kBoxes.w + box.w;
      return finish(at, in_tile, own, collected(), Base::staged());
    })();
  }

  void MakeRoom(Cursor tile, auto& code) const {
    if constexpr (Tile::kCollects) {
      Tile::Collected::MakeRoom(Base::Thread() % 128, collected(), tile.joints().before,
                                RunsOf({tile.strip, tile.in_strip - 1}, code), RunsOf(tile, code));
      SyncGroup();
    }
  }

  void EndRow(Row row, auto* out, auto& code) const {
    if (row.missing > 0) return;
    const Cursor tile = row.tile;
    if (Tile::kHasTotals && tile.ends_strip()) {
      const u32 partial = tile.strip % Base::kStrips * (2 / Tile::kParts) + group() / Tile::kParts;
      code.leave(this->PlaceOf(tile), partial, 0, BoxAlongChannels());
    }
    if constexpr (Tile::kCollects) PublishShared();
    SyncGroup();
    if constexpr (Tile::kCollects) {
      Tile::Collected::Copy(Base::Thread() % 128, collected(), out, tile.joints(),
                            RunsOf(tile, code));
    }
  }

  // Each group has those of its own channels.
  auto RunsOf(Cursor tile, auto& code) const {
    return [&code, at = this->PlaceOf(tile), first = group() * Tile::kOwnRuns](u32 number) {
      return code.run_at(at, first + number);
    };
  }

  u32 weights_[kChunks / 2][4];
};
