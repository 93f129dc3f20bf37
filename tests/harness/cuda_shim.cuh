// Enough of CUDA for a host compiler to build and run a generated kernel. Threads run one after
// another. A thread stops at the first barrier that is still closed; once all have stopped there,
// it opens, and they start again from the top.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <string.h>

#include <utility>

#include "host_launch.h"

#define __global__
#define __constant__
#define __device__
#define __grid_constant__
#define __shared__ [[gnu::section("shared_memory")]] static
#define __launch_bounds__(...)

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float4 {
  float x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

static unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned byte = selector >> 4 * i & 7;
    result |= ((byte < 4 ? a : b) >> 8 * (byte % 4) & 0xff) << 8 * i;
  }
  return result;
}

#include "attention/portable.cuh"
#include "attention/vectors.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/sizes.cuh"
#include "conv/convolution.cuh"
#include "matmul/packed.cuh"
#include "matmul/portable.cuh"
#include "row/partials.cuh"
#include "row/rows.cuh"

static HostLaunch* launch;
static int open_barriers, passed_barriers;
static jmp_buf stop_thread;
__shared__ f32 subtile_sums alignas(16)[64];
__shared__ f32 tile_sums alignas(16)[57 << 10];

// The linker marks both ends of the section, if a kernel has shared memory.
extern "C" [[gnu::weak]] char __start_shared_memory[], __stop_shared_memory[];

static void __syncthreads() {
  if (passed_barriers++ == open_barriers) _longjmp(stop_thread, 1);
}

static bool MayAccess(const void* address, size_t bytes, int first_buffer, int buffers) {
  if (reinterpret_cast<size_t>(address) % bytes != 0) {
    launch->violation = "a misaligned access";
    return false;
  }
  const void* end = static_cast<const char*>(address) + bytes;
  if (address >= __start_shared_memory && end <= __stop_shared_memory) return true;
  for (int i = first_buffer; i < first_buffer + buffers; ++i) {
    if (address >= launch->buffers[i].first && end <= launch->buffers[i].last) return true;
  }
  launch->violation = "an access out of bounds";
  return false;
}

template <int kLanes, class T>
Vector<T, kLanes> CheckedLoad(const T* from, bool mask = true) {
  return Load<kLanes>(from, mask && MayAccess(from, sizeof(T) * kLanes, 0, launch->inputs));
}

template <class T, class... Values>
void CheckedStore(T* to, Values... values) {
  if (MayAccess(to, sizeof(T) * sizeof...(Values), launch->inputs, launch->outputs)) {
    Store(to, values...);
  }
}

#define Load CheckedLoad
#define LoadNow CheckedLoad
#define Store CheckedStore

