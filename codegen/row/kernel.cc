// A group of threads loads one row into its registers, and computes every reduction and every
// output from there. The group is part of a warp, a block, or a cluster of blocks.
#include <algorithm>
#include <bit>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/row/column_dealer.h"
#include "codegen/row/schedule.h"
#include "codegen/scalar/access.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxCluster = 8;
constexpr int64_t kSmallBlock = 128;

struct RowTiling {
  int64_t threads;  // Of one row, in one block.
  int64_t rows;     // In one block.
  int64_t cluster = 1;
  int64_t lanes = 1;

  bool operator==(const RowTiling&) const = default;
};

// All its threads run at once, and hold all that they load, so its time is its chain of waits.
bool IsBoundByLatency(const ScalarProgram& program, const RowSchedule& schedule,
                      const RowTiling& tiling, const DeviceDescription& device) {
  constexpr int64_t kMostHeldBytes = 128;
  constexpr int64_t kMostThreadsOfSm = 1024;
  return !schedule.strided && tiling.cluster == 1 && LoadedBytes(program) <= kMostHeldBytes &&
         schedule.maps.kept.extent() * tiling.threads <= device.multiprocessors * kMostThreadsOfSm;
}

KernelCall RowKernel(const Region& region, const RowSchedule& schedule, const RowTiling& tiling,
                     const PassOptions& options) {
  const int64_t rows = schedule.maps.kept.extent();
  ScalarProgram program;
  ColumnDealer dealer(tiling.threads * tiling.cluster, tiling.lanes, program);
  RowShare share{.maps = schedule.maps,
                 .row = program.Variable("row", rows, Varies::kWithExtent),
                 .leads = program.MaskVariable("(lane == 0)", Varies::kWithinBlock),
                 .columns = [&](int64_t length) { return dealer.Deal(length); }};
  if (tiling.rows > 1) share.has_row = program.MaskVariable("has_row", Varies::kWithExtent);
  ScalarizeRow(region, share, program);

  KernelWriter writer(region, options);
  if (IsBoundByLatency(program, schedule, tiling, options.device))
    writer.LoadBeforeWaiting(kSharedWeights);
  const std::string columns = dealer.Definitions(writer.sizes());
  // Spare threads repeat the last row, because every thread must reach the barriers.
  const std::string body = absl::Substitute(R"(  using Rows = RowLayout<$0, $1, $2, $3>;
  Rows::Start();
  const Index own_row = Rows::Row<Index>(BlockNumber(is_backward));
  const bool has_row = own_row < extent;
  const Index row = has_row ? own_row : extent - 1;
  const Index lane = Rows::Lane();
$4$5)",
                                            tiling.threads, tiling.rows, tiling.cluster,
                                            schedule.strided, columns, writer.Write(program, 2));
  const int64_t vectors = CeilDiv(schedule.longest, tiling.threads * tiling.cluster * tiling.lanes);
  return writer.Finish(
      {.variant = absl::Substitute("$0 x $1 threads a row, $2 x $3 elements each", tiling.cluster,
                                   tiling.threads, vectors, tiling.lanes),
       .extent = rows,
       .blocks = CeilDiv(rows, tiling.rows) * tiling.cluster,
       .threads = static_cast<int>(tiling.threads * tiling.rows),
       .cluster = static_cast<int>(tiling.cluster),
       .is_reversible = true},
      EmitterKind::kRow, body);
}

RowTiling TileStrided(int64_t length, int64_t per_thread) {
  const int64_t threads =
      std::min(PowerOfTwoAtLeast(CeilDiv(length, per_thread)), kMaxThreads / kWarp);
  return {threads, std::max(kWarp, kSmallBlock / threads)};
}

// A warp takes two vectors from each of 16 rows, and so whole sectors in both directions.
RowTiling TileTransposing(int64_t length, int64_t lanes, int64_t per_thread) {
  constexpr int64_t kRows = 16;
  const int64_t threads = std::min(PowerOfTwoAtLeast(CeilDiv(length, std::max(per_thread, lanes))),
                                   kMaxThreads / kWarp);
  return {threads, std::max(kRows, kSmallBlock / threads), 1, lanes};
}

RowTiling TileContiguous(int64_t length, int64_t lanes, int64_t per_thread, int64_t block_limit,
                         const DeviceDescription& device) {
  const int64_t wanted = CeilDiv(length, std::max(per_thread, lanes));
  // A row's threads should cover a whole line of memory with each load.
  const int64_t least = std::min(PowerOfTwoAtLeast(length / lanes), int64_t{8});
  if (wanted <= kWarp) {
    const int64_t threads = std::max(PowerOfTwoAtLeast(wanted), least);
    return {threads, kSmallBlock / threads, 1, lanes};
  }
  const int64_t cluster =
      device.architecture().has_clusters
          ? std::min(PowerOfTwoAtLeast(CeilDiv(wanted, block_limit)), kMaxCluster)
          : 1;
  const int64_t threads = std::min(RoundUp(CeilDiv(wanted, cluster), kWarp), kMaxThreads);
  return {threads, cluster > 1 ? 1 : std::max<int64_t>(kSmallBlock / threads, 1), cluster, lanes};
}

std::vector<RowTiling> ChooseRowTilings(const RowSchedule& schedule, int64_t lanes,
                                        const DeviceDescription& device) {
  const int64_t length = schedule.longest;
  const int64_t loaded = std::max<int64_t>(schedule.loaded_bytes, 1);
  // Each thread holds about 32 values, or fewer where that leaves the GPU short of threads.
  const int64_t to_fill =
      schedule.maps.kept.extent() * length / (int64_t{device.multiprocessors} * 512);
  const int64_t most =
      std::min({int64_t{32}, 256 / loaded,
                int64_t{kMaxUnrolledInstructions} / std::max(schedule.instructions, 1), to_fill});
  const auto per_thread =
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(most, 1))));
  lanes = std::gcd(length, lanes);
  while (lanes > 1 && lanes * loaded > 64) lanes /= 2;

  std::vector<RowTiling> tilings;
  const auto add = [&](int64_t values, int64_t block_limit) {
    values = std::max<int64_t>(values, 1);
    const RowTiling tiling = schedule.transposes ? TileTransposing(length, lanes, values)
                             : schedule.strided
                                 ? TileStrided(length, values)
                                 : TileContiguous(length, lanes, values, block_limit, device);
    if (std::ranges::count(tilings, tiling) == 0) tilings.push_back(tiling);
  };
  // A cluster's barrier costs more than a block's, so it pays only for rows that need one.
  add(per_thread, kMaxThreads);
  if (schedule.cost.bytes < kMinTunedBytes) return tilings;
  add(per_thread / 2, kMaxThreads);
  add(per_thread * 2, 512);
  add(per_thread, 256);
  return tilings;
}

}  // namespace

std::vector<KernelCall> EmitRows(const Region& region, const RowSchedule& schedule,
                                 const PassOptions& options) {
  std::vector<KernelCall> candidates;
  for (RowTiling tiling :
       ChooseRowTilings(schedule, KernelWriter(region, options).vector_lanes(), options.device)) {
    candidates.push_back(RowKernel(region, schedule, tiling, options));
    if (!options.tunes) break;
  }
  return candidates;
}

}  // namespace opf
