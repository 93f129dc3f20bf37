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
#include "codegen/tiling_search.h"

namespace opf {
namespace {

constexpr int kStencilThreads = 128;
// More would not stay in a thread's registers.
constexpr int64_t kMostLoadedBytes = 1024;

// One of the two axes in front of the result's last, and a thread's share of it.
struct Band {
  int64_t size, own;

  // The last band then overlaps the one before, and both store the same values.
  bool is_ragged() const { return size % own != 0; }
  int64_t count() const { return CeilDiv(size, own); }
};

struct Stencil {
  Band tiers, rows;
  int64_t width, lanes;

  int64_t vectors() const { return tiers.own * rows.own; }
};

ScalarProgram StencilProgram(const Region& region, const Stencil& stencil) {
  const auto& [tiers, rows, width, lanes] = stencil;
  ScalarProgram program;
  Index first_row = program.Variable(
      "image", region.outputs[0]->type.elements() / (tiers.size * rows.size * width),
      Varies::kWithExtent);
  for (const auto& [name, band] : {std::pair("tier", tiers), {"row", rows}}) {
    first_row =
        first_row * band.size +
        (band.is_ragged() ? program.Variable(name, band.size - band.own + 1, Varies::kWithinBlock)
                          : program.Variable(name, band.count(), Varies::kWithinBlock) * band.own);
  }
  const Index vector = program.Variable("vector", width / lanes, Varies::kWithinBlock);
  std::vector<Index> positions;
  positions.reserve(stencil.vectors() * lanes);
  for (int64_t i = 0; i < stencil.vectors() * lanes; ++i) {
    const int64_t row = i / lanes / rows.own * rows.size + i / lanes % rows.own;
    positions.push_back((first_row + row) * width + vector * lanes + i % lanes);
  }
  ScalarizeElements(region, positions, program);
  return program;
}

// Bands that divide the size, unless they are much lower than those that do not.
Band BandOf(int64_t size, int64_t most) {
  int64_t even = std::clamp<int64_t>(most, 1, size);
  const int64_t ragged = EvenPart(size, even);
  while (size % even != 0) --even;
  return {size, even * 2 > ragged ? even : ragged};
}

// Defines `name` from the lowest digit of `number`, and `rest` from the others.
std::string BandSource(const Band& band, std::string_view name, const std::string& number,
                       std::string_view rest, SizeArguments& sizes) {
  if (band.size == 1)
    return absl::Substitute("  const Index $0 = 0, $1 = $2;\n", name, rest, number);
  const std::string others = sizes.Quotient(number, band.count());
  std::string own = sizes.Remainder(number, band.count());
  if (band.is_ragged()) {
    own = absl::Substitute("Min(Index($0 * $1), Index($2))", own, band.own,
                           sizes.Size(band.size - band.own));
  }
  return absl::Substitute("  const Index $0 = $1, $2 = $3;\n", name, own, rest, others);
}

KernelCall StencilKernel(const Region& region, const Stencil& stencil, const PassOptions& options) {
  const auto& [tiers, rows, width, lanes] = stencil;
  const int64_t elements = region.outputs[0]->type.elements();
  const int64_t image = tiers.size * rows.size * width;
  KernelWriter writer(region, options);
  std::string body = absl::Substitute(
      R"(  const Unsigned thread = Unsigned(BlockNumber(is_backward)) * $0 + threadIdx.x;
  const Index band = thread / $1, vector = thread % $1;
)",
      kStencilThreads, width / lanes);
  body += BandSource(rows, "row", "band", "line", writer.sizes());
  body += BandSource(tiers, "tier", "line", "image", writer.sizes());
  absl::StrAppend(&body, "  if (i64{image} * ", writer.sizes().Size(image),
                  " >= extent) return;\n");
  body += writer.Write(StencilProgram(region, stencil), 2);
  const int64_t threads = elements / image * tiers.count() * rows.count() * (width / lanes);
  return writer.Finish({.variant = absl::Substitute(
                            "$0 threads, $1$2 rows of $3 elements each", kStencilThreads,
                            tiers.own > 1 ? absl::StrCat(tiers.own, " x ") : "", rows.own, lanes),
                        .extent = elements,
                        .blocks = CeilDiv(threads, kStencilThreads),
                        .threads = kStencilThreads,
                        .is_reversible = true},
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
  const int64_t unrolled =
      int64_t{4} * kMaxUnrolledInstructions / std::max(schedule.instructions, 1);
  const Band whole_rows = {sizes.end()[-2], 1};
  std::vector<KernelCall> candidates;
  // It is taken if it loads clearly less for each result than `other`.
  const auto offer = [&](const Stencil& stencil, const Stencil& other) {
    if (stencil.vectors() < 2) return false;
    const int64_t loaded = LoadedBytes(StencilProgram(region, stencil));
    if (loaded > kMostLoadedBytes ||
        10 * loaded * other.vectors() >=
            9 * LoadedBytes(StencilProgram(region, other)) * stencil.vectors())
      return false;
    candidates.push_back(StencilKernel(region, stencil, options));
    return true;
  };
  // Narrow vectors leave the most threads to hide the latency of memory.
  const int64_t narrowest = slides ? std::max<int64_t>(widest / 4, 1) : widest;
  for (int64_t lanes = narrowest; lanes <= widest; lanes *= 2) {
    const Stencil plain{{1, 1}, whole_rows, sizes.back(), lanes};
    Stencil line = plain;
    line.rows = BandOf(whole_rows.size,
                       std::min<int64_t>(std::min({int64_t{32}, to_fill, unrolled}) / lanes, 8));
    bool has_square = false;
    for (int64_t room = std::min({int64_t{64}, 2 * to_fill, unrolled}) / lanes;
         slides && sizes.size() > 3 && room >= 4 && !has_square; room /= 2) {
      const Band rows = BandOf(whole_rows.size, std::min<int64_t>(room / 2, 8));
      const Band tiers = BandOf(sizes.end()[-3], std::min<int64_t>(room / rows.own, 4));
      has_square = tiers.own > 1 && offer({tiers, rows, sizes.back(), lanes}, line);
    }
    if (!has_square || lanes == narrowest) offer(line, plain);
  }
  return candidates;
}

}  // namespace opf
