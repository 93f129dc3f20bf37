// Each thread loads all its weights before the kernel in front has ended.
#include <algorithm>
#include <bit>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/matvec/schedule.h"
#include "codegen/row/column_dealer.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

struct MatVecTiling {
  int64_t threads;  // Of a group.
  int64_t lanes;
  int64_t dots;  // That a group should take, in one row.

  int64_t groups() const { return std::max<int64_t>(128 / threads, 1); }  // In a block.
  bool operator==(const MatVecTiling&) const = default;
};

// Those of a group. They never reach beyond a run of pairs.
int64_t UnitsOf(const MatVecSection& section, const MatVecTiling& tiling) {
  const int64_t run = section.pair_distance > 0 ? section.pair_distance : section.width;
  int64_t units = std::max<int64_t>(tiling.dots / std::max<int64_t>(section.dots, 1), 1);
  while (run % units != 0) --units;
  return units;
}

// Unless the output has its input's address, all threads first copy the slices that stay.
std::string KeptSlicesSource(const Region& region, size_t output, const SliceUpdate& slice,
                             int64_t threads, int64_t blocks, KernelWriter& writer) {
  const int64_t lanes = std::gcd(slice.inner, kVectorBytes / ByteWidth(slice.kept->dtype()));
  const std::string length = UpdatedLengthName(output);
  ScalarProgram program;
  ScalarizeKeptSlices(region, output, lanes, program);
  return absl::Substitute(R"(  const i64 $0 = $1;
  if (in$2 != out$3) {
#pragma unroll 1
    for (Index piece = blockIdx.x * $4 + threadIdx.x; piece < $0 * $5; piece += $6) {
      const i64 slice = Unsigned(piece) / $7 % Unsigned($0);
$8    }
  }
)",
                          length, writer.sizes().Argument(slice.length, length),
                          region.InputIndex(slice.kept), output, threads,
                          slice.part->type.elements() / lanes, blocks * threads,
                          slice.inner / lanes, writer.Write(program, 6));
}

KernelCall MatVecKernel(const Region& region, const MatVecSchedule& schedule,
                        const MatVecTiling& tiling, PassOptions options) {
  // The weights fix all its sizes but a cache's.
  options.takes_sizes = false;
  KernelWriter writer(region, options, nullptr, schedule.matvec->result());
  writer.LoadBeforeWaiting(region.InputIndex(schedule.matvec->operands[1]));
  std::string body = absl::Substitute(R"(  using Rows = RowLayout<$0, $1, 1, false>;
  Rows::Start();
  const Index lane = Rows::Lane();
  const bool is_first_group = Rows::Row<Index>() == 0;
)",
                                      tiling.threads, tiling.groups());
  int64_t blocks = 0;
  for (const MatVecSection& section : schedule.sections) {
    const int64_t units = UnitsOf(section, tiling);
    const int64_t groups = section.units() / units;
    ScalarProgram program;
    ColumnDealer dealer(tiling.threads, tiling.lanes, program);
    ScalarizeGroup(
        region, schedule, section, units, [&](int64_t length) { return dealer.Deal(length); },
        program);
    const int64_t first = std::exchange(blocks, blocks + CeilDiv(groups, tiling.groups()));
    // Spare threads repeat the last group, because every thread must reach the barriers.
    absl::SubstituteAndAppend(&body, R"(  if (blockIdx.x < $0) {
    const bool has_group = Rows::Row<Index>() < $1;
    const Index group = Min<Index>(Rows::Row<Index>() - $2, $3);
$4$5    return;
  }
)",
                              blocks, first * tiling.groups() + groups, first * tiling.groups(),
                              groups - 1, dealer.Definitions(writer.sizes()),
                              writer.Write(program, 4));
  }
  const int64_t threads = tiling.threads * tiling.groups();
  for (const MatVecPart& part : schedule.parts) {
    if (part.slice)
      body.insert(0, KeptSlicesSource(region, part.output, *part.slice, threads, blocks, writer));
  }
  return writer.Finish({.variant = absl::Substitute("matrix-vector, $0 threads for $1 columns",
                                                    tiling.threads, tiling.dots),
                        .extent = schedule.rows,
                        .blocks = blocks,
                        .threads = static_cast<int>(threads)},
                       EmitterKind::kMatVec, body);
}

