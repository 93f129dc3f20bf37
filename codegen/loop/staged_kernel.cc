// The loop emitter's form for a transposed input whose sizes rule out vectors. A block computes a
// tile in the order in which the input is contiguous, and stores it from shared memory in the
// order of the outputs.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/loop/kernels.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

constexpr int64_t kWarps = 8;
constexpr int64_t kSectorBytes = 32;
constexpr int64_t kMaxSharedBytes = 48 << 10;

struct Tile {
  int64_t height, width;
};

KernelCall StagedKernel(const Region& region, const LoopSchedule& schedule, Tile tile,
                        const PassOptions& options) {
  const auto [height, width] = *schedule.transposed;
  const int64_t matrices = schedule.elements / (height * width);
  // An odd pitch keeps a column of the tile out of any one bank.
  const int64_t pitch = tile.width + 1;

  ScalarProgram program;
  const Index matrix = program.Variable("matrix", matrices, Varies::kWithExtent);
  const Index top = program.Variable("top", height - tile.height + 1, Varies::kWithinBlock);
  const Index left = program.Variable("left", width - tile.width + 1, Varies::kWithinBlock);
  const Index lane = program.Variable("lane", kWarp, Varies::kWithinBlock);
  const Index warp = program.Variable("warp", kWarps, Varies::kWithinBlock);
  std::vector<Index> positions;
  std::vector<Index> places;
  for (int64_t x = 0; x < tile.width; x += kWarps) {
    for (int64_t y = 0; y < tile.height; y += kWarp) {
      positions.push_back((matrix * height + top + lane + y) * width + left + warp + x);
      places.push_back((lane + y) * pitch + warp + x);
    }
  }
  ScalarizeElements(region, positions, places, program);

  std::string tiles;
  std::string renames;
  std::string stores;
  int64_t sector = 1;  // In elements.
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    const DType dtype = region.outputs[i]->dtype();
    sector = std::max(sector, kSectorBytes / ByteWidth(dtype));
    absl::SubstituteAndAppend(&tiles, "  __shared__ $0 tile$1[$2];\n", dtype, i,
                              tile.height * pitch);
    absl::SubstituteAndAppend(&renames, "    auto* const out$0 = tile$0;\n", i);
    absl::SubstituteAndAppend(
        &stores, "      if (owned) out$0[start + x] = tile$0[y * $1 + x - left];\n", i, pitch);
  }
  // Tiles overlap by a sector, so that each can cut its part of a row at sector boundaries: a
  // sector that two blocks share is read back from memory.
  const int64_t step = tile.width - sector;
  const int64_t across = CeilDiv(width - tile.width, step) + 1;
  const int64_t down = CeilDiv(height, tile.height);
  KernelWriter writer(region, options);
  std::string body =
      absl::Substitute(R"(  const Index warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Index matrix = blockIdx.x / $0U / $1U;
  const Index column = blockIdx.x % $0U;
  const Index left = Min<Index>(column * $2, $4);
  const Index top = Min<Index>(Index(blockIdx.x / $0U % $1U) * $3, $5);
$6  {
$7$8  }
  __syncthreads();
)",
                       across, down, step, tile.height, width - tile.width, height - tile.height,
                       tiles, renames, writer.Write(program, 4));
  absl::SubstituteAndAppend(&body, R"(#pragma unroll
  for (Index rows = 0; rows < $2; rows += $3) {
    const Index y = rows + warp;
    const Index start = (matrix * $0 + top + y) * $1;
    const Index cut = column * $4 + (-start & $5);
    const Index first = column == 0 ? 0 : cut;
    const Index last = column == $6 ? $1 : cut + $4;
#pragma unroll
    for (Index offset = 0; offset < $7; offset += 32) {
      const Index x = first + offset + lane;
      const bool owned = x < last;
$8    }
  }
)",
                            height, width, tile.height, kWarps, step, sector - 1, across - 1,
                            tile.width, stores);
  return writer.Finish({.variant = absl::Substitute("tiles of $0 x $1 through shared memory",
                                                    tile.height, tile.width),
                        .extent = matrices,
                        .blocks = matrices * across * down,
                        .threads = kWarp * kWarps},
                       EmitterKind::kLoop, body);
}

}  // namespace

std::vector<KernelCall> EmitStaged(const Region& region, const LoopSchedule& schedule,
                                   const PassOptions& options) {
  int64_t stored_bytes = 0;
  for (const Value* output : region.outputs) stored_bytes += ByteWidth(output->dtype());
  std::vector<KernelCall> candidates;
  for (const Tile tile : {Tile{32, 256}, {64, 128}, {32, 128}, {32, 512}, {64, 256}, {64, 64}}) {
    if (tile.height <= schedule.transposed->height && tile.width <= schedule.transposed->width &&
        tile.height * (tile.width + 1) * stored_bytes <= kMaxSharedBytes &&
        tile.height * tile.width / (kWarp * kWarps) * schedule.instructions <=
            kMaxUnrolledInstructions) {
      candidates.push_back(StagedKernel(region, schedule, tile, options));
    }
  }
  return candidates;
}

}  // namespace opf
