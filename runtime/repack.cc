#include "runtime/repack.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/cuda/cuda.h"
#include "support/error.h"

namespace opf {
namespace {

// As in kernels/common/repack.cuh.
struct RepackJob {
  static constexpr int kAxes = kMostPaddedAxes + 1;
  const void* from = nullptr;
  void* to = nullptr;
  uint32_t unit_bytes = 0;
  std::array<uint32_t, kAxes> sizes{}, from_extents{}, to_extents{};
};

struct RepackBatch {
  std::array<RepackJob, 36> jobs;
  std::array<int64_t, 96> numbers{};
  void* numbers_to = nullptr;
  uint32_t number_count = 0;
};
static_assert(sizeof(RepackBatch) <= 4096, "the limit of a kernel's parameters on older drivers");

struct RepackedAxis {
  int64_t size, from, to;
};

// The innermost first, and in bytes. An axis without padding is one with that outside it.
std::vector<RepackedAxis> MergedAxes(const Repacking& repacking) {
  const int64_t width = repacking.element_bytes;
  std::vector<RepackedAxis> axes = {{width, width, width}};
  for (size_t i = repacking.sizes.size(); i-- > 0;) {
    if (axes.back().from != axes.back().size || axes.back().to != axes.back().size)
      axes.push_back({1, 1, 1});
    axes.back().size *= repacking.sizes[i];
    axes.back().from *= repacking.from_extents[i];
    axes.back().to *= repacking.to_extents[i];
  }
  return axes;
}

void CopyBox(const std::byte* from, std::byte* to, std::span<const RepackedAxis> axes) {
  if (axes.size() == 1) {
    std::copy_n(from, axes[0].size, to);
    return;
  }
  const std::span<const RepackedAxis> inner = axes.first(axes.size() - 1);
  int64_t from_stride = 1;
  int64_t to_stride = 1;
  for (const RepackedAxis& axis : inner) {
    from_stride *= axis.from;
    to_stride *= axis.to;
  }
  for (int64_t i = 0; i < axes.back().size; ++i)
    CopyBox(from + i * from_stride, to + i * to_stride, inner);
}

RepackJob JobOf(const Repacking& repacking) {
  std::vector<RepackedAxis> axes = MergedAxes(repacking);
  if (axes.size() > RepackJob::kAxes) throw InternalError("a tensor has too many padded axes");
  axes.resize(RepackJob::kAxes, {1, 1, 1});
  const uint64_t all = std::bit_cast<uintptr_t>(repacking.from) |
                       std::bit_cast<uintptr_t>(repacking.to) | axes[0].size | axes[0].from |
                       axes[0].to | 16;
  RepackJob job{repacking.from, repacking.to, uint32_t{1} << std::countr_zero(all)};
  for (int i = 0; i < RepackJob::kAxes; ++i) {
    const int64_t unit = i == 0 ? job.unit_bytes : 1;
    const int own = RepackJob::kAxes - 1 - i;
    job.sizes[own] = axes[i].size / unit;
    job.from_extents[own] = axes[i].from / unit;
    job.to_extents[own] = axes[i].to / unit;
  }
  return job;
}

int64_t CountWarpTasks(const RepackJob& job) {
  constexpr int64_t kUnitsOfWarp = 256;
  int64_t tasks = CeilDiv(job.to_extents.back(), kUnitsOfWarp);
  for (const uint32_t extent : std::span(job.to_extents).first(kMostPaddedAxes)) tasks *= extent;
  return tasks;
}

}  // namespace

void RepackOnHost(const Repacking& repacking) {
  auto* const to = static_cast<std::byte*>(repacking.to);
  if (repacking.sizes != repacking.to_extents)
    std::fill_n(to, Product(repacking.to_extents) * repacking.element_bytes, std::byte{0});
  if (Product(repacking.sizes) > 0)
    CopyBox(static_cast<const std::byte*>(repacking.from), to, MergedAxes(repacking));
}

const KernelCall& RepackKernel() {
  static const KernelCall kCall{.name = "repack", .source = "#include \"common/repack.cuh\"\n"};
  return kCall;
}

void EnqueueRepack(cudaKernel_t kernel, std::span<const Repacking> repackings,
                   std::span<const int64_t> numbers, void* numbers_to, cudaStream_t stream) {
  constexpr int64_t kWarps = 4;
  constexpr int64_t kMostBlocks = 4096;
  while (!repackings.empty() || !numbers.empty()) {
    RepackBatch batch{.numbers_to = numbers_to,
                      .number_count = static_cast<uint32_t>(numbers.size())};
    if (numbers.size() > batch.numbers.size()) throw InternalError("a run has too many sizes");
    std::ranges::copy(std::exchange(numbers, {}), batch.numbers.begin());
    const size_t count = std::min(repackings.size(), batch.jobs.size());
    int64_t tasks = 1;
    for (size_t i = 0; i < count; ++i) {
      batch.jobs[i] = JobOf(repackings[i]);
      tasks = std::max(tasks, CountWarpTasks(batch.jobs[i]));
    }
    repackings = repackings.subspan(count);
    const cudaLaunchConfig_t config{
        .gridDim = dim3(std::min(CeilDiv(tasks, kWarps), kMostBlocks), std::max<size_t>(count, 1)),
        .blockDim = dim3(32 * kWarps),
        .stream = stream};
    void* parameter = &batch;
    Check(cudaLaunchKernelExC(&config, kernel, &parameter), "padding inputs or outputs");
  }
}

}  // namespace opf