// A thread holds one run of each row of the input, and decodes that run of several columns. Long
// runs save loads, and short ones leave more threads to hide the decoding.
std::vector<MatVecTiling> ChoosePackedTilings(const MatVecSchedule& schedule,
                                              const DeviceDescription& device) {
  constexpr int64_t kMostThreads = 512;
  constexpr int64_t kLeastThreadsOfSm = 256;
  const Type& words = schedule.matvec->operands[1]->type;
  const int64_t per_word = schedule.k / words.sizes()[1];
  const bool is_large = schedule.cost.bytes >= kMinTunedBytes;
  const int64_t lanes = std::gcd(schedule.k, is_large && schedule.rows == 1 ? 4 * per_word : 8);
  const int64_t runs = schedule.k / lanes;
  const int64_t threads =
      runs <= kWarp ? PowerOfTwoAtLeast(runs) : EvenPart(runs, kMostThreads, kWarp);
  const int64_t to_fill = words.sizes()[0] * threads / (kLeastThreadsOfSm * device.multiprocessors);
  const int64_t room = 8 / (schedule.rows * CeilDiv(runs, threads));
  const auto dots =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(std::min(room, to_fill), 1)));
  std::vector<MatVecTiling> tilings = {{threads, lanes, dots}};
  if (is_large && dots > 1) tilings.push_back({threads, lanes, dots / 2});
  if (is_large && threads % (2 * kWarp) == 0 && runs == threads)
    tilings.push_back({threads / 2, lanes, std::max<int64_t>(dots / 2, 1)});
  return tilings;
}

std::vector<MatVecTiling> ChooseMatVecTilings(const MatVecSchedule& schedule,
                                              const DeviceDescription& device) {
  if (schedule.matvec->op == Op::kPackedMatMul) return ChoosePackedTilings(schedule, device);
  // What a thread's registers hold, of the weights and of each row of the input.
  constexpr int64_t kMostWeightVectors = 16;
  constexpr int64_t kMostInputVectors = 4;
  // With fewer, a multiprocessor would have idle schedulers.
  constexpr int64_t kLeastThreadsOfSm = 128;
  const Type& weights = schedule.matvec->operands[1]->type;
  const int64_t lanes = kVectorBytes / ByteWidth(weights.dtype);
  const int64_t vectors = schedule.k / lanes;
  const int64_t wanted = CeilDiv(vectors * schedule.rows, kMostInputVectors);
  const int64_t threads = std::min(
      wanted <= kWarp ? std::min(PowerOfTwoAtLeast(vectors), kWarp) : RoundUp(wanted, kWarp),
      RoundUp(vectors, kWarp));
  // A block of 1,024 threads has 64 registers for each.
  const int64_t room = std::min(kMostWeightVectors, 4096 / threads) / CeilDiv(vectors, threads);
  const int64_t to_fill =
      weights.sizes()[0] * threads / (kLeastThreadsOfSm * device.multiprocessors);
  const auto dots = static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::max<int64_t>(std::min({room, to_fill, 8 / schedule.rows}), 1)));
  std::vector<MatVecTiling> tilings = {{threads, lanes, dots}};
  if (schedule.cost.bytes < kMinTunedBytes) return tilings;
  if (dots > 1) tilings.push_back({threads, lanes, dots / 2});
  if (threads >= kWarp && threads <= 256 && 2 * threads <= vectors)
    tilings.push_back({2 * threads, lanes, 2 * dots});
  return tilings;
}

}  // namespace

std::vector<KernelCall> EmitMatVec(const Region& region, const MatVecSchedule& schedule,
                                   const PassOptions& options) {
  std::vector<KernelCall> candidates;
  for (const MatVecTiling& tiling : ChooseMatVecTilings(schedule, options.device)) {
    candidates.push_back(MatVecKernel(region, schedule, tiling, options));
    if (!options.tunes) break;
  }
  return candidates;
}

}  // namespace opf
