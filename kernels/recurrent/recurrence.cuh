// All steps of a recurrence in one kernel. A cluster takes a few rows of the batch, and its blocks
// share out the units, whose weights stay on chip. After a step each block sends its units' values
// to all, so nothing waits for global memory.
//
// A kernel describes itself in a struct, `Tile` here:
//   Weight            How the weights are stored: [matrices, kColumns, kUnits].
//   kUnits, kColumns  The sizes of the state, and of its product with the weights.
//   kGates, Column    How many columns a unit reads, and which.
//   kStates, kFed     The values that a unit carries, and the one that is multiplied.
//   kBlocks, kOwn     Of a cluster, and the units of each.
//   kRows             Of a cluster.
//   kParts            The neighbouring threads that share a unit's sums.
//   kChunks, kHeld    A thread has so many runs of 4 weights for each gate, some in registers.
// And in two functions:
//   first(at, give)                               calls give(first states...).
//   cell(at, step, sums, states, multiply, give)  calls multiply() before it reads the sums, and
//                                                 give(next states...).
#pragma once

#include "common/launch.cuh"
#if __CUDA_ARCH__ >= 900
#include "common/hopper.cuh"
#endif

// Always in range.
struct Cell {
  int matrix, row, unit;
  bool stores;  // In one thread for each that exists.
};

template <class Tile>
class Recurrence {
  using Weight = typename Tile::Weight;
  using States = f32[Tile::kStates];

