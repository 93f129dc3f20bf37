#include "codegen/matmul/cost.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

// The 16-bit instructions of the same size that one step is worth.
int InstructionsPerStep(GemmForm form) {
  return form == GemmForm::kSplitTf32 ? 12 : form == GemmForm::kSplitFp16 ? 6 : 4;
}

// Of one instruction for 64 rows.
double MmaCycles(int columns, const DeviceDescription& device) {
  return std::max(2.0 * 64 * 16 * columns / device.architecture().tensor_flops_per_cycle,
                  device.rates().gemm.least_mma_cycles);
}

double CountWaves(const GemmProblem& problem, const GemmTiling& tiling,
                  const DeviceDescription& device) {
  const int64_t at_once = tiling.kept_steps > 0 ? CountResidentBlocks(problem, tiling, 1, device)
                                                : device.multiprocessors;
  return Real(CeilDiv(CountTiles(problem, tiling), at_once));
}

// A group's own instructions wait for each other, and those of all groups share the schedulers.
double ComputedStepCycles(const GemmProblem& problem, const GemmTiling& tiling,
                          const DeviceDescription& device) {
  if (problem.prologue_instructions == 0) return 0;
  const GemmRates& rates = device.rates().gemm;
  const double issue = Real(64 * problem.step_elements() * problem.prologue_instructions) /
                       rates.epilogue_instructions_per_cycle;
  const double inner = Real(CeilDiv(problem.inner_depth, 16)) * MmaCycles(64, device);
  const double tensor = inner + 4 * MmaCycles(tiling.columns, device);
  return std::max({tiling.groups * issue, tiling.groups * tensor,
                   rates.least_step_cycles + issue + (inner > 0 ? tensor : 0)});
}

// A step's share of its patch is loaded, and its weights unless they stay.
double PatchStepCycles(const GemmProblem& problem, const GemmTiling& tiling,
                       const DeviceDescription& device) {
  const GemmRates& rates = device.rates().gemm;
  const GemmTiling::Patch& patch = *tiling.patch;
  const int64_t tiles = CountTiles(problem, tiling);
  const double mmas = Real(tiling.rows / 64 * problem.k) / Real(16 * CountSteps(problem, tiling));
  const double loaded =
      Real(kStepBytes * patch.height * patch.width) / Real(problem.patches->taps) +
      (tiling.kept_steps > 0 && tiles > device.multiprocessors ? 0 : tiling.stage_bytes());
  const double busy_share = std::min(1.0, Real(tiles) / device.multiprocessors);
  return std::max(
      {mmas * MmaCycles(tiling.columns, device),
       (mmas * (64 + tiling.columns) * 32 + loaded) / rates.shared_bytes_per_cycle,
       loaded * busy_share / rates.l2_bytes_per_cycle, loaded / rates.intake_bytes_per_cycle,
       tiling.kept_steps > 0
           ? 0
           : std::max(rates.least_step_cycles, rates.load_latency_cycles / (tiling.stages() - 1))});
}

