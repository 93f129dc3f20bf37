// The loop emitter's form for an input that is contiguous down the output's columns. Each thread
// takes a small tile: it loads vectors along one axis and stores vectors along the other, and a
// warp covers whole memory sectors in both. No shared memory is needed.
#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/loop/kernels.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

// A block's threads, as across x down. A warp's threads are `warp_across` wide.
struct BlockShape {
  int across, down, warp_across;
};

KernelCall TransposedKernel(const Region& region, const LoopSchedule& schedule, int lanes,
                            BlockShape block, const PassOptions& options) {
  const auto [height, width] = *schedule.transposed;
  const int64_t matrices = schedule.elements / (height * width);
  const int64_t tile_width = std::gcd(width, lanes);
  const int64_t tile_height = std::min<int64_t>(lanes, height);
  const int64_t tiles_across = width / tile_width;
  const int64_t tiles_down = CeilDiv(height, tile_height);
  const int64_t blocks_across = CeilDiv(tiles_across, block.across);
  const int64_t blocks_down = CeilDiv(tiles_down, block.down);

  ScalarProgram program;
  const Index matrix = program.Variable("matrix", matrices, Varies::kWithExtent);
  const Index x = program.Variable("x", tiles_across, Varies::kWithinBlock) * tile_width;
  // The last tile of an odd height overlaps the one above it, and stores the same values again.
  const bool overlaps = height % tile_height != 0;
  const Index y = overlaps ? program.Variable("top", height - tile_height + 1, Varies::kWithinBlock)
                           : program.Variable("y", tiles_down, Varies::kWithinBlock) * tile_height;
  std::vector<Index> positions;
  for (int64_t down = 0; down < tile_height; ++down) {
    for (int64_t across = 0; across < tile_width; ++across) {
      positions.push_back((matrix * height + y + down) * width + x + across);
    }
  }
  ScalarizeElements(region, positions, program);

  KernelWriter writer(region, options);
  const int warps_across = block.across / block.warp_across;
  std::string body =
      absl::Substitute(R"(  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Index matrix = blockIdx.x / $0U / $1U;
  const Index x = Index(blockIdx.x % $0U) * $2 + warp % $4 * $5 + lane % $5;
  const Index y = Index(blockIdx.x / $0U % $1U) * $3 + warp / $4 * $6 + lane / $5;
  if (x >= $7 || y >= $8) return;
)",
                       blocks_across, blocks_down, block.across, block.down, warps_across,
                       block.warp_across, 32 / block.warp_across, tiles_across, tiles_down);
  if (overlaps) {
    absl::SubstituteAndAppend(&body, "  const Index top = Min<Index>(y * $0, $1);\n", tile_height,
                              height - tile_height);
  }
  body += writer.Write(program, 2);
  const int64_t blocks_per_matrix = blocks_across * blocks_down;
  return writer.Finish({.variant = absl::Substitute(
                            "$0 x $1 threads, $2 wide in a warp, $3 x $4 elements each", block.down,
                            block.across, block.warp_across, tile_height, tile_width),
                        .extent = matrices,
                        .blocks = matrices * blocks_per_matrix,
                        .threads = block.across * block.down},
                       EmitterKind::kLoop, body);
}

}  // namespace

std::vector<KernelCall> EmitTransposed(const Region& region, const LoopSchedule& schedule,
                                       const PassOptions& options) {
  int lanes = KernelWriter(region, options).vector_lanes();
  const bool ragged =
      schedule.transposed->width % lanes != 0 || schedule.transposed->height % lanes != 0;
  if (ragged && region.spacings.empty() && schedule.cost.bytes >= kMinTunedBytes) {
    if (auto staged = EmitStaged(region, schedule, options); !staged.empty()) return staged;
  }
  while (lanes > 1 && lanes * lanes * schedule.instructions > kMaxUnrolledInstructions) lanes /= 2;
  std::vector<KernelCall> candidates;
  for (const BlockShape block : {BlockShape{16, 16, 4}, {16, 16, 8}, {32, 8, 16}}) {
    candidates.push_back(TransposedKernel(region, schedule, lanes, block, options));
    if (!options.tunes || schedule.cost.bytes < kMinTunedBytes) return candidates;
  }
  // A gather loads no vectors, and what the blocks of large tiles read would not stay in L1.
  if (std::ranges::count(region.nodes, Op::kTake, &Node::op) == 0) return candidates;
  for (lanes /= 2; lanes > 1; lanes /= 2) {
    for (const BlockShape block : {BlockShape{16, 16, 4}, {16, 8, 8}})
      candidates.push_back(TransposedKernel(region, schedule, lanes, block, options));
  }
  return candidates;
}

}  // namespace opf
