// Each thread stores a few vectors of neighbouring elements. What is left after the last whole
// block takes one thread for each element, so one kernel serves every size.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/loop/kernels.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

struct LoopTiling {
  int threads;
  int lanes;
  int vectors;  // For each thread, a block's width apart.
};

KernelCall LoopKernel(const Region& region, int64_t elements, LoopTiling tiling,
                      const PassOptions& options) {
  const auto [threads, lanes, vectors] = tiling;
  const int64_t per_block = int64_t{threads} * lanes * vectors;
  const int64_t whole_blocks = elements / per_block;
  KernelWriter writer(region, options);

  std::string body;
  if (whole_blocks > 0) {
    ScalarProgram program;
    const int64_t last = (whole_blocks - 1) * threads * vectors + threads - 1;
    const Index first = program.Variable("first", last + 1, Varies::kWithExtent);
    std::vector<Index> positions;
    for (int64_t vector = 0; vector < vectors; ++vector) {
      for (int lane = 0; lane < lanes; ++lane)
        positions.push_back((first + vector * threads) * lanes + lane);
    }
    ScalarizeElements(region, positions, program);
    body = absl::Substitute(R"(  if (block < whole_blocks) {
    const Index first = Index(block) * $0 + threadIdx.x;
$1    return;
  }
)",
                            threads * vectors, writer.Write(program, 4));
  }
  ScalarProgram tail;
  ScalarizeElements(region, {tail.Variable("i", elements, Varies::kWithExtent)}, tail);
  body = absl::Substitute(R"(  const u32 block = BlockNumber(is_backward);
  const Index whole_blocks = Unsigned(extent) / $0;
$1  const Index i = whole_blocks * $0 + (block - whole_blocks) * $2 + threadIdx.x;
  if (i >= extent) return;
$3)",
                          per_block, body, threads, writer.Write(tail, 2));
  KernelCall call{
      .variant = absl::Substitute("$0 threads, $1 x $2 elements each", threads, vectors, lanes),
      .extent = elements,
      .blocks = whole_blocks + CeilDiv(elements % per_block, threads),
      .threads = threads,
      .is_reversible = true};
  if (whole_blocks == 0) call.guards.push_back({Guard::Kind::kExtentAtMost, per_block - 1});
  return writer.Finish(std::move(call), EmitterKind::kLoop, body);
}

// The loads are then single elements, and a warp's lie closest if each thread has one window.
bool PoolsUnalignedRows(const Region& region) {
  return std::ranges::any_of(region.nodes, [&](const Node* node) {
    if (node->op != Op::kWindow || region.InputIndex(node->operands[0]) < 0) return false;
    const Type& image = node->operands[0]->type;
    return node->window().axes.back() == image.rank() - 1 && node->window().steps.back() > 1 &&
           image.sizes().back() % 2 != 0;
  });
}

}  // namespace

std::vector<KernelCall> EmitVectors(const Region& region, const LoopSchedule& schedule,
                                    const PassOptions& options) {
  const int64_t elements = schedule.elements;
  int lanes = KernelWriter(region, options).vector_lanes();
  // A thread that reads many elements for each one that it stores needs no wider store.
  while (lanes > 1 && (lanes * schedule.instructions > kMaxUnrolledInstructions ||
                       lanes * schedule.loaded_bytes > 256)) {
    lanes /= 2;
  }
  if (PoolsUnalignedRows(region)) lanes = 1;
  constexpr double kLeastTunedUs = 4;
  if (schedule.cost.bytes < kMinTunedBytes && schedule.throughput_us < kLeastTunedUs)
    return {LoopKernel(region, elements, {128, lanes, 1}, options)};
  const bool slides = Slides(region);
  std::vector<KernelCall> candidates;
  if (slides) candidates = EmitStencils(region, schedule, options);
  if (candidates.size() > 1) return candidates;
  for (const LoopTiling tiling : {LoopTiling{256, lanes, 1}, {256, lanes, 2}, {128, lanes, 4}}) {
    if (tiling.vectors > 1 &&
        tiling.vectors * lanes * schedule.instructions > kMaxUnrolledInstructions)
      continue;
    candidates.push_back(LoopKernel(region, elements, tiling, options));
    if (!options.tunes) return candidates;
  }
  if (slides) return candidates;
  constexpr size_t kMostPlain = 2;
  const std::vector<KernelCall> banded = EmitStencils(region, schedule, options);
  if (!banded.empty()) candidates.resize(std::min(candidates.size(), kMostPlain));
  candidates.insert(candidates.end(), banded.begin(), banded.end());
  return candidates;
}

}  // namespace opf