double StepCycles(const GemmProblem& problem, const GemmTiling& tiling,
                  const DeviceDescription& device) {
  using enum GemmTiling::Pairing;
  if (tiling.patch) return PatchStepCycles(problem, tiling, device);
  const GemmRates& rates = device.rates().gemm;
  const double rows = tiling.rows;
  const double columns = tiling.columns;
  const double mmas = rows / 64 * InstructionsPerStep(problem.form);
  const double tensor = mmas * MmaCycles(tiling.columns, device);
  // A B that stays is loaded with the first tile.
  const double share_of_b = tiling.kept_steps > 0 ? 1 / CountWaves(problem, tiling, device) : 1;
  const double written =
      tiling.stage_bytes() - (1 - share_of_b) * (tiling.stage_bytes() - rows * kStepBytes);
  const double loaded_rows =
      (tiling.inner_steps > 0 ? 64.0 * tiling.inner_steps / (tiling.pairing == kStacked ? 2 : 1)
       : tiling.pairing == kSideBySide ? rows / 2
                                       : rows) +
      (tiling.pairing == kStacked ? columns / 2 : columns) * (tiling.has_low_b ? 2 : 1) *
          share_of_b +
      rows * problem.chain_trips;
  const double unloaded_rows = std::max(rows - Real(RoundUp(problem.m, 8)), 0.0);
  const double busy_share =
      std::min(1.0, Real(CountTiles(problem, tiling)) / device.multiprocessors);
  return std::max({tensor, tiling.has_low_b ? rates.split_tf32_step_cycles : 0,
                   ComputedStepCycles(problem, tiling, device),
                   tiling.wgmma ? rates.least_step_cycles : 0,
                   problem.moments == 0 || problem.has_run_sums
                       ? 0
                       : rows * 64 * (problem.moments + 1) / rates.epilogue_instructions_per_cycle,
                   (mmas * ((tiling.has_low_b ? 22 : 64) + columns) * 32 + written) /
                       rates.shared_bytes_per_cycle,
                   (loaded_rows - unloaded_rows / (tiling.pairing == kNone ? 1 : 2)) * kStepBytes *
                       busy_share / rates.l2_bytes_per_cycle,
                   (written + (rows * problem.chain_trips - unloaded_rows) * kStepBytes) /
                       rates.intake_bytes_per_cycle,
                   rates.load_latency_cycles / std::max(tiling.stages() - 1, 1)});
}

// From the first load to the last store, with the best tiling and no epilogue.
double BareCycles(const GemmProblem& any, const PassOptions& options) {
  constexpr size_t kMostKnown = 4096;
  const DeviceDescription& device = options.device;
  const GemmRates& rates = device.rates().gemm;
  // Layers repeat, and each asks about many variants of its problem.
  const auto key =
      std::tuple(any.form, any.batch, any.m, any.n, any.k, device.capability,
                 device.multiprocessors, options.uses_wgmma(), any.patches,
                 any.prologue_instructions, any.inner_depth, any.chain_trips, any.moments,
                 any.has_run_sums, any.part_columns, any.patches && options.takes_sizes);
  thread_local absl::flat_hash_map<std::remove_const_t<decltype(key)>, double> known;
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() >= kMostKnown) known.clear();
  GemmProblem problem = GemmProblem::Bare(any.form, any.batch, any.m, any.n, any.k);
  problem.patches = any.patches;
  problem.inner_depth = any.inner_depth;
  problem.chain_trips = any.chain_trips;
  problem.moments = any.moments;
  problem.has_run_sums = any.has_run_sums;
  problem.part_columns = any.part_columns;
  problem.prologue_instructions = any.prologue_instructions;
  const GemmTiling tiling = ChooseGemmTilings(problem, options).front();
  // Every tiling waits about as long for these, so they do not rank tilings.
  const int64_t last_stores =
      std::min<int64_t>(tiling.rows, problem.m) * tiling.columns * problem.result_width;
  // TMA takes as long for a part of a row's step as for all, and a short loop hides little of that.
  const bool has_short_rows = problem.steps() <= 2 && problem.k % problem.step_elements() != 0;
  const double first_loads =
      rates.load_latency_cycles + (has_short_rows ? rates.tile_row_cycles * tiling.rows / 2 : 0);
  return known[key] = first_loads + PredictCycles(problem, tiling, device) +
                      Real(last_stores) / rates.intake_bytes_per_cycle;
}

// About half of an epilogue overlaps with the main loop.
double ExposedEpilogueUs(const GemmProblem& problem, const DeviceDescription& device) {
  return Real(problem.instructions) * Real(problem.batch * problem.m * problem.n) /
         (2 * device.instructions_per_us() * device.rates().arithmetic_efficiency);
}

int64_t OperandAndResultBytes(const GemmProblem& problem, bool has_low_b) {
  const int64_t width = ElementBytes(problem.form);
  // The taps of a convolution read the same pixels.
  const int64_t read = problem.k / (problem.patches ? problem.patches->taps : 1);
  return problem.batch * problem.m * (read * width + problem.n * problem.result_width) +
         (problem.has_one_b ? 1 : problem.batch) * problem.n * problem.k * width *
             (has_low_b ? 2 : 1);
}

