#include "codegen/conv/patch_layout.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace opf {
namespace {

using Chunk = PatchLayout::Chunk;

struct AxisTap {
  int64_t index, phase;
  int64_t offset;  // Of its input, from the cell's first.
  int64_t shift = 0, residue = 0;
};

// Fills in how `axis` is laid out, and tells where each tap of each phase reads.
std::vector<AxisTap> PlaceTaps(const ConvShape& conv, size_t spatial, int64_t multiple,
                               PatchAxis& axis) {
  const int64_t stride = conv.strides[spatial];
  axis.input = (conv.transposed ? conv.narrow : conv.wide)[spatial];
  axis.output = (conv.transposed ? conv.wide : conv.narrow)[spatial];
  axis.phases = axis.stride = multiple;
  (conv.transposed ? axis.phases : axis.stride) *= stride;
  std::vector<AxisTap> taps;
  for (int64_t least = 0; least < multiple; ++least) {
    for (int64_t tap = 0; tap < conv.kernel[spatial]; ++tap) {
      const int64_t offset = tap * conv.dilations[spatial] - conv.pads[spatial];
      const int64_t rest = FloorMod(offset, stride);
      taps.push_back(conv.transposed
                         ? AxisTap{tap, least * stride + rest, least - (offset - rest) / stride}
                         : AxisTap{tap, least, least * stride + offset});
    }
  }
  // Counted from the first tap, the halo is least. But the vectors of a row must stay aligned.
  const int64_t origin = multiple > 1 && spatial + 1 < conv.kernel.size()
                             ? std::ranges::min(taps, {}, &AxisTap::offset).offset
                             : 0;
  for (AxisTap& tap : taps) {
    tap.residue = origin + FloorMod(tap.offset - origin, axis.stride);
    tap.shift = (tap.offset - tap.residue) / axis.stride;
  }
  axis.first_shift = std::ranges::min(taps, {}, &AxisTap::shift).shift;
  axis.first_residue = std::ranges::min(taps, {}, &AxisTap::residue).residue;
  int64_t step = 0;
  for (const AxisTap& tap : taps) step = std::gcd(step, tap.residue - axis.first_residue);
  axis.residue_step = std::max<int64_t>(step, 1);
  for (AxisTap& tap : taps) {
    tap.shift -= axis.first_shift;
    tap.residue = (tap.residue - axis.first_residue) / axis.residue_step;
    axis.halo = std::max(axis.halo, tap.shift);
    axis.residues = std::max(axis.residues, tap.residue + 1);
  }
  return taps;
}

// A plane, read at a shift along the width. `weights` count the taps of one row.
struct RowChunk {
  int64_t phase, plane, shift;
  std::vector<std::pair<int64_t, int64_t>> channel_and_tap;  // A tap may be kZero.
};

std::vector<RowChunk> OneTapInEachChunk(const std::vector<AxisTap>& taps, PatchLayout& layout) {
  const PatchAxis& width = layout.axes[2];
  layout.bundle_channels = std::min(layout.lanes(), layout.input_channels);
  for (int64_t residue = 0; residue < width.residues; ++residue) {
    auto& plane = layout.planes.emplace_back();
    for (int64_t channel = 0; channel < layout.bundle_channels; ++channel)
      plane.push_back({channel, width.first_residue + residue * width.residue_step});
  }
  std::vector<RowChunk> chunks;
  for (const AxisTap& tap : taps) {
    RowChunk& chunk = chunks.emplace_back(RowChunk{tap.phase, tap.residue, tap.shift});
    for (int64_t channel = 0; channel < layout.bundle_channels; ++channel)
      chunk.channel_and_tap.emplace_back(channel, tap.index);
  }
  return chunks;
}

Ints DistinctOffsets(const std::vector<AxisTap>& taps) {
  std::set<int64_t> offsets;
  for (const AxisTap& tap : taps) offsets.insert(tap.offset);
  return {offsets.begin(), offsets.end()};
}

// The taps of a row lie side by side in the planes, so that few channels fill the lanes.
std::vector<RowChunk> PackTaps(const std::vector<AxisTap>& taps, PatchLayout& layout) {
  layout.axes[2].first_shift = layout.axes[2].halo = 0;
  layout.bundle_channels = layout.input_channels;
  const Ints offsets = DistinctOffsets(taps);
  for (int64_t lane = 0; lane < layout.input_channels * std::ssize(offsets); ++lane) {
    if (lane % layout.lanes() == 0) layout.planes.emplace_back();
    layout.planes.back().push_back({lane / std::ssize(offsets), offsets[lane % offsets.size()]});
  }
  std::vector<RowChunk> chunks;
  for (int64_t phase = 0; phase < layout.axes[2].phases; ++phase) {
    for (int64_t plane = 0; plane < std::ssize(layout.planes); ++plane) {
      RowChunk& chunk = chunks.emplace_back(RowChunk{phase, plane, 0});
      for (const PatchLayout::Lane& lane : layout.planes[plane]) {
        const auto tap = std::ranges::find_if(taps, [&](const AxisTap& own) {
          return own.phase == phase && own.offset == lane.residue;
        });
        chunk.channel_and_tap.emplace_back(lane.channel,
                                           tap == taps.end() ? PatchLayout::kZero : tap->index);
      }
    }
  }
  return chunks;
}

std::vector<PatchLayout::Slice> PairUp(std::vector<Chunk> chunks, bool is_split) {
  using enum PatchLayout::Term;
  std::ranges::sort(chunks, {},
                    [](const Chunk& c) { return std::tie(c.bundle, c.plane, c.shift); });
  std::vector<PatchLayout::Slice> slices;
  // The small terms come first, while there is little in the sums for tensor cores to truncate.
  for (const auto term :
       is_split ? std::vector{kLowImage, kLowWeights, kHigh} : std::vector{kHigh}) {
    for (size_t i = 0; i < chunks.size(); i += 2) {
      slices.push_back({chunks[i], std::nullopt, term});
      if (i + 1 < chunks.size()) slices.back().second = chunks[i + 1];
    }
  }
  return slices;
}

PatchLayout LayOut(const ConvShape& conv, DType dtype, bool is_split,
                   const std::array<int64_t, 3>& multiples, bool phases_share_planes) {
  constexpr int64_t kMostPackedPlanes = 8;
  PatchLayout layout{.dtype = dtype,
                     .is_split = is_split,
                     .batch = conv.batch,
                     .groups = conv.groups,
                     .input_channels = conv.input_channels(),
                     .output_channels = conv.output_channels(),
                     .taps = Product(conv.kernel)};
  std::array<std::vector<AxisTap>, 3> taps = {{{{}}, {{}}, {{}}}};
  for (size_t i = 0, axis = 3 - conv.kernel.size(); axis < 3; ++i, ++axis)
    taps[axis] = PlaceTaps(conv, i, multiples[axis], layout.axes[axis]);

  const int64_t offsets = std::ssize(DistinctOffsets(taps[2]));
  const int64_t packed = CeilDiv(layout.input_channels * offsets, layout.lanes());
  const int64_t unpacked = CeilDiv(layout.input_channels, layout.lanes()) * offsets;
  const bool packs = (phases_share_planes || layout.axes[2].phases == 1) &&
                     packed <= kMostPackedPlanes && packed * 4 <= unpacked * 3;
  const std::vector<RowChunk> row =
      packs ? PackTaps(taps[2], layout) : OneTapInEachChunk(taps[2], layout);
  for (auto& plane : layout.planes) plane.resize(layout.lanes(), {PatchLayout::kZero, 0});

  const int64_t bundles = CeilDiv(layout.input_channels, layout.bundle_channels);
  layout.block_bundles = bundles <= 3 ? bundles : 2;
  layout.blocks = CeilDiv(bundles, layout.block_bundles);

  const auto& [depth, height, width] = layout.axes;
  const int64_t rows = conv.kernel.size() > 1 ? conv.kernel.end()[-2] : 1;
  std::vector<std::vector<Chunk>> chunks(depth.phases * height.phases * width.phases);
  for (int64_t i = 0; i < layout.block_bundles * std::ssize(taps[0]) * std::ssize(taps[1]); ++i) {
    const AxisTap& d = taps[0][i / std::ssize(taps[1]) % std::ssize(taps[0])];
    const AxisTap& h = taps[1][i % std::ssize(taps[1])];
    const int64_t bundle = i / std::ssize(taps[1]) / std::ssize(taps[0]);
    const int64_t first_tap = (d.index * rows + h.index) * conv.kernel.back();
    for (const RowChunk& w : row) {
      Chunk chunk{bundle,
                  (d.residue * height.residues + h.residue) * std::ssize(layout.planes) + w.plane,
                  {d.shift, h.shift, w.shift}};
      chunk.weights.reserve(layout.lanes());
      for (const auto& [channel, tap] : w.channel_and_tap) {
        const int64_t in_block = bundle * layout.bundle_channels + channel;
        chunk.weights.push_back(
            tap == PatchLayout::kZero ? tap : in_block * layout.taps + first_tap + tap);
      }
      chunk.weights.resize(layout.lanes(), PatchLayout::kZero);
      chunks[(d.phase * height.phases + h.phase) * width.phases + w.phase].push_back(
          std::move(chunk));
    }
  }
  for (auto& of_phase : chunks)
    layout.slices.push_back(PairUp(std::move(of_phase), layout.is_split));
  return layout;
}

}  // namespace

