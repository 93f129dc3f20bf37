// A depthwise convolution with a pointwise one in front of it, behind it, or both, as in an
// inverted residual. A block multiplies the pixels that one tile of the result reads, halo
// included, and keeps them in shared memory. Each thread then takes a pair of channels through
// strips of the tile. A tile that is projected has all channels, and they go through shared memory
// once more.
//
// `Tile` has:
//   Operand, kOperands     The 16-bit type of all convolutions.
//   kDepth, kProjected     The channels in front of the first pointwise one and behind the second,
//                          or 0 where there is none.
//   kChannels, kColumns    Of the depthwise one: in all, and in a tile.
//   kTaps, kStrides, kDilations, kPads   Of the same.
//   kOutputs, kStrip       In a tile, and in one thread at once.
//   kThreads, kHasWeights
#pragma once

#include "common/launch.cuh"
#include "matmul/problem.cuh"

#ifdef __CUDA_ARCH__
#include "common/ampere.cuh"
#endif

struct Area {
  int height, width;
};

struct DepthwiseTile {
  int image, top, left, channel;
  Area input, output;  // Of the whole image.
};

struct DepthwiseMatrices {
  Matrix pixels, expansion, projection;
};

template <class Tile>
class PointwiseDepthwise {
 public:
  // The first three take a pair of channels. taps(pair, give) gives the two weights of each tap.
  // activate(first, second, y, x, pair, give) gives what follows from two sums of the expansion.
  // finish(first, second, y, x, pair, give) stores what follows from two of the depthwise
  // convolution, or gives it to the projection. project(sums, y, x, quad, exists) stores from four
  // of that.
  template <class Taps, class Activate, class Finish, class Project>
  static void Run(const DepthwiseTile& at, const DepthwiseMatrices& matrices, Taps taps,
                  Activate activate, Finish finish, Project project) {
    u8* const filters = DynamicShared();
    u8* const pixels = filters + kFiltersBytes;
    u8* const projection = pixels + kPlaces * kPitch;
    u8* const convolved = projection + kProjections * kWidePitch;
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
    if constexpr (kExpands) {
      CopyVectors<kFilters, kSlices, kFilterPitch>(filters, matrices.expansion, 0, [&](int row) {
        return Row{at.channel + row, at.channel + row < Tile::kChannels};
      });
    }
    if constexpr (kProjects) {
      // In an order that gives each thread four neighbouring sums.
      CopyVectors<kProjections, kWideSlices, kWidePitch>(
          projection, matrices.projection, 0, [](int row) {
            const int channel = row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
            return Row{channel, channel < Tile::kProjected};
          });
    }
    const int pair = at.channel / 2 + threadIdx.x % kPairs;
    Pair weights[kTapCount];
    taps(min(pair, Tile::kChannels / 2 - 1), [&](auto... given) {
      const typename Tile::Operand all[] = {AsOperand(given)...};
#pragma unroll
      for (int tap = 0; tap < kTapCount; ++tap) weights[tap] = {{all[2 * tap], all[2 * tap + 1]}};
    });
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
    CopyVectors<kPlaces, kExpands ? kSlices : kWideSlices, kPitch>(
        pixels, matrices.pixels, kExpands ? 0 : at.channel * 2, [&](int place) {
          const auto [y, x, exists] = PixelAt(at, place);
          return Row{(at.image * at.input.height + y) * at.input.width + x, exists};
        });
    CommitCopies();
    if constexpr (kProjects && Tile::kColumns < kFilters) {
      for (int cell = threadIdx.x; cell < kCells; cell += Tile::kThreads)
        *reinterpret_cast<uint4*>(convolved + cell * kWidePitch + Tile::kColumns * 2) = {};
    }
    AwaitCopies<0>();
    __syncthreads();
    if constexpr (kExpands) {
#pragma unroll 1
      for (int first = threadIdx.x / 32 * 16; first < kPlaces; first += Tile::kThreads / 2)
        Multiply(at, first, filters, pixels + first * kPitch, activate);
      __syncthreads();
    }
    if (threadIdx.x < kStripsAtOnce * kPairs && pair < Tile::kChannels / 2) {
#pragma unroll 1
      for (u32 strip = threadIdx.x / kPairs; strip < kStrips; strip += kStripsAtOnce)
        Convolve(at, strip, pair, pixels, weights, convolved, finish);
    }
    if constexpr (kProjects) {
      __syncthreads();
      // Without branches, the loads of several items wait for memory together.
      constexpr int kItems = kCells / 16 * (kProjections / 16), kWarps = Tile::kThreads / 32;
      if (threadIdx.x / 32 >= kItems) return;
      constexpr int kUnroll = kWideSlices > 8 ? 2 : 4;
#pragma unroll kUnroll
      for (int first = 0; first < kItems; first += kWarps) {
        const u32 own = first + threadIdx.x / 32, item = min(own, kItems - 1U);
        ProjectCells(at, item / (kProjections / 16) * 16, item % (kProjections / 16) * 16,
                     own < kItems, convolved, projection, project);
      }
    }
  }