template <int kLanes, int kRows, int kBlocks, bool kStrided>
void RowLayout<kLanes, kRows, kBlocks, kStrided>::Start() {
  if (launch->threads != kLanes * kRows || launch->cluster != kBlocks) {
    launch->violation = "a launch that does not fit the row layout";
  }
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
template <int kSite, class T, class Combine>
T RowLayout<kLanes, kRows, kBlocks, kStrided>::Reduce(T value, Combine combine) {
  constexpr int kCount = kLanes * kBlocks;
  static T of_rows[kRows][kCount];
  T* values = of_rows[Row<i64>() % kRows];
  const bool arrives = passed_barriers == open_barriers;
  if (arrives) values[Lane()] = value;
  if (arrives && Lane() == kCount - 1) {
    for (int step = 1; step < kCount; step *= 2) {
      for (int i = 0; i + step < kCount; i += 2 * step) {
        values[i] = combine(values[i], values[i + step]);
      }
    }
  }
  __syncthreads();
  return values[0];
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
template <int kSite, class T, int kCount, class Combine>
Vector<T, kCount> RowLayout<kLanes, kRows, kBlocks, kStrided>::ReduceEach(Vector<T, kCount> values,
                                                                          Combine combine) {
  return Reduce<kSite>(values, [&](Vector<T, kCount> a, const Vector<T, kCount>& b) {
    for (int i = 0; i < kCount; ++i) a.lanes[i] = combine(a.lanes[i], b.lanes[i]);
    return a;
  });
}

// Returns how many threads stopped at a barrier.
static unsigned RunCluster(unsigned first_block, void (*thread)()) {
  static unsigned stopped;
  stopped = 0;
  for (blockIdx.x = first_block; blockIdx.x < first_block + launch->cluster; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < launch->threads; ++threadIdx.x) {
      passed_barriers = 0;
      if (_setjmp(stop_thread) == 0) {
        thread();
      } else {
        ++stopped;
      }
    }
  }
  return stopped;
}

static void RunGrid(HostLaunch* grid, void (*thread)()) {
  launch = grid;
  gridDim.x = grid->blocks;
  for (unsigned block = 0; block < grid->blocks; block += grid->cluster) {
    for (open_barriers = 0; const unsigned stopped = RunCluster(block, thread);) {
      if (stopped != grid->threads * grid->cluster) grid->violation = "a barrier that some skip";
      ++open_barriers;
    }
  }
}

template <class Tile>
Sum<Tile> Transformed(int row, int column, auto sum, auto transform) {
  if constexpr (Tile::kTransformWidth == 0) {
    return sum(row, column);
  } else {
    const int run = column / Tile::kTransformWidth;
    const int pair = column % 8 / 2;
    f32 own[Tile::kTransformWidth / 4];
    for (int i = 0; i < Tile::kTransformWidth / 4; ++i)
      own[i] = sum(row, run * Tile::kTransformWidth + i / 2 * 8 + pair * 2 + i % 2);
    transform(own, row, run, pair);
    return own[column % Tile::kTransformWidth / 8 * 2 + column % 2];
  }
}

// In place of a main loop: one thread calls this, and it runs each subtile as a block of its own.
template <class Tile, class Epilogue>
void RunSubtiles(const Problem& problem, auto sum, auto transform, const Epilogue& epilogue) {
  static const Epilogue* finish;
  static int row, subtile;
  static auto* const sums = reinterpret_cast<Sum<Tile>*>(subtile_sums);
  finish = &epilogue;
  HostLaunch* outer = launch;
  HostLaunch one = *outer;
  one.threads = Tile::kLanes;
  for (row = 0; row < problem.batch * problem.m; ++row) {
    for (subtile = 0; subtile < problem.n / Tile::kSubtile; ++subtile) {
      for (int i = 0; i < Tile::kSubtile; ++i)
        sums[i] = Transformed<Tile>(row, subtile * Tile::kSubtile + i, sum, transform);
      RunGrid(&one, [] { (*finish)(sums, row, subtile, threadIdx.x, true); });
    }
  }
  if (one.violation != nullptr) outer->violation = one.violation;
}

template <class Tile>
class PackedGemm {
 public:
  static void Run(const Problem& problem, OperandMatrices operands, const f16* scales, auto zeros,
                  auto transform, auto epilogue) {
    constexpr int kPerWord = 32 / Tile::kBits;
    const auto sum = [&](int row, int column) {
      const auto* a = reinterpret_cast<const f16*>(operands.a.data + row * operands.a.pitch);
      const auto* words = reinterpret_cast<const u32*>(operands.b.data + column * operands.b.pitch);
      f64 total = 0;
      for (int k = 0; k < operands.a.row_bytes / 2; ++k) {
        const int block = column * Tile::kBlocksInRow + k / Tile::kBlock;
        const f32 weight =
            DecodeWeight<Tile::kBits, false>(Load<1>(words + k / kPerWord)[0], k % kPerWord,
                                             Load<1>(scales + block)[0], zeros[block]);
        total += f64{Load<1>(a + k)[0]} * Cast<f16>(weight);
      }
      return total;
    };
    RunSubtiles<Tile>(problem, sum, transform, epilogue);
  }
};

template <class Tile>
class PortableGemm {
 public:
  static void Run(const Problem& problem, OperandMatrices operands, OperandMatrices plain,
                  auto transform, auto epilogue) {
    bool is_plain = false;
    for (int row = 0; kIsSplit && row < problem.m * (problem.a_has_batch ? problem.batch : 1);
         ++row)
      is_plain |= isnan(problem.a_units[row]);
    const auto sum = [&](int row, int column) {
      return SumAt(problem, is_plain ? plain : operands, is_plain, row / problem.m, row % problem.m,
                   column);
    };
    RunSubtiles<Tile>(problem, sum, transform, epilogue);
  }

 private:
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;

  template <class T>
  static f64 Dot(const u8* a, const u8* b, int bytes, int a_flip = 0, int b_flip = 0) {
    f64 sum = 0;
    for (int k = 0; k < bytes / sizeof(T); ++k) {
      sum += f64{Widen(reinterpret_cast<const T*>(a)[k ^ a_flip])} *
             Widen(reinterpret_cast<const T*>(b)[k ^ b_flip]) *
             (!(kIsSplit && kIsHalf<T>) || k % 64 < 32);
    }
    return sum;
  }

  static Sum<Tile> SumAt(const Problem& problem, OperandMatrices operands, bool is_plain, int batch,
                         int row, int column) {
    const u8* a = operands.a.data + batch * operands.a.batch_stride + row * operands.a.pitch;
    const u8* b = operands.b.data + problem.MatrixOfB(batch) * operands.b.batch_stride +
                  column * operands.b.pitch;
    const int bytes = operands.a.row_bytes;
    if (!MayAccess(a + bytes - 16, 16, 0, launch->inputs) ||
        !MayAccess(b + bytes - 16, 16, 0, launch->inputs)) {
      return 0;
    }
    if constexpr (kIsSame<Sum<Tile>, i32>) {
      u32 total = 0;
      for (int k = 0; k < bytes; ++k)
        total += (Tile::kOperands == Operands::kI8 ? i8(a[k]) : a[k]) * i8(b[k]);
      return total;
    }
    if (is_plain || Tile::kOperands == Operands::kTf32) return Dot<f32>(a, b, bytes);
    if (Tile::kOperands == Operands::kBf16) return Dot<bf16>(a, b, bytes);
    if (!kIsSplit) return Dot<f16>(a, b, bytes);
    const f32 sum =
        Dot<f16>(a, b, bytes) + Dot<f16>(a, b, bytes, 32) + Dot<f16>(a, b, bytes, 0, 32);
    return sum * problem.a_units[problem.a_has_batch * batch * problem.m + row] *
           problem.b_units[problem.b_has_batch * batch * problem.n + column];
  }
};

// Threads run in order, so the first leaves its total and the others add theirs.
template <int kLanes, class Total>
void Leave(Total total, Total* partial, bool exists) {
  if (!exists || !MayAccess(partial, sizeof(Total), launch->inputs + launch->outputs, 1)) return;
  if (threadIdx.x % kLanes == 0) {
    *partial = total;
  } else {
    partial->Merge(total);
  }
}

// Each thread stores what it has collected itself, which it knows by all else being poisoned.
template <int kRuns, int kPitch, int kThreads, class T, class RunAt>
void StoreRuns(T* collected, T* out, RunAt run_at) {
  using Bits = typename Word<sizeof(T)>::Type;
  for (int number = 0; number < kRuns; ++number) {
    const Run run = run_at(number);
    Bits* from =
        reinterpret_cast<Bits*>(collected) + number * kPitch + run.first % (32 / sizeof(T));
    for (int i = 0; i < run.length; ++i) {
      if (from[i] != Bits(~0ULL) &&
          MayAccess(out + run.first + i, sizeof(T), launch->inputs, launch->outputs))
        out[run.first + i] = BitCast<T>(std::exchange(from[i], ~0ULL));
    }
  }
}

// In place of a convolution's main loop: one thread calls this for each block, and it runs the
// generated code of all threads around a plain reading of the tile's tables.
template <class Tile, class Weights>
class Convolution {
 public:
  template <class Gather, class Stage, class Epilogue>
  static void Run(const Matrix& weights, PlainWeights plain, Gather gather, Stage stage,
                  Epilogue epilogue) {
    const Place at = Tile::At(blockIdx.x);
    if (!BricksBeginInThePatch()) launch->violation = "a brick beyond the patch";
    static uint4 patch[Tile::kPartUnits * 2];
    memset(tile_sums, 0xff, sizeof(tile_sums));
    Splitter splitter;
    const auto multiply = [&](auto sum_of_round) {
      ForEachSum([](f32& sum, auto...) { sum = 0; });
      for (u32 round = 0; round < Tile::kRounds; ++round) {
        memset(patch, 0xff, sizeof(patch));
        for (threadIdx.x = 0; threadIdx.x < 128 * Tile::kGroups; ++threadIdx.x) {
          for (u32 call = 0; call < Tile::kGathers; ++call)
            gather(at, round, call, patch, splitter);
        }
        ForEachSum([&](f32& sum, int phase, int place, u32 channel) {
          if (at.channel + channel >= Tile::kGroupChannels) return;
          const u8* row = weights.data + at.group * weights.batch_stride +
                          (at.channel + channel) * weights.pitch;
          sum += sum_of_round(round, phase, patch + place, reinterpret_cast<const Operand*>(row));
        });
      }
    };
    multiply([&](u32 round, int phase, const uint4* place, const Operand* row) {
      return Sum(at.pass, round, phase, place, row);
    });
    if constexpr (Tile::kIsSplit) {
      ForEachSum([](f32& sum, auto...) { sum *= kTf32SumUnit; });
      const Tf32Range range = Tf32Range::At(plain.tf32_range);
      splitter.keeps_whole = true;
      const auto plain_sum = [&](u32 round, int phase, const uint4* place, const f32* row) {
        f32 sum = 0;
        ForEachChunk<Tile>(at.pass * Tile::kPhases + phase, round, [&](u32 chunk, int k) {
          sum += PlainDot(place + chunk, row + k, range.weight_unit);
        });
        return sum;
      };
      if (splitter.largest >= range.input_limit) multiply(plain_sum);
    }
    u8* staged = reinterpret_cast<u8*>(tile_sums) + Tile::kStagedInputs;
    for (threadIdx.x = 0; threadIdx.x < 128 * Tile::kGroups; ++threadIdx.x) stage(staged);
    for (threadIdx.x = 0; threadIdx.x < 128 * Tile::kGroups; ++threadIdx.x)
      epilogue(at, tile_sums, staged);
  }

 private:
  using Operand = typename Tile::Operand;
  static constexpr int kLanes = 16 / sizeof(Operand);

  static bool BricksBeginInThePatch() {
    const u32 last = (Tile::kGroups - 1) * Tile::kGroupUnits + Tile::BrickPlace(Tile::kBricks - 1);
    for (u32 step = 0; step < Tile::FirstStep(Tile::kPhases); ++step) {
      for (const Slice slice : Tile::StepAt(step).slices) {
        if (last + slice.place() + slice.apart() >= Tile::kPartUnits * (Tile::kIsSplit ? 2 : 1))
          return false;
      }
    }
    return true;
  }

  template <class Visit>
  static void ForEachSum(Visit visit) {
    for (int i = 0; i < Tile::kGroups * Tile::kBricks * Tile::kPhases * 64; ++i) {
      const int cell = i % 64;
      const int part = i / 64 % (Tile::kBricks * Tile::kPhases);
      const int group = i / 64 / (Tile::kBricks * Tile::kPhases);
      const int staged = group * Tile::kStagedGroup + Tile::StagedPlace(part) +
                         cell / 8 * Tile::kStagedRun + cell % 8 * Tile::kStagedCell;
      const int place = group * Tile::kGroupUnits + Tile::BrickPlace(part / Tile::kPhases) +
                        cell / 8 * Tile::kBrickPitch + cell % 8;
      for (u32 channel = 0; channel < Tile::kColumns; ++channel) {
        const int index = staged + channel * Tile::kStagedChannel;
        if (4 * index >= Tile::kSharedBytes) launch->violation = "a sum beyond shared memory";
        visit(tile_sums[index], part % Tile::kPhases, place, channel);
      }
    }
  }

  static f64 Sum(u32 pass, u32 round, int phase, const uint4* place, const Operand* row) {
    f64 sum = 0;
    const u32 own = pass * Tile::kPhases + phase;
    const int unused = (Step::kSlices - Tile::Leftover(own)) % Step::kSlices;
    for (int i = Tile::FirstStep(own) * Step::kSlices;
         i + unused < Tile::FirstStep(own + 1) * Step::kSlices; ++i) {
      const Slice slice = Tile::StepAt(i / Step::kSlices).slices[i % Step::kSlices];
      const AlongK along = Tile::WeightsAt(i / Step::kSlices);
      const Operand* factors =
          row + along.first + round * along.per_round + i % Step::kSlices * 2 * kLanes;
      for (int k = 0; k < (slice.apart() == 0 ? 1 : 2) * kLanes; ++k) {
        const auto* chunk =
            reinterpret_cast<const Operand*>(place + slice.place() + k / kLanes * slice.apart());
        sum += f64{AsMultiplied(chunk[k % kLanes])} * AsMultiplied(factors[k]);
      }
    }
    return sum;
  }

  static f32 AsMultiplied(f32 value) { return BitCast<f32>(BitCast<u32>(value) & ~0x1fff); }
  static f32 AsMultiplied(auto half) { return Widen(half); }
};

// In place of attention's main loop: one thread calls this, and it takes row after row in fp64.
template <class Tile>
class PortableAttention {
 public:
  template <class Locate, class RangeOf, class Logits>
  static void Run(const AttentionProblem& problem, AttentionTensors<Tile> tensors, Locate locate,
                  RangeOf range_of, Logits logits) {
    for (int number = 0; number < problem.heads * problem.queries * problem.parts; ++number) {
      const int part = number % problem.parts;
      const int row = number / problem.parts % problem.queries;
      const int head = number / problem.parts / problem.queries;
      const HeadStarts starts = StartsOf(head, locate);
      const KeyRange masked = KeyRangeOfRow(head, row, range_of);
      const KeyRange range = masked.is_trusted ? masked : KeyRange{0, problem.keys};
      const auto logit = [&](int key) {
        f64 score = 0;
        for (int i = 0; i < Tile::kDepth; ++i) {
          score += Read(tensors.queries + starts.queries + i64{row} * problem.query_pitch, i) *
                   Read(tensors.keys + starts.keys + i64{key} * problem.key_pitch, i);
        }
        f32 pair[2] = {f32(score * Tile::kScale), f32(score * Tile::kScale)};
        if (!masked.is_plain || key < masked.begin || key >= masked.end) {
          logits(f32(score), f32(score), head, row, key & ~1, Min(key | 1, problem.keys - 1),
                 [&](auto... both) { Assign(pair, both...); });
        }
        return pair[key % 2];
      };
      f32 top = -INFINITY;
      for (int key = range.begin + part; key < range.end; key += problem.parts)
        top = fmaxf(top, logit(key));
      f64 sum = 0, sums[Tile::kWidth] = {};
      for (int key = range.begin + part; key < range.end; key += problem.parts) {
        const f64 weight = exp(f64{logit(key)} - ShiftFor(top));
        sum += weight;
        for (int i = 0; i < Tile::kWidth; ++i)
          sums[i] += weight * Read(tensors.values + starts.values + key * problem.value_pitch, i);
      }
      if (problem.parts > 1) {
        f32* partial = PartialOf<Tile>(problem, head, row, part);
        if (!MayAccess(partial + Tile::kWidth + 1, 4, launch->inputs + launch->outputs, 1)) return;
        for (int i = 0; i < Tile::kWidth; ++i) partial[i] = sums[i];
        Assign(partial + Tile::kWidth, top, f32(sum));
        continue;
      }
      for (int i = 0; i < Tile::kWidth; ++i) {
        Store(tensors.result + starts.result + i64{row} * problem.result_pitch + i,
              Normalized<Tile>(sums[i], Normalizer<Tile>(sum)));
      }
    }
  }

 private:
  static f64 Read(const typename Tile::Operand* row, int column) {
    if (reinterpret_cast<size_t>(row) % 16 != 0) launch->violation = "a misaligned row";
    return Load<1>(row + column)[0];
  }
};

template <class Tile>
using VectorAttention = PortableAttention<Tile>;

template <class... Parameters>
void CallKernel(void (*kernel)(Parameters...)) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<Parameters*>(launch->parameters[kIndex])...);
  }(std::index_sequence_for<Parameters...>());
}