double GemmFlops(const GemmProblem& problem) {
  return 2 * Real(problem.batch * problem.m) * Real((problem.n + problem.inner_depth) * problem.k);
}

double TensorCoresUs(const GemmProblem& problem, const DeviceDescription& device) {
  return GemmFlops(problem) /
         (PeakFlopsPerUs(problem.form, device) * device.rates().arithmetic_efficiency);
}

}  // namespace

double PredictCycles(const GemmProblem& problem, const GemmTiling& tiling,
                     const DeviceDescription& device) {
  // For each accumulator: a way through shared memory, or a load that TMA does not make.
  constexpr int kDetourInstructions = 8;
  // For each accumulator whose store no other tile's loop hides, and for a row that TMA leaves.
  constexpr double kStoreCycles = 0.12;
  constexpr double kPartialBoxRowCycles = 4;
  constexpr int64_t kMostStepsOfShortLoop = 48;
  const GemmRates& rates = device.rates().gemm;
  const double loop = StepCycles(problem, tiling, device) * Real(CountSliceSteps(problem, tiling));
  const bool loads_residual = problem.has_residual && !tiling.stages_residual;
  const int detours = (tiling.has_pieces ? 1 : 0) + (loads_residual ? 1 : 0);
  const double epilogue = Real(int64_t{tiling.rows} * tiling.columns) *
                          (problem.instructions + detours * kDetourInstructions) /
                          rates.epilogue_instructions_per_cycle;
  const double waves = CountWaves(problem, tiling, device);
  // Nothing is multiplied before a whole patch is there.
  const double start = (tiling.is_light ? 0 : device.rates().heavy_start_cycles) +
                       (tiling.patch ? tiling.patch->bytes / rates.intake_bytes_per_cycle : 0) +
                       (tiling.slices > 1 ? rates.slice_cycles + tiling.received_bytes() /
                                                                     rates.cluster_bytes_per_cycle
                                          : 0);
  // One group alone has half the threads for its epilogue. Two light blocks alternate by chance.
  const bool overlaps = tiling.groups == 1 || tiling.is_light;
  // A third group's epilogue shares its schedulers with another.
  const double overlapping = tiling.turns() > 2 ? 2.4 : 2;
  double further_tile =
      overlaps ? std::max(loop, (loop + 2 * epilogue) / overlapping) : loop + epilogue;
  // Over a longer loop, the power that a large tile saves makes up for its stores.
  if (!overlaps && problem.steps() <= kMostStepsOfShortLoop)
    further_tile += kStoreCycles * tiling.rows * tiling.columns;
  if (tiling.boxes > 0 && int64_t{tiling.columns} * problem.result_width /
                                  problem.accumulators_per_result % kStepBytes !=
                              0)
    further_tile += kPartialBoxRowCycles * tiling.rows;
  // So short a loop hides neither a tile's start nor TMA's time for each row.
  if (problem.steps() <= 2)
    further_tile =
        std::hypot(further_tile, rates.tile_cycles + rates.tile_row_cycles * tiling.rows);
  return start + (waves - 1) * further_tile + loop + 2 * epilogue / std::min(tiling.groups, 2);
}

double CrowdingCycles(const GemmProblem& problem, const GemmTiling& tiling,
                      const DeviceDescription& device) {
  constexpr double kPartialLineCycles = 900;
  constexpr double kClustersOnAllSmsCycles = 1000;
  if (problem.form != GemmForm::k16Bit || !tiling.wgmma) return 0;
  const double busy_share =
      std::min(Real(CountTiles(problem, tiling)) / device.multiprocessors, 1.0);
  return (tiling.columns % problem.step_elements() != 0 ? kPartialLineCycles : 0) +
         (tiling.slices > 1 ? kClustersOnAllSmsCycles * busy_share : 0);
}

double PeakFlopsPerUs(GemmForm form, const DeviceDescription& device) {
  const auto time_of = [](GemmForm any) { return InstructionsPerStep(any) * ElementBytes(any); };
  return device.matmul_flops_per_us(DType::kF16, false) * time_of(GemmForm::k16Bit) / time_of(form);
}

