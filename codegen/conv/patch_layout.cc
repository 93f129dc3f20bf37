#include "codegen/conv/patch_layout.h"

#include <algorithm>
#include <numeric>

namespace opf {
namespace {

using Chunk = PatchLayout::Chunk;

struct AxisTap {
  int64_t index, phase, shift, residue;
};

// Fills in how `axis` is laid out, and tells where each tap reads.
std::vector<AxisTap> PlaceTaps(const ConvShape& conv, size_t spatial, PatchAxis& axis) {
  const int64_t stride = conv.strides[spatial];
  axis.input = (conv.transposed ? conv.narrow : conv.wide)[spatial];
  axis.output = (conv.transposed ? conv.wide : conv.narrow)[spatial];
  (conv.transposed ? axis.phases : axis.stride) = stride;
  std::vector<AxisTap> taps;
  for (int64_t tap = 0; tap < conv.kernel[spatial]; ++tap) {
    const int64_t offset = tap * conv.dilations[spatial] - conv.pads[spatial];
    const int64_t rest = (offset % stride + stride) % stride;
    const int64_t whole = (offset - rest) / stride;
    taps.push_back(conv.transposed ? AxisTap{tap, rest, -whole, 0} : AxisTap{tap, 0, whole, rest});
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
  std::vector<std::pair<int64_t, int64_t>> channel_and_tap;  // For each lane that is not zero.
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

// The taps of a row lie side by side in the planes, so that few channels fill the lanes.
std::vector<RowChunk> PackTaps(const ConvShape& conv, PatchLayout& layout) {
  layout.axes[2].first_shift = layout.axes[2].halo = 0;
  layout.bundle_channels = layout.input_channels;
  std::vector<RowChunk> chunks;
  for (int64_t lane = 0; lane < layout.input_channels * conv.kernel.back(); ++lane) {
    if (lane % layout.lanes() == 0) {
      chunks.push_back({0, std::ssize(layout.planes), 0});
      layout.planes.emplace_back();
    }
    const int64_t channel = lane / conv.kernel.back();
    const int64_t tap = lane % conv.kernel.back();
    const int64_t offset = tap * conv.dilations.back() - conv.pads.back();
    layout.planes.back().push_back({channel, conv.transposed ? -offset : offset});
    chunks.back().channel_and_tap.emplace_back(channel, tap);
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

}  // namespace

PatchLayout PatchLayout::Of(const ConvShape& conv, DType dtype, const PassOptions& options) {
  constexpr int64_t kMostPackedPlanes = 8;
  PatchLayout layout{.dtype = dtype,
                     .is_split = dtype == DType::kF32 && options.precision == Precision::kModel,
                     .batch = conv.batch,
                     .groups = conv.groups,
                     .input_channels = conv.input_channels(),
                     .output_channels = conv.output_channels(),
                     .taps = Product(conv.kernel)};
  std::array<std::vector<AxisTap>, 3> taps = {{{{}}, {{}}, {{}}}};
  for (size_t i = 0, axis = 3 - conv.kernel.size(); axis < 3; ++i, ++axis)
    taps[axis] = PlaceTaps(conv, i, layout.axes[axis]);

  const int64_t packed = CeilDiv(layout.input_channels * conv.kernel.back(), layout.lanes());
  const int64_t unpacked = CeilDiv(layout.input_channels, layout.lanes()) * conv.kernel.back();
  const bool packs =
      layout.axes[2].phases == 1 && packed <= kMostPackedPlanes && packed * 4 <= unpacked * 3;
  const std::vector<RowChunk> row =
      packs ? PackTaps(conv, layout) : OneTapInEachChunk(taps[2], layout);
  for (auto& plane : layout.planes) plane.resize(layout.lanes(), {kZero, 0});

  const int64_t bundles = CeilDiv(layout.input_channels, layout.bundle_channels);
  layout.block_bundles = bundles <= 3 ? bundles : 2;
  layout.blocks = CeilDiv(bundles, layout.block_bundles);

  const auto& [depth, height, width] = layout.axes;
  std::vector<std::vector<Chunk>> chunks(depth.phases * height.phases * width.phases);
  for (int64_t i = 0; i < layout.block_bundles * layout.taps / conv.kernel.back(); ++i) {
    const AxisTap& d = taps[0][i / std::ssize(taps[1]) % std::ssize(taps[0])];
    const AxisTap& h = taps[1][i % std::ssize(taps[1])];
    const int64_t bundle = i / std::ssize(taps[1]) / std::ssize(taps[0]);
    const int64_t first_tap = (d.index * std::ssize(taps[1]) + h.index) * conv.kernel.back();
    for (const RowChunk& w : row) {
      Chunk chunk{bundle,
                  (d.residue * height.residues + h.residue) * std::ssize(layout.planes) + w.plane,
                  {d.shift, h.shift, w.shift}};
      for (const auto& [channel, tap] : w.channel_and_tap) {
        chunk.weights.push_back((bundle * layout.bundle_channels + channel) * layout.taps +
                                first_tap + tap);
      }
      chunk.weights.resize(layout.lanes(), kZero);
      chunks[(d.phase * height.phases + h.phase) * width.phases + w.phase].push_back(chunk);
    }
  }
  for (auto& of_phase : chunks)
    layout.slices.push_back(PairUp(std::move(of_phase), layout.is_split));
  return layout;
}

int64_t PatchLayout::block_slices() const {
  int64_t count = 0;
  for (const auto& of_phase : slices) count += std::ssize(of_phase);
  return count;
}

}  // namespace opf
