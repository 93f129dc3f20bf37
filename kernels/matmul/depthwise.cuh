// A pointwise convolution and the depthwise one behind it, as in an inverted residual. A block
// multiplies the pixels that one tile of the result reads, halo included, and keeps them in shared
// memory. Each thread then takes a pair of channels through strips of the tile.
//
// `Tile` has:
//   Operand, kOperands     The 16-bit type of both convolutions.
//   kDepth, kChannels      Of the pointwise one: its inputs and its outputs.
//   kColumns               The channels in a tile.
//   kTaps, kStrides, kDilations, kPads   Of the depthwise one.
//   kOutputs, kStrip       In a tile, and in one thread at once.
//   kPitch                 The bytes of a pixel, before and after it is multiplied, and of a
//   filter. kThreads, kHasWeights
#pragma once

#include "common/ampere.cuh"
#include "common/launch.cuh"

struct Area {
  int height, width;
};

struct DepthwiseTile {
  int image, top, left, channel;
  Area input, output;  // Of the whole image.
};

template <class Tile>
class PointwiseDepthwise {
 public:
  // Each function takes a pair of channels. taps(pair, give) gives the two weights of each tap.
  // activate(first, second, y, x, pair, give) gives what follows from two sums of the matmul, and
  // finish(first, second, y, x, pair) stores what follows from two of the depthwise convolution.
  template <class Taps, class Activate, class Finish>
  static void Run(const DepthwiseTile& at, const OperandMatrices& operands, Taps taps,
                  Activate activate, Finish finish) {
    extern __shared__ __align__(1024) u8 shared[];
    u8* const pixels = shared + kFilters * Tile::kPitch;
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
    CopyVectors<kFilters>(shared, operands.b, [&](int row) {
      return Row{at.channel + row, at.channel + row < Tile::kChannels};
    });
    const int pair = at.channel / 2 + threadIdx.x % kPairs;
    Pair weights[kTapCount];
    taps(min(pair, Tile::kChannels / 2 - 1), [&](auto... given) {
      const typename Tile::Operand all[] = {AsOperand(given)...};
#pragma unroll
      for (int tap = 0; tap < kTapCount; ++tap) weights[tap] = {{all[2 * tap], all[2 * tap + 1]}};
    });
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
    CopyVectors<kPlaces>(pixels, operands.a, [&](int place) {
      const auto [y, x, exists] = PixelAt(at, place);
      return Row{(at.image * at.input.height + y) * at.input.width + x, exists};
    });
    CommitCopies();
    AwaitCopies<0>();
    __syncthreads();
#pragma unroll 1
    for (int first = threadIdx.x / 32 * 16; first < kPlaces; first += Tile::kThreads / 2)
      Multiply(at, first, shared, pixels + first * Tile::kPitch, activate);
    __syncthreads();
    if (threadIdx.x >= kStripsAtOnce * kPairs || pair >= Tile::kChannels / 2) return;
#pragma unroll 1
    for (u32 strip = threadIdx.x / kPairs; strip < kStrips; strip += kStripsAtOnce)
      Convolve(at, strip, pair, pixels, weights, finish);
  }

 private:
  using Pair = Vector<typename Tile::Operand, 2>;
  static constexpr Area Reach(Area outputs) {
    return {(outputs.height - 1) * Tile::kStrides.height +
                (Tile::kTaps.height - 1) * Tile::kDilations.height + 1,
            (outputs.width - 1) * Tile::kStrides.width +
                (Tile::kTaps.width - 1) * Tile::kDilations.width + 1};
  }
  static constexpr int kPatchHeight = Reach(Tile::kOutputs).height;
  static constexpr int kPatchWidth = Reach(Tile::kOutputs).width;
  static constexpr int kStripRows = Reach(Tile::kStrip).height;
  static constexpr int kPlaces = CeilDiv(kPatchHeight * kPatchWidth, 16) * 16;
  static constexpr int kFilters = CeilDiv(Tile::kColumns, 16) * 16;
  static constexpr int kSlices = CeilDiv(Tile::kDepth, 16);
  static constexpr int kTapCount = Tile::kTaps.height * Tile::kTaps.width;
  static constexpr u32 kPairs = Tile::kColumns / 2;
  static constexpr u32 kStripsAcross = Tile::kOutputs.width / Tile::kStrip.width;
  static constexpr u32 kStrips = Tile::kOutputs.height / Tile::kStrip.height * kStripsAcross;
  static constexpr u32 kStripsAtOnce = Tile::kThreads / kPairs;
  static_assert((kFilters + kPlaces) * Tile::kPitch <= Tile::kSharedBytes);

  struct Row {
    int number;
    bool exists;
  };
  // One that does not exist has the place of one that does.
  struct Pixel {
    int y, x;
    bool exists;
  };

  // A weight that was loaded is one already, so nothing waits for it yet.
  static auto AsOperand(typename Tile::Operand weight) { return weight; }
  static auto AsOperand(f32 weight) { return Narrow<typename Tile::Operand>(weight); }

