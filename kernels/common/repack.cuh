// Copies boxes of elements between two layouts, and zeroes the rest of each target.
// runtime/repack.cc has the same structures.
#pragma once

#include "common/storage.cuh"

// The last axis counts in units of `unit_bytes`.
struct RepackJob {
  static constexpr int kAxes = 5;
  const u8* from;
  u8* to;
  u32 unit_bytes;
  u32 sizes[kAxes], from_extents[kAxes], to_extents[kAxes];
};

struct RepackBatch {
  RepackJob jobs[36];
  i64 numbers[96];
  i64* numbers_to;
  u32 number_count;
};

// A warp takes a piece of a row at a time.
template <class Unit>
inline void RepackRows(const RepackJob& job) {
  constexpr int kLast = RepackJob::kAxes - 1;
  constexpr u32 kUnitsOfLane = 8;
  const u32 length = job.to_extents[kLast];
  const u32 pieces = (length + 32 * kUnitsOfLane - 1) / (32 * kUnitsOfLane);
  u32 tasks = pieces;
  for (int axis = 0; axis < kLast; ++axis) tasks *= job.to_extents[axis];
  const u32 warps = gridDim.x * blockDim.x / 32;
  for (u32 task = (blockIdx.x * blockDim.x + threadIdx.x) / 32; task < tasks; task += warps) {
    const u32 row = task / pieces;
    u32 filled = job.sizes[kLast];
    u64 from_row = 0;
    u64 stride = job.from_extents[kLast];
    u32 rest = row;
    for (int axis = kLast - 1; axis >= 0; --axis) {
      const u32 index = rest % job.to_extents[axis];
      rest /= job.to_extents[axis];
      if (index >= job.sizes[axis]) filled = 0;
      from_row += index * stride;
      stride *= job.from_extents[axis];
    }
    const Unit* from = reinterpret_cast<const Unit*>(job.from) + from_row;
    Unit* to = reinterpret_cast<Unit*>(job.to) + u64{row} * length;
    const u32 first = task % pieces * 32 * kUnitsOfLane + threadIdx.x % 32;
    Unit units[kUnitsOfLane];
#pragma unroll
    for (u32 i = 0; i < kUnitsOfLane; ++i)
      units[i] = first + i * 32 < filled ? from[first + i * 32] : Unit{};
#pragma unroll
    for (u32 i = 0; i < kUnitsOfLane; ++i) {
      if (first + i * 32 < length) to[first + i * 32] = units[i];
    }
  }
}

// A row of blocks for each job.
extern "C" __global__ void repack(const __grid_constant__ RepackBatch batch) {
  if (blockIdx.x + blockIdx.y == 0 && threadIdx.x < batch.number_count)
    batch.numbers_to[threadIdx.x] = batch.numbers[threadIdx.x];
  const RepackJob& job = batch.jobs[blockIdx.y];
  if (job.unit_bytes == 16) RepackRows<uint4>(job);
  if (job.unit_bytes == 8) RepackRows<u64>(job);
  if (job.unit_bytes == 4) RepackRows<u32>(job);
  if (job.unit_bytes == 2) RepackRows<u16>(job);
  if (job.unit_bytes == 1) RepackRows<u8>(job);
}