PatchLayout PatchLayout::Of(const ConvShape& conv, DType dtype, const PassOptions& options) {
  return LayOut(conv, dtype, dtype == DType::kF32 && options.precision == Precision::kModel,
                {1, 1, 1}, /*phases_share_planes=*/false);
}

PatchLayout PatchLayout::WithCells(const ConvShape& conv,
                                   const std::array<int64_t, 3>& multiples) const {
  return LayOut(conv, dtype, is_split, multiples, /*phases_share_planes=*/true);
}

Ints PatchLayout::PackingOrder(int64_t parts) const {
  const int64_t per_part = input_channels * taps;
  const int64_t per_block = block_bundles * bundle_channels * taps;
  Ints order;
  for (const auto& of_phase : slices) {
    for (int64_t block = 0; block < blocks; ++block) {
      for (const auto& [first, second, term] : of_phase) {
        Ints both = first.weights;
        if (second) both.insert(both.end(), second->weights.begin(), second->weights.end());
        both.resize(2 * lanes(), kZero);
        const int64_t part = term == Term::kLowWeights ? 1 : 0;
        for (const int64_t lane : both) {
          const int64_t weight = block * per_block + lane;
          const bool is_zero = lane == kZero || weight >= per_part;
          order.push_back(is_zero ? parts * per_part : part * per_part + weight);
        }
      }
    }
    order.resize(RoundUp(std::ssize(order), kStepSlices * 2 * lanes()), parts * per_part);
  }
  // The last step of a round may begin anywhere.
  if (blocks > 1) order.resize(order.size() + kStepSlices * 2 * lanes(), parts * per_part);
  return order;
}

int64_t PatchLayout::block_slices() const {
  int64_t count = 0;
  for (const auto& of_phase : slices) count += std::ssize(of_phase);
  return count;
}

}  // namespace opf
