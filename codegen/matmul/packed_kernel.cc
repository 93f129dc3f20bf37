#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/matmul/epilogue_source.h"
#include "codegen/matmul/kernel.h"
#include "codegen/matmul/packed_tilings.h"
#include "codegen/matmul/tensor_cores.h"

namespace opf {
namespace {

KernelCall PackedKernel(const Region& region, const GemmSchedule& gemm, const PackedTiling& tiling,
                        const PassOptions& options) {
  const GemmProblem& problem = gemm.problem;
  const std::vector<TensorMap>& maps = gemm.operands.maps;
  const Value* scales = gemm.accumulators->producer->operands[2];
  const Value* zero_points = gemm.accumulators->producer->operands[3];
  const int64_t blocks_in_row = scales->type.elements() / problem.n;
  const int64_t bits = 8 * kStepBytes / problem.step_elements();
  KernelCall call{.variant = absl::StrCat(bits, "-bit weights, ", tiling.ToString()),
                  .extent = problem.m,
                  .blocks = tiling.blocks(problem),
                  .threads = tiling.threads(),
                  .shared_bytes = tiling.shared_bytes()};
  for (const TensorMap& map : maps)
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map.argument});
  const auto is_weight = [&](int argument) { return region.IsWeight(argument); };
  const std::string tile = absl::Substitute(
      R"(#include "matmul/packed.cuh"

struct Tile {
  static constexpr Operands kOperands = Operands::kF16;
  static constexpr int kBits = $0, kBlock = $1, kBlocksInRow = $2;
  static constexpr int kRows = $3, kColumns = $4, kWarpColumns = $5, kStages = $6, kSharedBytes = $7;
  static constexpr bool kHasWeights = $8;
$9};
)",
      bits, problem.k / blocks_in_row, blocks_in_row, tiling.rows, tiling.columns,
      tiling.warp_columns, tiling.stages, tiling.shared_bytes(),
      is_weight(maps[1].argument) && std::ranges::all_of(gemm.operands.scalings, is_weight),
      SubtileMembersSource(gemm));
  KernelWriter writer(region, options, gemm.sums, gemm.accumulators);
  writer.LeaveWaitToBody();
  std::string body = TransformSource(gemm, writer);
  body += SubtileEpilogueSource(gemm, writer);
  absl::SubstituteAndAppend(
      &body, R"(  PackedGemm<Tile>::Run({1, int(extent), $0, $1},
      {$2, $3},
      in$4, $5, transform, epilogue);
)",
      problem.n, problem.steps(), MatrixSource(maps[0]), MatrixSource(maps[1]),
      region.InputIndex(scales),
      IsLiteral(zero_points)
          ? absl::StrCat("CommonZeroPoint<", zero_points->constant()->At<int64_t>(0), ">{}")
          : absl::StrCat("ZeroPoints{in", region.InputIndex(zero_points), "}"));
  return writer.Finish(std::move(call), EmitterKind::kGemm, body, tile);
}

}  // namespace

std::vector<KernelCall> EmitPackedGemm(const Region& region, const GemmSchedule& schedule,
                                       const PassOptions& options) {
  std::vector<PackedTiling> tilings = ChoosePackedTilings(schedule.problem, options.device);
  const size_t most = options.tunes && schedule.cost.bytes >= kMinTunedBytes ? 4 : 1;
  tilings.resize(std::min(tilings.size(), most));
  std::vector<KernelCall> candidates;
  candidates.reserve(tilings.size());
  for (const PackedTiling& tiling : tilings)
    candidates.push_back(PackedKernel(region, schedule, tiling, options));
  return candidates;
}

}  // namespace opf