 public:
  static void Run(const Weight* weights, int rows, int steps, auto first, auto cell) {
    extern __shared__ __align__(1024) u8 shared[];
    Recurrence recurrence(*reinterpret_cast<Memory*>(shared), rows);
    recurrence.Start();
    AwaitEarlierKernels();
    recurrence.LoadWeights(weights);
    States states;
    const auto give = [&](auto... next) {
      int i = 0;
      ((states[i++] = next), ...);
    };
    first(recurrence.at_, give);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      recurrence.Send(step, states[Tile::kFed]);
      f32 sums[Tile::kGates];
      const auto multiply = [&] { recurrence.Multiply(step, sums); };
      cell(recurrence.at_, step, sums, states, multiply, give);
    }
  }

 private:
  static constexpr int kThreads = Tile::kOwn * Tile::kParts;
  static constexpr int kSent = Tile::kBlocks * Tile::kOwn;
  static constexpr int kRead = 4 * Tile::kChunks * Tile::kParts;
  static constexpr int kSpilled = Tile::kChunks - Tile::kHeld;
  // The threads that end with the sums of one row.
  static constexpr int kTwins = Tile::kParts / Tile::kRows;
  using Chunk = Vector<Weight, 4>;

  struct Memory {
    // A step reads one half while the next step's values arrive in the other.
    float4 values[2][Tile::kRows][(kSent > kRead ? kSent : kRead) / 4];
#if __CUDA_ARCH__ >= 900
    Barrier arrived[2];
#endif
    alignas(16) Chunk spilled[kSpilled > 0 ? kSpilled* Tile::kGates* kThreads : 1];
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes && kThreads % 32 == 0 && Tile::kOwn % 4 == 0);

  static int Part() { return threadIdx.x % Tile::kParts; }
  static int Unit() { return blockIdx.x % Tile::kBlocks * Tile::kOwn + threadIdx.x / Tile::kParts; }

  Recurrence(Memory& memory, int rows) : memory_(memory) {
    const int tiles = (rows + Tile::kRows - 1) / Tile::kRows;
    const int cluster = blockIdx.x / Tile::kBlocks;
    const int row = cluster % tiles * Tile::kRows + Part() / kTwins;
    at_ = {cluster / tiles, min(row, rows - 1), min(Unit(), Tile::kUnits - 1),
           row < rows && Unit() < Tile::kUnits && Part() % kTwins == 0};
  }

  void Start() {
    for (auto& half : memory_.values) {
      for (auto& row : half) {
        for (int i = kSent / 4 + threadIdx.x; i < kRead / 4; i += kThreads) row[i] = {};
      }
    }
#if __CUDA_ARCH__ >= 900
    if constexpr (Tile::kBlocks > 1) {
      if (threadIdx.x < 2) memory_.arrived[threadIdx.x].Init(1);
      PublishBarriers();
      SyncCluster();
    }
#endif
    __syncthreads();
  }

  Chunk& Spilled(int chunk, int gate) const {
    return memory_.spilled[((chunk - Tile::kHeld) * Tile::kGates + gate) * kThreads + threadIdx.x];
  }

  static Chunk LoadChunk(const Weight* column, int chunk) {
    const int first = (chunk * Tile::kParts + Part()) * 4;
    if constexpr (Tile::kUnits % 4 == 0) return Load<4>(column + first, first < Tile::kUnits);
    Chunk loaded = {};
    for (int i = 0; i < 4 && first + i < Tile::kUnits; ++i) loaded.lanes[i] = column[first + i];
    return loaded;
  }

  void LoadWeights(const Weight* weights) {
#pragma unroll
    for (int gate = 0; gate < Tile::kGates; ++gate) {
      const Weight* column =
          weights +
          (i64{at_.matrix} * Tile::kColumns + Tile::Column(at_.unit, gate)) * Tile::kUnits;
#pragma unroll
      for (int chunk = 0; chunk < Tile::kHeld; ++chunk) {
        const Chunk loaded = LoadChunk(column, chunk);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          held_[chunk][gate][i] = loaded[i];
          asm volatile("" : "+f"(held_[chunk][gate][i]));
        }
      }
      for (int chunk = Tile::kHeld; chunk < Tile::kChunks; ++chunk)
        Spilled(chunk, gate) = LoadChunk(column, chunk);
    }
  }

  // The threads of 4 units gather their values, and share out the blocks to send them to.
  void Send(int step, f32 own) {
    constexpr int kGroup = 4 * Tile::kParts;
    if (Unit() >= Tile::kUnits) own = 0;
    const auto of_unit = [&](int i) {
      return __shfl_sync(~0U, own, i * Tile::kParts + Part(), kGroup);
    };
    const float4 four = {of_unit(0), of_unit(1), of_unit(2), of_unit(3)};
    float4* place = &memory_.values[step % 2][Part() / kTwins][Unit() / 4];
    const int sender = Unit() % 4 * kTwins + Part() % kTwins;
    if constexpr (Tile::kBlocks == 1) {
      if (sender == 0) *place = four;
    } else {
#if __CUDA_ARCH__ >= 900
      Barrier& arrived = memory_.arrived[step % 2];
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; block += 4 * kTwins) {
        if (block + sender < Tile::kBlocks) arrived.SendTo(block + sender, place, four);
      }
      if (threadIdx.x == 0) arrived.ArriveExpecting(Tile::kRows * kSent * sizeof(f32));
#endif
    }
  }

  void AwaitValues(int step) {
    if constexpr (Tile::kBlocks == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if constexpr (Tile::kBlocks > 1) memory_.arrived[step % 2].Wait(step / 2);
#endif
  }

  using Partials = f32[Tile::kRows][Tile::kGates];

  void AddChunk(int step, int chunk, auto weights_of, Partials& partials) const {
    float4 values[Tile::kRows];
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row)
      values[row] = memory_.values[step % 2][row][chunk * Tile::kParts + Part()];
#pragma unroll
    for (int gate = 0; gate < Tile::kGates; ++gate) {
      const auto weights = weights_of(gate);
#pragma unroll
      for (int row = 0; row < Tile::kRows; ++row) {
        const auto& [x, y, z, w] = values[row];
        f32& sum = partials[row][gate];
        sum = fma(w, weights[3], fma(z, weights[2], fma(y, weights[1], fma(x, weights[0], sum))));
      }
    }
  }

  void Multiply(int step, f32 (&sums)[Tile::kGates]) {
    Partials partials = {};
    AwaitValues(step);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kHeld; ++chunk)
      AddChunk(step, chunk, [&](int gate) { return +held_[chunk][gate]; }, partials);
#pragma unroll 4
    for (int chunk = Tile::kHeld; chunk < Tile::kChunks; ++chunk) {
      const auto load = [&](int gate) { return Load<4>(Spilled(chunk, gate).lanes); };
      AddChunk(step, chunk, load, partials);
    }
    // Each exchange halves the rows that a thread has, until one is left.
#pragma unroll
    for (int apart = Tile::kParts / 2; apart > 0; apart /= 2) {
      const int kept = apart / kTwins;
      const bool is_upper = (Part() & apart) != 0;
#pragma unroll
      for (int row = 0; row < max(kept, 1); ++row) {
#pragma unroll
        for (int gate = 0; gate < Tile::kGates; ++gate) {
          const f32 lower = partials[row][gate], upper = partials[row + kept][gate];
          partials[row][gate] =
              (is_upper ? upper : lower) + __shfl_xor_sync(~0U, is_upper ? lower : upper, apart);
        }
      }
    }
#pragma unroll
    for (int gate = 0; gate < Tile::kGates; ++gate) sums[gate] = partials[0][gate];
  }

  Memory& memory_;
  Cell at_;
  f32 held_[Tile::kHeld][Tile::kGates][4];
};
