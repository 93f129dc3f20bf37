#include "codegen/conv/kernel.h"
#include "absl/strings/substitute.h"
#include "codegen/conv/persistent/kernel.h"
#include "codegen/matmul/tensor_cores.h"

namespace opf {
namespace {

// An input with the image's size is taken to be read in the tiles' order.
std::string ImagePrefetch(const ConvProblem& problem, const ConvTiling& tiling,
                          const DeviceDescription& device) {
  constexpr int64_t kMostAheadBytes = 5 << 20;  // More would leave L2 again before they are read.
  const auto& [depth, height, width] = problem.layout.axes;
  const int64_t channels = problem.layout.groups * problem.layout.input_channels;
  const int64_t image_bytes =
      channels * depth.input * height.input * width.input * problem.loaded_bytes;
  if (problem.image_input < 0 || image_bytes * problem.layout.batch < kLeastPrefetchedBytes)
    return {};
  const int64_t image_blocks = tiling.blocks(problem.layout) / tiling.tiles[0];
  const int64_t planes = problem.loads_channels_last ? 1 : channels;
  return absl::Substitute(
      "  PrefetchShare<$0, $1, $2, $3, $4>(in$5, blockIdx.x + $6, extent);\n", tiling.cells[0],
      planes, image_bytes / planes, image_blocks, tiling.threads(), problem.image_input,
      std::clamp(kMostAheadBytes * image_blocks / (image_bytes * tiling.cells[0]),
                 int64_t{device.multiprocessors} / 2,
                 device.multiprocessors * tiling.resident_blocks * 3 / 2));
}

std::string PlainWeightsSource(const Region& region, const Node& conv, const TensorMap& packed) {
  if (conv.operands.size() < 4) return "{}";
  return absl::StrCat("{", MatrixSource(packed), ", in", region.InputIndex(conv.operands[3]), "}");
}

KernelCall ConvKernel(const Region& region, const ConvSchedule& schedule, const ConvTiling& tiling,
                      const PassOptions& options) {
  const PatchLayout& layout = schedule.problem.layout;
  const bool tf32 = layout.dtype == DType::kF32 && !layout.is_split;
  KernelCall call{.variant = absl::StrCat(layout.is_split ? "fp32 as 3 x tf32, " : "",
                                          tf32 ? "tf32, " : "", tiling.ToString()),
                  .extent = layout.batch,
                  .blocks = tiling.blocks(layout),
                  .threads = static_cast<int>(tiling.threads()),
                  .resident_blocks = static_cast<int>(tiling.resident_blocks),
                  .shared_bytes = static_cast<int>(tiling.shared_bytes),
                  .tf32 = tf32,
                  .splits_fp32 = layout.is_split};
  const Value* packed = schedule.conv->operands[2];
  const int64_t k = packed->shape().back().constant();
  const TensorMap weights{.argument = region.InputIndex(packed),
                          .dtype = layout.dtype,
                          .matrices = layout.groups,
                          .rows = layout.output_channels,
                          .columns = k,
                          .matrix_stride = layout.output_channels * k,
                          .pitch = k,
                          .box_rows = static_cast<int>(tiling.columns)};
  if (tiling.wgmma) call.tensor_maps = {weights};
  call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, weights.argument});
  if (tiling.collected.sink >= 0)
    call.guards.push_back({Guard::Kind::kAligned, kVectorBytes,
                           static_cast<int>(region.inputs.size()) + tiling.collected.sink});

  KernelWriter writer(region, options, schedule.conv->result());
  writer.LeaveWaitToBody();
  const std::string gather = absl::StrCat(
      "  const auto gather = [&](const Place& at, u32 round, u32 call, uint4* patch, Splitter& "
      "splitter) {\n    const u32 thread = threadIdx.x;\n",
      WriteGather(region, schedule, layout, tiling, writer), "  };\n");
  const EpilogueSource epilogue = WriteEpilogue(region, schedule.problem, tiling, writer, call);
  const std::string body = absl::StrCat(
      ImagePrefetch(schedule.problem, tiling, options.device), gather,
      WriteStaging(region, schedule.problem.epilogue, call), epilogue.lambda,
      tiling.wgmma ? "  Convolution<Tile, TensorMap>::Run(map0"
                   : "  Convolution<Tile, Matrix>::Run(" + MatrixSource(weights),
      ", ", PlainWeightsSource(region, *schedule.conv, weights), ", gather, stage, epilogue);\n");
  return writer.Finish(
      std::move(call), EmitterKind::kConv, body,
      "#include \"conv/convolution.cuh\"\n#include \"row/partials.cuh\"\n\n" +
          WriteConvTile(schedule.problem, tiling, region.IsWeight(weights.argument)),
      epilogue.finisher);
}

}  // namespace

std::vector<KernelCall> EmitConv(const Region& region, const ConvSchedule& conv,
                                 const PassOptions& options) {
  // Both models are rough, so the tuner gets tilings of both kernels unless one is far ahead.
  constexpr double kFarAhead = 1.5;
  constexpr double kClearlyAhead = 1.1;  // The first kernel then keeps one candidate.
  constexpr double kMinTunedUs = 4;
  constexpr double kLongUs = 40;
  const size_t most = conv.cost.time_us < kLongUs ? 6 : 12;
  std::span plain = conv.tilings;
  std::span persistent = conv.persistent_tilings;
  bool prefers_persistent = plain.empty();
  if (!plain.empty() && !persistent.empty()) {
    const double persistent_us = persistent[0].time_us;
    prefers_persistent = persistent_us < plain[0].time_us;
    if (persistent_us > kFarAhead * plain[0].time_us) persistent = {};
    const bool is_clear = kClearlyAhead * persistent_us < plain[0].time_us;
    persistent = persistent.first(std::min(persistent.size(), is_clear ? most - 1 : most / 2));
    plain = plain.first(std::min(plain.size(), most - persistent.size()));
  }
  if (!options.tunes || (conv.cost.time_us < kMinTunedUs && !plain.empty())) {
    persistent = persistent.first(prefers_persistent ? 1 : 0);
    plain = plain.first(prefers_persistent ? 0 : 1);
  }
  std::vector<KernelCall> candidates;
  for (const ConvTiling& tiling : plain)
    candidates.push_back(ConvKernel(region, conv, tiling, options));
  for (const PersistentTiling& tiling : persistent)
    candidates.push_back(PersistentConvKernel(region, conv, tiling, options));
  if (prefers_persistent) std::ranges::rotate(candidates, candidates.begin() + std::ssize(plain));
  return candidates;
}

}  // namespace opf
