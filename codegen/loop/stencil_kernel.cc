// Where neighbouring rows of the result read the same values, as in a depthwise convolution or an
// overlapping pool, each thread takes a vector from several rows and loads those values once.
#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/loop/kernels.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

constexpr int kStencilThreads = 128;
// More would not stay in a thread's registers.
constexpr int64_t kMostLoadedBytes = 1024;

struct Stencil {
  int64_t width, rows, lanes;  // Of the result's last axis, and a thread's share.
};

ScalarProgram StencilProgram(const Region& region, const Stencil& stencil) {
  const auto [width, rows, lanes] = stencil;
  ScalarProgram program;
  const Index band = program.Variable("band", region.outputs[0]->type.elements() / (width * rows),
                                      Varies::kWithExtent);
  const Index vector = program.Variable("vector", width / lanes, Varies::kWithinBlock);
  std::vector<Index> positions;
  positions.reserve(rows * lanes);
  for (int64_t i = 0; i < rows * lanes; ++i)
    positions.push_back((band * rows + i / lanes) * width + vector * lanes + i % lanes);
  ScalarizeElements(region, positions, program);
  return program;
}

int64_t BytesLoaded(const ScalarProgram& program) {
  int64_t bytes = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    if (program[scalar].kind == Instruction::Kind::kLoad) bytes += ByteWidth(program[scalar].dtype);
  }
  return bytes;
}

KernelCall StencilKernel(const Region& region, const Stencil& stencil, const PassOptions& options) {
  const int64_t elements = region.outputs[0]->type.elements();
  KernelWriter writer(region, options);
  const std::string body =
      absl::Substitute(R"(  const Unsigned thread = Unsigned(blockIdx.x) * $0 + threadIdx.x;
  const Index band = thread / $1, vector = thread % $1;
  if (band * $2 >= extent) return;
$3)",
                       kStencilThreads, stencil.width / stencil.lanes, stencil.width * stencil.rows,
                       writer.Write(StencilProgram(region, stencil), 2));
  return writer.Finish(
      {.variant = absl::Substitute("$0 threads, $1 rows of $2 elements each", kStencilThreads,
                                   stencil.rows, stencil.lanes),
       .extent = elements,
       .blocks = CeilDiv(elements / (stencil.rows * stencil.lanes), kStencilThreads),
       .threads = kStencilThreads},
      EmitterKind::kLoop, body);
}

}  // namespace

std::vector<KernelCall> EmitStencils(const Region& region, const LoopSchedule& schedule,
                                     const PassOptions& options) {
  const Ints sizes = region.outputs[0]->type.sizes();
  const auto slides = [](const Node* node) {
    return IsShortDepthwise(*node) || node->op == Op::kWindow;
  };
  if (sizes.size() < 3 || std::ranges::none_of(region.nodes, slides)) return {};
  const int64_t widest =
      std::gcd<int64_t>(sizes.back(), KernelWriter(region, options).vector_lanes());
  const int64_t to_fill = Product(sizes) / (int64_t{options.device.multiprocessors} * 512);
  const int64_t most =
      std::min({int64_t{32}, to_fill,
                int64_t{4} * kMaxUnrolledInstructions / std::max(schedule.instructions, 1)});
  std::vector<KernelCall> candidates;
  for (int64_t lanes = widest; lanes >= std::max<int64_t>(widest / 4, 1); lanes /= 2) {
    Stencil stencil{sizes.back(), std::min<int64_t>(most / lanes, 8), lanes};
    while (stencil.rows > 1 && sizes.end()[-2] % stencil.rows != 0) --stencil.rows;
    if (stencil.rows < 2) continue;
    const int64_t apart =
        stencil.rows * BytesLoaded(StencilProgram(region, {sizes.back(), 1, lanes}));
    const int64_t together = BytesLoaded(StencilProgram(region, stencil));
    if (together * 10 < apart * 9 && together <= kMostLoadedBytes)
      candidates.push_back(StencilKernel(region, stencil, options));
  }
  return candidates;
}

}  // namespace opf
