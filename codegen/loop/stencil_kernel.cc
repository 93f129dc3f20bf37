// Where neighbouring rows of the result read the same values, as in a depthwise convolution, an
// overlapping pool or a norm's factors, each thread takes a vector from several rows and loads
// those values once.
#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/loop/kernels.h"
#include "codegen/scalar/access.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

constexpr int kStencilThreads = 128;
// More would not stay in a thread's registers.
constexpr int64_t kMostLoadedBytes = 1024;

struct Stencil {
  int64_t height, width;  // The result's last two axes.
  int64_t rows, lanes;    // A thread's share of them.

  // The last band then overlaps the one before, and both store the same values.
  bool is_ragged() const { return height % rows != 0; }
};

ScalarProgram StencilProgram(const Region& region, const Stencil& stencil) {
  const auto [height, width, rows, lanes] = stencil;
  const int64_t all_rows = region.outputs[0]->type.elements() / width;
  ScalarProgram program;
  const Index first_row =
      stencil.is_ragged()
          ? program.Variable("matrix", all_rows / height, Varies::kWithExtent) * height +
                program.Variable("top", height - rows + 1, Varies::kWithinBlock)
          : program.Variable("band", all_rows / rows, Varies::kWithExtent) * rows;
  const Index vector = program.Variable("vector", width / lanes, Varies::kWithinBlock);
  std::vector<Index> positions;
  positions.reserve(rows * lanes);
  for (int64_t i = 0; i < rows * lanes; ++i)
    positions.push_back((first_row + i / lanes) * width + vector * lanes + i % lanes);
  ScalarizeElements(region, positions, program);
  return program;
}

// Bands that divide the height, unless they are much lower than those that do not.
int64_t RowsOfBand(int64_t height, int64_t most) {
  int64_t even = std::max<int64_t>(most, 1);
  const int64_t ragged = CeilDiv(height, CeilDiv(height, even));
  while (height % even != 0) --even;
  return even * 2 > ragged ? even : ragged;
}

std::string BandSource(const Stencil& stencil, SizeArguments& sizes) {
  if (!stencil.is_ragged())
    return absl::Substitute("  if (band * $0 >= extent) return;\n", stencil.width * stencil.rows);
  const int64_t bands = CeilDiv(stencil.height, stencil.rows);
  const std::string matrix = sizes.Quotient("band", bands);
  const std::string own = sizes.Remainder("band", bands);
  const std::string last_top = sizes.Size(stencil.height - stencil.rows);
  return absl::Substitute(R"(  const Index matrix = $0, top = Min(Index($1 * $2), Index($3));
  if (i64{matrix} * $4 >= extent) return;
)",
                          matrix, own, stencil.rows, last_top,
                          sizes.Size(stencil.height * stencil.width));
}

KernelCall StencilKernel(const Region& region, const Stencil& stencil, const PassOptions& options) {
  const int64_t elements = region.outputs[0]->type.elements();
  KernelWriter writer(region, options);
  const std::string band = BandSource(stencil, writer.sizes());
  const std::string body =
      absl::Substitute(R"(  const Unsigned thread = Unsigned(blockIdx.x) * $0 + threadIdx.x;
  const Index band = thread / $1, vector = thread % $1;
$2$3)",
                       kStencilThreads, stencil.width / stencil.lanes, band,
                       writer.Write(StencilProgram(region, stencil), 2));
  const int64_t threads =
      elements / (stencil.height * stencil.lanes) * CeilDiv(stencil.height, stencil.rows);
  return writer.Finish({.variant = absl::Substitute("$0 threads, $1 rows of $2 elements each",
                                                    kStencilThreads, stencil.rows, stencil.lanes),
                        .extent = elements,
                        .blocks = CeilDiv(threads, kStencilThreads),
                        .threads = kStencilThreads},
                       EmitterKind::kLoop, body);
}

}  // namespace

bool Slides(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node* node) {
    return IsShortDepthwise(*node) || node->op == Op::kWindow;
  });
}

std::vector<KernelCall> EmitStencils(const Region& region, const LoopSchedule& schedule,
                                     const PassOptions& options) {
  const Ints sizes = region.outputs[0]->type.sizes();
  if (sizes.size() < 3) return {};
  const bool slides = Slides(region);
  const int64_t widest =
      std::gcd<int64_t>(sizes.back(), KernelWriter(region, options).vector_lanes());
  const int64_t to_fill = Product(sizes) / (int64_t{options.device.multiprocessors} * 512);
  const int64_t most =
      std::min({int64_t{32}, to_fill,
                int64_t{4} * kMaxUnrolledInstructions / std::max(schedule.instructions, 1)});
  std::vector<KernelCall> candidates;
  for (int64_t lanes = widest; lanes >= std::max<int64_t>(slides ? widest / 4 : widest, 1);
       lanes /= 2) {
    const int64_t height = sizes.end()[-2];
    const Stencil stencil{height, sizes.back(),
                          RowsOfBand(height, std::min<int64_t>(most / lanes, 8)), lanes};
    if (stencil.rows < 2) continue;
    const int64_t apart =
        stencil.rows * LoadedBytes(StencilProgram(region, {height, sizes.back(), 1, lanes}));
    const int64_t together = LoadedBytes(StencilProgram(region, stencil));
    if (together * 10 < apart * 9 && together <= kMostLoadedBytes)
      candidates.push_back(StencilKernel(region, stencil, options));
  }
  return candidates;
}

}  // namespace opf