 private:
  using Pair = Vector<typename Tile::Operand, 2>;
  static constexpr bool kExpands = Tile::kDepth > 0, kProjects = Tile::kProjected > 0;
  // An odd number of vectors spreads the rows of a fragment over all banks.
  static constexpr int PitchOf(int elements) { return 16 * (elements / 8 | 1); }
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
  static constexpr int kWideSlices = kFilters / 16;
  static constexpr int kCells =
      kProjects ? CeilDiv(Tile::kOutputs.height * Tile::kOutputs.width, 16) * 16 : 0;
  static constexpr int kProjections = CeilDiv(Tile::kProjected, 16) * 16;
  static constexpr int kFilterPitch = PitchOf(16 * kSlices), kWidePitch = PitchOf(kFilters);
  // Of a pixel, before and after it is multiplied.
  static constexpr int kPitch =
      !kExpands ? kWidePitch
                : PitchOf(16 * kSlices > Tile::kColumns ? 16 * kSlices : Tile::kColumns);
  static constexpr int kFiltersBytes = kExpands ? kFilters * kFilterPitch : 0;
  static_assert(kFiltersBytes + kPlaces * kPitch + (kProjections + kCells) * kWidePitch <=
                Tile::kSharedBytes);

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
  template <int kRows, int kRowSlices, int kRowPitch, class RowAt>
  static void CopyVectors(u8* to, const Matrix& from, int first_byte, RowAt row_at) {
    constexpr u32 kVectors = 2 * kRowSlices;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < kRows * kVectors; i += Tile::kThreads) {
      const Row row = row_at(i / kVectors);
      const int offset = first_byte + i % kVectors * 16;
      CopyVector(to + i / kVectors * kRowPitch + i % kVectors * 16,
                 from.data +
                     (row.exists && offset < from.row_bytes ? row.number * from.pitch + offset : 0),
                 row.exists && offset < from.row_bytes);
    }
  }

  // What a thread names of 16 rows.
  template <int kRowPitch>
  static const u8* FragmentOf(const u8* rows) {
    return rows + threadIdx.x % 16 * kRowPitch + threadIdx.x % 32 / 16 * 16;
  }

  // A warp replaces 16 pixels by their results, or by the zeros of the padding.
  template <class Activate>
  static void Multiply(const DepthwiseTile& at, int first, const u8* filters, u8* rows,
                       Activate activate) {
    const u32 lane = threadIdx.x % 32;
    u32 a[kSlices][4];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      LoadFragment(FragmentOf<kPitch>(rows) + slice * kSliceBytes, a[slice]);
    __syncwarp();
    const Pixel own[] = {PixelAt(at, first + lane / 4), PixelAt(at, first + lane / 4 + 8)};
#pragma unroll
    for (int left = 0; left < Tile::kColumns; left += 16) {
      f32 sums[8] = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        u32 b[4];
        LoadFragment(FragmentOf<kFilterPitch>(filters + left * kFilterPitch) + slice * kSliceBytes,
                     b);
        Mma<Tile::kOperands>(a[slice], b, sums);
      }
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (left + i / 4 * 8 >= Tile::kColumns) break;
        const int in_tile = left / 2 + i / 4 * 4 + lane % 4;
        const int pair = at.channel / 2 + in_tile;
        const Pixel& pixel = own[i / 2 % 2];
        activate(sums[i], sums[i + 1], pixel.y, pixel.x,
                 Tile::kChannels % Tile::kColumns == 0 ? pair : min(pair, Tile::kChannels / 2 - 1),
                 [&](auto low, auto high) {
                   const u32 both = NarrowPair<typename Tile::Operand>(Widen(low), Widen(high));
                   reinterpret_cast<u32*>(rows + (lane / 4 + i / 2 % 2 * 8) * kPitch)[in_tile] =
                       pixel.exists ? both : 0;
                 });
      }
    }
  }

  // It goes through the rows of the input, so that few of their values are held at once.
  template <class Finish>
  static void Convolve(const DepthwiseTile& at, u32 strip, int pair, const u8* pixels,
                       const Pair (&weights)[kTapCount], u8* convolved, Finish finish) {
    constexpr int kHeight = Tile::kStrip.height, kWidth = Tile::kStrip.width;
    const int down = strip / kStripsAcross * kHeight, across = strip % kStripsAcross * kWidth;
    if (at.top + down >= at.output.height || at.left + across >= at.output.width) return;
    const u8* corner =
        pixels + threadIdx.x % kPairs * sizeof(Pair) +
        (down * Tile::kStrides.height * kPatchWidth + across * Tile::kStrides.width) * kPitch;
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
            *reinterpret_cast<const u32*>(corner + (row * kPatchWidth + column) * kPitch));
        for (int half = 0; half < 2; ++half) {
          f32& sum = sums[y * kWidth + x][half];
          sum = fma(values[half], weights[tap_row * Tile::kTaps.width + tap][half], sum);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int y = at.top + down + i / kWidth, x = at.left + across + i % kWidth;
      // Where the strips divide constant sizes, no branch is left between the outputs.
      if ((at.output.height % kHeight != 0 && y >= at.output.height) ||
          (at.output.width % kWidth != 0 && x >= at.output.width))
        continue;
      finish(sums[i][0], sums[i][1], y, x, pair, [&](auto low, auto high) {
        const int cell = (down + i / kWidth) * Tile::kOutputs.width + across + i % kWidth;
        reinterpret_cast<u32*>(convolved + cell * kWidePitch)[pair] =
            NarrowPair<typename Tile::Operand>(Widen(low), Widen(high));
      });
    }
  }

  // A warp takes 16 cells of the tile, and 16 channels of the result.
  template <class Project>
  static void ProjectCells(const DepthwiseTile& at, u32 first, u32 left, bool has_item,
                           const u8* convolved, const u8* projection, Project project) {
    f32 sums[8] = {};
#pragma unroll
    for (int slice = 0; slice < kWideSlices; ++slice) {
      u32 a[4], b[4];
      LoadFragment(FragmentOf<kWidePitch>(convolved + first * kWidePitch) + slice * kSliceBytes, a);
      LoadFragment(FragmentOf<kWidePitch>(projection + left * kWidePitch) + slice * kSliceBytes, b);
      Mma<Tile::kOperands>(a, b, sums);
    }
    const int quad = left / 4 + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 cell = first + half * 8 + threadIdx.x % 32 / 4, down = cell / Tile::kOutputs.width;
      const int y = at.top + down, x = at.left + cell % Tile::kOutputs.width;
      const f32 own[] = {sums[2 * half], sums[2 * half + 1], sums[2 * half + 4],
                         sums[2 * half + 5]};
      project(own, min(y, at.output.height - 1), min(x, at.output.width - 1),
              min(quad, Tile::kProjected / 4 - 1),
              has_item & (down < Tile::kOutputs.height) & (y < at.output.height) &
                  (x < at.output.width) & (quad < Tile::kProjected / 4));
    }
  }
};

// An epilogue's first instructions would otherwise wait for the numbers of their channels.
template <class T>
inline void PrefetchChannels(const T* numbers, int first, int end) {
#ifdef __CUDA_ARCH__
  const int channel = first + threadIdx.x * (32 / sizeof(T));
  if (channel < end) asm volatile("prefetch.global.L1 [%0];" ::"l"(numbers + channel));
#endif
}
