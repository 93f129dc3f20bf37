// The limits and the measured rates of one generation of GPUs.
#pragma once

#include <cstdint>

namespace opf {

// The defaults of all rates are an H100's, which also stand in for GPUs that were not measured.
// Cycles are those of one SM.

struct GemmRates {
  double shared_bytes_per_cycle = 128;
  double l2_bytes_per_cycle = 33;      // While all SMs load.
  double intake_bytes_per_cycle = 47;  // From L2, or by multicast.
  double epilogue_instructions_per_cycle = 80;
  double load_latency_cycles = 1200;
  // What a tile takes at least, and further cycles for each of its rows.
  double tile_cycles = 1400, tile_row_cycles = 10;
  double split_tf32_step_cycles = 750;                    // Its instructions wait for each other.
  double least_step_cycles = 250, least_mma_cycles = 38;  // However narrow the tile is.
  // Split-K in a cluster: the sums' way to another block.
  double slice_cycles = 700, cluster_bytes_per_cycle = 24;
  double residual_latency_us = 1;
  // Computing A: its first loads, and the share by which the main loop takes longer.
  double prologue_latency_us = 0.7, prologue_share = 0.15;
  double moments_share = 0.24;      // The same for adding up A's rows for a norm.
  double long_runs_share = 0.035;   // The same where an earlier kernel has added up long runs.
  double longest_with_norm_us = 6;  // A longer one loses more to a norm than that kernel takes.
  // Split-K: a kernel that adds the slices, and its time for each slice.
  double extra_kernel_us = 1.5;
  double slices_in_row_kernel_us = 0.2;
  double slice_us = 0.06;
  double l2_bytes_per_us = 4e6;
  double splitting_kernel_us = 6;  // It makes several reductions, one after another.
  // cuBLASLt's time as a share of ours on tensor cores. Its plain fp32 kernels seldom have tiles
  // that suit a small problem.
  double library_share = 0.99;
  double library_fp32_efficiency = 0.75;
  double library_fp32_ramp_us = 4;
};

// Cycles for each of the things that codegen/conv/cost.cc counts in a tile, fitted to the times of
// several hundred tilings.
struct ConvRates {
  // Shared memory and L1 have one data path, which tensor cores read their operands through too.
  struct {
    double operand_line = 1.08, accumulator = 0.079, box = 0.115, loaded_byte = 0.021;
    double stored_byte = 0.033, collected_byte = 0.06, run = 14, partial_sector = 0.23;
  } data_path;
  struct {
    double gather_instruction = 0.0034, accumulator = 0.035, box = 0.25, arithmetic = 0.0033;
    double run = 11.5, partial_result = 0.3, thread = 2.2, mma = 21;
  } issue;
  struct {
    double loaded_byte = 0.036, stored_byte = 0.047, partial_sector = 1.9;
  } l2;
  struct {
    double start = 1440, gather_call = 890, slice = 63, tensor_cycle = 0.58, byte = 0.027;
    double issue_cycle_per_thread = 470;
  } latency;
  double tensor_share = 0.8;
};

// The same for codegen/conv/persistent/cost.cc. The median error of the fit is 11%.
struct PersistentConvRates {
  struct {
    double patch_line = 0.28, load = 0.31, loaded_byte = 0.053, piece = 0.4;
    double stored_byte = 0.063, blocking_byte = 0.083;
  } data_path;
  struct {
    double arithmetic = 0.27, unit = 64, totalled_sum = 2.5;
    double gather_instruction = 0.37, run = 13, group = 30;
  } issue;
  struct {
    double byte = 0.046, partial_sector = 5.8;
  } memory;
  struct {
    double unit = 74, mma = 17, finish = 1.6, moving = 1.9;
    double collected_byte = 0.08, epilogue_byte = 0.2;
  } latency;
  struct {
    double issue = 2.5, unit = 700;
  } turns;
  double start = 19500, weights_byte = 0.065;
  // With fewer registers to spare, the compiler may spill some.
  int tight_registers = 16;
  double tight_factor = 1.05;
};

struct DepthwiseRates {
  double instruction_cycles = 0.36, lone_instruction_cycles = 2.5, start_cycles = 1500;
};

struct AttentionRates {
  double efficiency = 0.45;  // Of tensor cores: the softmax takes about as long as they do.
  double task_cycles = 900;
  double softmax_key_cycles = 4, softmax_tile_cycles = 160;
  double tf32_task_cycles = 2000;
  double tf32_key_cycles = 16, split_key_cycles = 20;  // All but tensor cores.
  double share_cycles = 150;  // To take over the sums of a warpgroup that had other keys.
  double join_cycles = 4000, joined_values_per_cycle = 400;
  // Large heads. Two blocks add up their scores for one key of 128 queries, and one stores sums.
  double exchange_key_cycles = 23, stored_bytes_per_cycle = 12;
  double joined_part_cycles = 300;
  double unfused_efficiency = 0.72;       // Of tensor cores, in its two matmuls.
  double vector_elements_per_cycle = 32;  // For one query, without tensor cores.
  double cluster_us = 0.4;
};

// The time of a kernel behind another: a start in place of the launch, and a factor on the rest.
// bench/forecast.py prints those that fit a run best.
struct ChainedTime {
  double start_us, factor;
};

struct Rates {
  double launch_us = 2;
  double short_launch_us = 25;  // Below this, a launch does not fill the GPU by itself.
  // A graph with branches takes longer to launch, and so does each join.
  double branching_us = 12, join_us = 1;
  // The shares of the datasheet's rates that good kernels reach.
  double memory_efficiency = 0.88, arithmetic_efficiency = 0.72, clock_efficiency = 0.9;
  double exposed_arithmetic_share = 0.125;  // What waiting for memory does not hide of a loop.
  int scalar_load_instructions = 7;         // L1 takes as long for a warp's load.
  double repeated_load_cycles = 40;         // For each of the many loads of a stencil's thread.
  // A block that needs a whole SM can start only once the kernel before it has left.
  double heavy_start_cycles = 1000;
  ChainedTime chained_library = {3.5, 1}, chained_gemm = {1.3, 1}, chained_conv = {2.8, 1.2};
  ChainedTime chained_attention = {5.5, 1.05}, chained_split_attention = {5.5, 0.85};
  ChainedTime chained_vector_attention = {2.2, 1};
  ChainedTime chained_cached = {1.3, 0.8}, chained_streaming = {1.3, 1};
  GemmRates gemm;
  ConvRates conv;
  PersistentConvRates persistent_conv;
  DepthwiseRates depthwise;
  AttentionRates attention;
};

struct Architecture {
  // The newest one that is no newer than a compute capability, such as 90 for 9.0.
  static const Architecture& Of(int capability);

  int first_capability = 0;
  int fp32_lanes = 128;               // Of one SM.
  int tensor_flops_per_cycle = 1024;  // Of one SM, dense fp16 with fp32 accumulators.
  bool has_mma = true;                // The mma.sync and cp.async of our kernels.
  bool has_wgmma = false;             // And TMA.
  bool has_clusters = false;
  bool has_pdl = false;  // Programmatic dependent launch.
  // Its rates were measured, so costs may prefer our GEMMs and convolutions to the libraries'.
  bool is_measured = false;
  int registers = 65536;  // Of one SM.
  int shared_bytes = 100 << 10;
  int system_shared_bytes = 1 << 10;  // The driver takes these for each block.
  // For a block that has its SM to itself, for one of two, and for a kernel that any GPU can run.
  int block_shared_bytes = 99 << 10, paired_shared_bytes = 49 << 10;
  int exclusive_shared_bytes = 0;  // So much keeps a second block of the same kernel off an SM.
  int portable_shared_bytes = 96 << 10;
  int64_t longest_row = 1 << 15;    // That a row kernel holds on chip.
  int64_t cached_bytes = 24 << 20;  // So much stays in L2 from one kernel to the next.
  Rates rates;
};

}  // namespace opf