double GemmRooflineUs(const GemmProblem& problem, double memory_us,
                      const DeviceDescription& device) {
  return std::max(memory_us, TensorCoresUs(problem, device) + ExposedEpilogueUs(problem, device));
}

double PredictGemmUs(const GemmProblem& problem, double memory_us, const PassOptions& options) {
  const DeviceDescription& device = options.device;
  const double main_loop_us =
      std::max(TensorCoresUs(problem, device), device.CyclesToUs(BareCycles(problem, options)));
  // Waiting for memory hides up to half of what is left of it.
  const double half_epilogue_us = ExposedEpilogueUs(problem, device) / 2;
  const GemmRates& rates = device.rates().gemm;
  return std::max(memory_us, main_loop_us + half_epilogue_us) + half_epilogue_us +
         (problem.prologue_instructions > 0
              ? rates.prologue_latency_us + rates.prologue_share * main_loop_us
              : 0) +
         (problem.moments > 0 && !problem.has_run_sums ? rates.moments_share * main_loop_us : 0) +
         (problem.has_residual ? rates.residual_latency_us : 0);
}

double PredictGemmUs(const GemmProblem& problem, const PassOptions& options) {
  const int64_t bytes = OperandAndResultBytes(problem, problem.form == GemmForm::kSplitTf32);
  return PredictGemmUs(problem, options.device.MemoryUs(bytes), options);
}

SplitK ChooseSplitK(const GemmProblem& problem, RowKernelsAround around,
                    const PassOptions& options) {
  const int64_t grain = std::max<int64_t>(64, problem.step_elements());
  const DeviceDescription& device = options.device;
  const GemmRates& rates = device.rates().gemm;
  const double memory_us =
      device.MemoryUs(OperandAndResultBytes(problem, problem.form == GemmForm::kSplitTf32));
  SplitK best{1, PredictGemmUs(problem, memory_us, options)};
  // All slices must fit one wave.
  const int64_t tiles =
      CeilDiv(problem.m, 128) * CeilDiv(problem.n, problem.promotes() ? 128 : 256);
  const bool needs_patches = problem.patches && problem.patches->is_required;
  const int64_t most = problem.batch > 1 || needs_patches ? 1 : device.multiprocessors / tiles;
  for (int64_t slices = 2; slices <= std::min(most, problem.k / grain); ++slices) {
    if (problem.k % (slices * grain) != 0) continue;
    const GemmProblem sliced =
        GemmProblem::Bare(problem.form, slices, problem.m, problem.n, problem.k / slices);
    // A thread loads its slices one after another.
    const double adding_us =
        (around.behind ? rates.slices_in_row_kernel_us : rates.extra_kernel_us) +
        rates.slice_us * Real(slices) +
        Real(4 * slices * problem.m * problem.n) / rates.l2_bytes_per_us;
    const double time_us = PredictGemmUs(sliced, memory_us, options) + adding_us;
    if (time_us < best.time_us) best = {slices, time_us};
  }
  if (problem.form != GemmForm::kSplitFp16) return best;
  const double pass_us = 4 * Real(problem.batch * problem.m * problem.k) / device.bytes_per_us;
  best.time_us +=
      around.before ? rates.extra_kernel_us + pass_us : rates.splitting_kernel_us + 2 * pass_us;
  return best;
}

double PredictLibraryUs(const GemmProblem& problem, const PassOptions& options) {
  const DeviceDescription& device = options.device;
  const GemmRates& rates = device.rates().gemm;
  if (!problem.is_split()) return rates.library_share * ChooseSplitK(problem, {}, options).time_us;
  const double arithmetic_us =
      GemmFlops(problem) /
      (device.matmul_flops_per_us(DType::kF32, false) * rates.library_fp32_efficiency);
  // A few rows go to its matrix-vector kernels, which have no tiles to fill.
  const double tiled = std::min(static_cast<double>(problem.m) / 64, 1.0);
  return std::max(device.MemoryUs(OperandAndResultBytes(problem, false)),
                  arithmetic_us + tiled * rates.library_fp32_ramp_us);
}

}  // namespace opf