  static Pixel PixelAt(const DepthwiseTile& at, u32 place) {
    const int y = at.top * Tile::kStrides.height - Tile::kPads.height + int(place / kPatchWidth);
    const int x = at.left * Tile::kStrides.width - Tile::kPads.width + int(place % kPatchWidth);
    const bool exists = u32(y) < u32(at.input.height) && u32(x) < u32(at.input.width);
    return {exists ? y : 0, exists ? x : 0, exists};
  }

  // What does not exist becomes zeros.
  template <int kRows, class RowAt>
  static void CopyVectors(u8* to, const Matrix& from, RowAt row_at) {
    constexpr u32 kVectors = 2 * kSlices;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < kRows * kVectors; i += Tile::kThreads) {
      const Row row = row_at(i / kVectors);
      const int offset = i % kVectors * 16;
      CopyVector(to + i / kVectors * Tile::kPitch + offset,
                 from.data +
                     (row.exists && offset < from.row_bytes ? row.number * from.pitch + offset : 0),
                 row.exists && offset < from.row_bytes);
    }
  }

  // A warp replaces 16 pixels by their results, or by the zeros of the padding.
  template <class Activate>
  static void Multiply(const DepthwiseTile& at, int first, const u8* filters, u8* rows,
                       Activate activate) {
    const u32 lane = threadIdx.x % 32;
    const u32 fragment = lane % 16 * Tile::kPitch + lane / 16 * 16;
    u32 a[kSlices][4];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      LoadFragment(rows + fragment + slice * kSliceBytes, a[slice]);
    __syncwarp();
    const Pixel own[] = {PixelAt(at, first + lane / 4), PixelAt(at, first + lane / 4 + 8)};
#pragma unroll
    for (int left = 0; left < Tile::kColumns; left += 16) {
      f32 sums[8] = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        u32 b[4];
        LoadFragment(filters + left * Tile::kPitch + fragment + slice * kSliceBytes, b);
        Mma<Tile::kOperands>(a[slice], b, sums);
      }
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (left + i / 4 * 8 >= Tile::kColumns) break;
        const int in_tile = left / 2 + i / 4 * 4 + lane % 4;
        const int pair = at.channel / 2 + in_tile;
        const Pixel& pixel = own[i / 2 % 2];
        activate(
            sums[i], sums[i + 1], pixel.y, pixel.x,
            Tile::kChannels % Tile::kColumns == 0 ? pair : min(pair, Tile::kChannels / 2 - 1),
            [&](auto low, auto high) {
              const u32 both = NarrowPair<typename Tile::Operand>(Widen(low), Widen(high));
              reinterpret_cast<u32*>(rows + (lane / 4 + i / 2 % 2 * 8) * Tile::kPitch)[in_tile] =
                  pixel.exists ? both : 0;
            });
      }
    }
  }

  // It goes through the rows of the input, so that few of their values are held at once.
  template <class Finish>
  static void Convolve(const DepthwiseTile& at, u32 strip, int pair, const u8* pixels,
                       const Pair (&weights)[kTapCount], Finish finish) {
    constexpr int kHeight = Tile::kStrip.height, kWidth = Tile::kStrip.width;
    const int down = strip / kStripsAcross * kHeight, across = strip % kStripsAcross * kWidth;
    if (at.top + down >= at.output.height || at.left + across >= at.output.width) return;
    const u8* corner =
        pixels + threadIdx.x % kPairs * sizeof(Pair) +
        (down * Tile::kStrides.height * kPatchWidth + across * Tile::kStrides.width) * Tile::kPitch;
    f32 sums[kHeight * kWidth][2] = {};
#pragma unroll
    for (int i = 0; i < kStripRows * kHeight; ++i) {
      const int row = i / kHeight, y = i % kHeight;
      const int reach = row - y * Tile::kStrides.height;
      const int tap_row = reach / Tile::kDilations.height;
      if (reach < 0 || reach % Tile::kDilations.height != 0 || tap_row >= Tile::kTaps.height)
        continue;
#pragma unroll
      for (int j = 0; j < kWidth * Tile::kTaps.width; ++j) {
        const int x = j % kWidth, tap = j / kWidth;
        const int column = x * Tile::kStrides.width + tap * Tile::kDilations.width;
        const Pair values = BitCast<Pair>(
            *reinterpret_cast<const u32*>(corner + (row * kPatchWidth + column) * Tile::kPitch));
        for (int half = 0; half < 2; ++half) {
          f32& sum = sums[y * kWidth + x][half];
          sum = fma(values[half], weights[tap_row * Tile::kTaps.width + tap][half], sum);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int y = at.top + down + i / kWidth, x = at.left + across + i % kWidth;
      if (y < at.output.height && x < at.output.width) finish(sums[i][0], sums[i][1], y, x, pair);
    }
  }
};

// An epilogue's first instructions would otherwise wait for the numbers of their channels.
template <class Tile, class T>
inline void PrefetchChannels(const T* numbers, const DepthwiseTile& at) {
  const int column = threadIdx.x * (32 / sizeof(T));
  if (column < Tile::kColumns && at.channel + column < Tile::kChannels)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(numbers + at.channel + column));
}
