#include "codegen/depthwise/tilings.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/substitute.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

using Area = std::array<int64_t, 2>;

// The inputs that these outputs read.
Area Reach(const ConvShape& conv, const Area& outputs) {
  return {(outputs[0] - 1) * conv.strides[0] + conv.span(0),
          (outputs[1] - 1) * conv.strides[1] + conv.span(1)};
}

int64_t Places(const ConvShape& conv, const DepthwiseTiling& tiling) {
  const auto [height, width] = Reach(conv, tiling.outputs);
  return RoundUp(height * width, 16);
}

// Instructions bind where many blocks share a multiprocessor, and else one block's chain of them.
double PredictUs(const DepthwiseProblem& problem, const DepthwiseTiling& tiling,
                 const DeviceDescription& device) {
  const DepthwiseRates& rates = device.rates().depthwise;
  const int64_t taps = Product(problem.conv.kernel);
  const int64_t slices = CeilDiv(problem.depth, 16);
  const int64_t warps = tiling.threads / 32;
  const int64_t places = Places(problem.conv, tiling);
  const int64_t wide_slices = CeilDiv(tiling.columns, 16);
  const int64_t copied =
      2 * (slices > 0 ? (places + tiling.columns) * slices : places * wide_slices) +
      2 * problem.projected * wide_slices;
  const int64_t start = 100 + 2 * taps + 16 * CeilDiv(copied, tiling.threads);
  const int64_t items = CeilDiv(Product(tiling.outputs), 16) * CeilDiv(problem.projected, 16);
  const int64_t item = 50 + 6 * wide_slices + int64_t{8} * problem.projection_instructions;
  const int64_t pass = 30 + slices * (1 + 5 * CeilDiv(tiling.columns, 16)) +
                       tiling.columns / 2 * (problem.activation_instructions + 1);
  const int64_t own = tiling.strip[0] * tiling.strip[1];
  const auto [rows, columns] = Reach(problem.conv, tiling.strip);
  const int64_t strip = 20 + 2 * taps + 3 * std::min(rows * columns, own * taps) +
                        2 * own * (taps + problem.finish_instructions + 2);
  const int64_t strips = tiling.outputs[0] * tiling.outputs[1] / own;
  const int64_t turns = CeilDiv(strips, tiling.threads / (tiling.columns / 2));
  const int64_t passes = slices > 0 ? places / 16 : 0;
  const auto issued = static_cast<double>(warps * start + passes * pass + items * item +
                                          CeilDiv(strips * tiling.columns, 64) * strip);
  // A block that is alone waits for all that it loads.
  const double loading = problem.projected > 0 ? static_cast<double>(16 * copied) /
                                                     device.rates().gemm.intake_bytes_per_cycle
                                               : 0;
  const auto chain = static_cast<double>(start + CeilDiv(passes, warps) * pass + turns * strip +
                                         CeilDiv(items, warps) * item);
  const int64_t blocks = CeilDiv(tiling.blocks, device.multiprocessors);
  const double waves =
      std::max(static_cast<double>(blocks) / static_cast<double>(tiling.resident_blocks), 1.0);
  return device.CyclesToUs(
      std::hypot(static_cast<double>(blocks) * issued * rates.instruction_cycles,
                 waves * (rates.start_cycles + loading + chain * rates.lone_instruction_cycles)));
}

bool Complete(const DepthwiseProblem& problem, const DeviceDescription& device,
              DepthwiseTiling& tiling) {
  constexpr int64_t kMostBlocks = int64_t{1} << 22;
  const ConvShape& conv = problem.conv;
  const int64_t taps = Product(conv.kernel);
  const auto pitch = [](int64_t elements) { return 16 * (elements / 8 | 1); };
  const int64_t filters = RoundUp(tiling.columns, 16);
  const int64_t depth = RoundUp(problem.depth, 16);
  tiling.shared_bytes = depth > 0 ? Places(conv, tiling) * pitch(std::max(depth, tiling.columns)) +
                                        filters * pitch(depth)
                                  : Places(conv, tiling) * pitch(filters);
  if (problem.projected > 0)
    tiling.shared_bytes +=
        (RoundUp(problem.projected, 16) + RoundUp(Product(tiling.outputs), 16)) * pitch(filters);
  for (const int axis : {0, 1})
    tiling.tiles[axis] = CeilDiv(conv.narrow[axis], tiling.outputs[axis]);
  tiling.blocks =
      conv.batch * tiling.tiles[0] * tiling.tiles[1] * CeilDiv(conv.groups, tiling.columns);
  const int64_t multiplying = taps + problem.depth / 4 + 40;
  const int64_t convolving = 2 * (taps + tiling.strip[0] * tiling.strip[1]) + 30;
  const int64_t registers = RoundUp(std::max({multiplying, convolving, int64_t{64}}), 8);
  tiling.resident_blocks =
      std::min(device.architecture().registers / registers / tiling.threads,
               device.architecture().shared_bytes /
                   (tiling.shared_bytes + device.architecture().system_shared_bytes));
  if (tiling.resident_blocks == 0 || tiling.blocks > kMostBlocks ||
      tiling.threads < tiling.columns / 2 || (tiling.threads > 256 && problem.projected == 0))
    return false;
  tiling.time_us = PredictUs(problem, tiling, device);
  return true;
}

// Each divides `size` about evenly, in whole grains.
Ints EvenParts(int64_t size, int64_t grain, std::initializer_list<int64_t> limits) {
  Ints parts;
  for (const int64_t most : limits) {
    const int64_t part = EvenPart(size, most, grain);
    if (std::ranges::count(parts, part) == 0) parts.push_back(part);
  }
  return parts;
}

}  // namespace

std::string DepthwiseTiling::ToString(const DepthwiseProblem& problem) const {
  return absl::Substitute(
      "$7depthwise$8, $0 x $1 outputs by $2 channels, in strips of $3 x $4, $5 x $6 "
      "threads",
      outputs[0], outputs[1], columns, strip[0], strip[1], resident_blocks, threads,
      problem.depth > 0 ? "mma.sync and " : "", problem.projected > 0 ? " and mma.sync" : "");
}

std::vector<DepthwiseTiling> ChooseDepthwiseTilings(const DepthwiseProblem& problem,
                                                    const DeviceDescription& device) {
  constexpr std::array<Area, 8> kStrips = {
      {{1, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}, {1, 7}, {2, 7}, {4, 4}}};
  const ConvShape& conv = problem.conv;
  const bool projects = problem.projected > 0;
  // The model is rough, so the tuner gets the best of each kind.
  std::map<Area, DepthwiseTiling> best;
  const auto consider = [&](DepthwiseTiling tiling) {
    for (const int64_t threads : {128, 256, 512}) {
      tiling.threads = threads;
      if (!Complete(problem, device, tiling)) continue;
      const auto known =
          best.try_emplace({projects ? tiling.resident_blocks : tiling.columns, threads}, tiling)
              .first;
      if (tiling.time_us < known->second.time_us) known->second = tiling;
    }
  };
  const Ints widths =
      projects ? Ints{conv.groups} : EvenParts(conv.groups, 8, {96, 64, 48, 32, 16});
  for (const int64_t columns : widths) {
    for (const Area& strip : kStrips) {
      for (const int64_t height : EvenParts(conv.narrow[0], strip[0], {2, 4, 8, 14, 16, 28})) {
        for (const int64_t width : EvenParts(conv.narrow[1], strip[1], {4, 8, 14, 16, 28, 32, 128}))
          consider({columns, 0, {height, width}, strip});
      }
    }
  }
  return FastestFirst(best);
}

}  // namespace opf
