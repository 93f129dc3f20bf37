#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/depthwise/schedule.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

bool ReadsOnlyWeights(const Region& region, const ScalarProgram& program) {
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind == Instruction::Kind::kLoad && !region.IsWeight(static_cast<int>(load.number)))
      return false;
  }
  return true;
}

std::string DepthwiseTileSource(const Region& region, const DepthwiseSchedule& schedule,
                                const DepthwiseTiling& tiling) {
  const ConvShape& conv = schedule.problem.conv;
  const DType dtype = schedule.pixels.dtype;
  const auto list = [](const auto& sizes) { return absl::StrJoin(sizes, ", "); };
  const auto is_weight = [&](const std::optional<TensorMap>& map) {
    return !map || region.IsWeight(map->argument);
  };
  std::string source = absl::Substitute(
      R"(#include "matmul/depthwise.cuh"

struct Tile {
  using Operand = $0;
  static constexpr Operands kOperands = Operands::k$1;
  static constexpr int kDepth = $2, kChannels = $3, kColumns = $4;
  static constexpr int kProjected = $5, kThreads = $6, kSharedBytes = $7;
  static constexpr bool kHasWeights = $8;
)",
      dtype, OperandsName(dtype), schedule.problem.depth, conv.groups, tiling.columns,
      schedule.problem.projected, tiling.threads, tiling.shared_bytes,
      is_weight(schedule.expansion) && is_weight(schedule.projection) &&
          ReadsOnlyWeights(region, schedule.taps));
  absl::SubstituteAndAppend(
      &source,
      R"(  static constexpr Area kTaps = {$0}, kStrides = {$1}, kDilations = {$2}, kPads = {$3};
  static constexpr Area kOutputs = {$4}, kStrip = {$5};
};
)",
      list(conv.kernel), list(conv.strides), list(conv.dilations), list(conv.pads),
      list(tiling.outputs), list(tiling.strip));
  return source;
}

// The tiles that share their pixels run together, so those are read from L2.
std::string DepthwisePlaceSource(const ConvShape& conv, const DepthwiseTiling& tiling,
                                 SizeArguments& sizes) {
  std::string source = absl::Substitute(
      R"(  const u32 block = BlockNumber(is_backward);
  const Index channel = block % $0 * Tile::kColumns, tile = block / $0;
  const Index left = $1 * Tile::kOutputs.width, band = $2;
)",
      CeilDiv(conv.groups, tiling.columns), sizes.Remainder("tile", tiling.tiles[1]),
      sizes.Quotient("tile", tiling.tiles[1]));
  absl::SubstituteAndAppend(
      &source, "  const Index top = $0 * Tile::kOutputs.height, image = $1;\n",
      sizes.Remainder("band", tiling.tiles[0]), sizes.Quotient("band", tiling.tiles[0]));
  source += "  const DepthwiseTile at{int(image), int(top), int(left), int(channel)";
  for (const Ints* area : {&conv.wide, &conv.narrow}) {
    const std::string height = sizes.Size(area->front());
    absl::SubstituteAndAppend(&source, ", {int($0), int($1)}", height, sizes.Size(area->back()));
  }
  return source + "};\n";
}

KernelCall DepthwiseKernel(const Region& region, const DepthwiseSchedule& schedule,
                           const DepthwiseTiling& tiling, EmitterKind emitter,
                           const PassOptions& options) {
  const ConvShape& conv = schedule.problem.conv;
  KernelCall call{.variant = tiling.ToString(schedule.problem),
                  .extent = conv.batch,
                  .blocks = tiling.blocks,
                  .threads = static_cast<int>(tiling.threads),
                  .resident_blocks = static_cast<int>(tiling.resident_blocks),
                  .shared_bytes = static_cast<int>(tiling.shared_bytes),
                  .is_reversible = true};
  std::vector<std::string> matrices;
  for (const std::optional<TensorMap>& map :
       {std::optional(schedule.pixels), schedule.expansion, schedule.projection}) {
    matrices.push_back(map ? MatrixSource(*map) : "{}");
    if (map) call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map->argument});
  }
  KernelWriter writer(region, options, nullptr, schedule.sums);
  writer.LeaveWaitToBody();
  std::string body = DepthwisePlaceSource(conv, tiling, writer.sizes());
  for (int i = 0; i < std::ssize(region.inputs); ++i) {
    const int64_t count = region.IsWeight(i) ? region.inputs[i]->type.elements() : -1;
    if (count == conv.groups) {
      absl::SubstituteAndAppend(
          &body, "  PrefetchChannels(in$0, at.channel, min(at.channel + Tile::kColumns, $1));\n", i,
          count);
    } else if (count == schedule.problem.projected) {
      absl::SubstituteAndAppend(&body, "  PrefetchChannels(in$0, 0, $1);\n", i, count);
    }
  }
  const auto add_function = [&](std::string_view name, std::string_view parameters,
                                const ScalarProgram& program) {
    absl::SubstituteAndAppend(&body, "  const auto $0 = [&]($1) {\n$2  };\n", name, parameters,
                              writer.Write(program, 4));
  };
  add_function("taps", "Index pair, auto give", schedule.taps);
  add_function("activate", "f32 first, f32 second, Index y, Index x, Index pair, auto give",
               schedule.activate);
  add_function("finish", "f32 first, f32 second, Index y, Index x, Index pair, auto give",
               schedule.finish);
  add_function("project", "const f32* sums, Index y, Index x, Index quad, bool exists",
               schedule.project);
  absl::SubstituteAndAppend(
      &body, "  PointwiseDepthwise<Tile>::Run(at, {$0}, taps, activate, finish, project);\n",
      absl::StrJoin(matrices, ",\n      "));
  return writer.Finish(std::move(call), emitter, body,
                       DepthwiseTileSource(region, schedule, tiling));
}

}  // namespace

std::vector<KernelCall> EmitDepthwise(const Region& region, const DepthwiseSchedule& schedule,
                                      EmitterKind emitter, const PassOptions& options) {
  // Kernels with little work differ little, and a model has many to compile.
  constexpr double kShortUs = 3;
  const size_t most = !options.tunes ? 1 : schedule.tilings[0].time_us < kShortUs ? 3 : 4;
  std::vector<KernelCall> candidates;
  for (const DepthwiseTiling& tiling :
       std::span(schedule.tilings).first(std::min(most, schedule.tilings.size())))
    candidates.push_back(DepthwiseKernel(region, schedule, tiling, emitter, options));
  return candidates;
}

}  // namespace opf
