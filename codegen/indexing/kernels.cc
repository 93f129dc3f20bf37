#include "codegen/indexing/kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/scalar/kernel_writer.h"
#include "ir/sizes/index_map.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int kThreads = 256;
// Rough costs, in cycles.
constexpr double kBarrier = 100;
constexpr double kDependentLoad = 300;

double Log2(int64_t count) { return std::bit_width(static_cast<uint64_t>(count)); }

std::string SizeList(const Ints& sizes, SizeArguments& arguments) {
  return absl::StrJoin(sizes, ", ",
                       [&](std::string* out, int64_t size) { *out += arguments.Size(size); });
}

std::string Fp64Text(double value) {
  return absl::StrFormat("BitCast<f64>(%#xULL)", std::bit_cast<uint64_t>(value));
}

// The parameters for the first `count` operands, with null for those that are absent.
std::string OperandList(const Region& region, size_t count) {
  std::vector<std::string> names;
  for (const Value* operand : region.nodes[0]->operands)
    names.push_back(absl::StrCat("in", region.InputIndex(operand)));
  names.resize(count, "nullptr");
  return absl::StrJoin(names, ", ");
}

IndexingKernel TopKKernel(const Region& region, const Node& node, SizeArguments& arguments) {
  const attr::TopK& top = node.top_k();
  const Type& data = node.operands[0]->type;
  const int64_t length = data.sizes().back();
  const int64_t rows = data.elements() / length;
  const int64_t count = node.operands.back()->type.sizes().back();
  const int64_t width = node.result()->type.sizes().back();
  const int64_t run = std::min(top.run > 0 ? top.run : count, top.merges ? INT64_MAX : count);
  const int64_t kept = top.run > 0 ? top.kept : width;
  const std::string problem =
      absl::Substitute("  TopK<$0, Index>{$1, out0, $2, $3}", data.dtype, OperandList(region, 2),
                       top.largest, SizeList({length, count, width, run, kept}, arguments));
  const auto candidates = static_cast<double>(rows * count);
  if (top.merges) {
    return {.call = {.variant = "merges sorted runs",
                     .extent = rows,
                     .blocks = CeilDiv(rows * count, kThreads),
                     .threads = kThreads},
            .header = "top_k",
            .body = absl::Substitute("$0.Merge<$1>(extent);\n", problem, kThreads),
            .instructions = candidates * 30 * Log2(run),
            .least_cycles = 2 * kDependentLoad * Log2(run)};
  }
  const int64_t room = PowerOfTwoAtLeast(run);
  const int64_t group = std::min(PowerOfTwoAtLeast(kept), room);
  const double levels = Log2(group);
  return {.call = {.variant = absl::Substitute("keeps the best $0 of $1", group, room),
                   .extent = rows,
                   .blocks = rows * CeilDiv(count, run),
                   .threads = static_cast<int>(std::clamp<int64_t>(room / 2, kWarp, 1024))},
          .header = "top_k",
          .body = absl::Substitute("$0.Sort<$1, $2>();\n", problem, room, group),
          .instructions = candidates * (20 + 5 * levels * (levels + 2)),
          .least_cycles = kBarrier * levels * (Log2(room) - levels / 2)};
}

IndexingKernel ScatterKernel(const Region& region, const Node& node, SizeArguments& arguments) {
  const Type& type = node.result()->type;
  const Ints updates = node.operands[2]->type.sizes();
  const int lanes = updates[1] % 4 == 0 && 4 * ByteWidth(type.dtype) <= kVectorBytes ? 4 : 1;
  const int64_t vectors = type.elements() / lanes;
  const std::string combine =
      node.op == Op::kScatter
          ? "Replace{}"
          : absl::StrCat("[](auto a, auto b) { return ", Info(Combiner(node.op)).name, "(a, b); }");
  const bool is_sorted = node.operands.size() == 4;
  const double steps = is_sorted ? 2 * Log2(updates[0]) : static_cast<double>(updates[0]);
  const int alignment = lanes * ByteWidth(type.dtype);
  return {
      .call = {.variant = is_sorted ? "searches sorted updates" : "looks at each update",
               .extent = type.elements(),
               .blocks = CeilDiv(vectors, kThreads),
               .threads = kThreads,
               .guards = {{Guard::Kind::kAligned, alignment, region.InputIndex(node.operands[0])},
                          {Guard::Kind::kAligned, alignment, region.InputIndex(node.operands[2])},
                          {Guard::Kind::kAligned, alignment,
                           static_cast<int>(region.inputs.size())}}},
      .header = "scatter",
      .body =
          absl::Substitute("  Scatter<$0, Index>{$1, out0, extent, $2}.Run<$3, $4>($5);\n",
                           type.dtype, OperandList(region, 4),
                           SizeList({updates[1], updates[0]}, arguments), kThreads, lanes, combine),
      .instructions = static_cast<double>(vectors) * (30 + 6 * steps),
      .least_cycles = is_sorted ? kDependentLoad * steps : 0};
}

IndexingKernel NonZeroKernel(const Node& node, SizeArguments& arguments) {
  constexpr int kBlockThreads = KernelCall::kFinisherThreads;
  // Each block adds up the counts of all before it.
  constexpr int64_t kMostBlocks = 1024;
  const Ints sizes = node.operands[0]->type.sizes();
  const int64_t elements = Product(sizes);
  const int64_t count = node.result()->type.sizes()[1];
  const int64_t span = RoundUp(CeilDiv(elements, kMostBlocks), kWarp * kBlockThreads);
  const int64_t blocks = CeilDiv(elements, span);
  const std::string problem = absl::Substitute(
      "  NonZero<$0, Index>{in0, reinterpret_cast<Index*>(scratch), Index(wide_extent), $1}",
      kBlockThreads, arguments.Size(span));
  std::string stores;
  const Ints strides = RowMajorStrides(sizes);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    absl::SubstituteAndAppend(&stores,
                              "    Store(out0 + $0 * count + number, i64{position / $1 % $2});\n",
                              axis, arguments.Size(strides[axis]), arguments.Size(sizes[axis]));
  }
  return {.call = {.variant = "counts, and then writes",
                   .extent = elements,
                   .blocks = blocks,
                   .threads = kBlockThreads,
                   .scratch_bytes = blocks * ByteWidth(DType::kI64),
                   .finisher_blocks = blocks,
                   .checks_indices = !node.non_zero().pads,
                   .guards = {{Guard::Kind::kAligned, kVectorBytes, 0}}},
          .header = "non_zero",
          .body = problem + ".Count();\n",
          .finisher = absl::Substitute(R"(  const Index count = $0;
$1.Write(count, $3, [&](Index number, Index position) {
$2  });
)",
                                       arguments.Size(count), problem, stores,
                                       node.non_zero().pads ? "nullptr" : "fault"),
          .instructions = 20 * static_cast<double>(elements),
          .least_cycles = 40 * kBarrier};
}

IndexingKernel SuppressKernel(const Region& region, const Node& node, SizeArguments& arguments) {
  const attr::Suppress& rule = node.suppress();
  const Ints sizes = node.result()->type.sizes();
  const int64_t count = node.operands[1]->type.sizes()[2];
  const int threads = sizes[2] > 256 ? 1024 : 512;
  const int64_t selected = Product(sizes);
  // The data decides. This is for a class that looks at twice as many boxes as it may keep.
  const auto seen = static_cast<double>(std::min(count, 2 * sizes[2]));
  return {.call = {.variant = "a block for each class",
                   .extent = sizes[0] * sizes[1],
                   .blocks = sizes[0] * sizes[1],
                   .threads = threads,
                   .scratch_bytes = selected * 4 * ByteWidth(DType::kF32)},
          .header = "suppress",
          .body = absl::Substitute(
              "  Suppress<$0, $1, Index>{$2, out0, reinterpret_cast<Box*>(scratch), $3, $4,\n"
              "      $5, $6}.Run<$7>();\n",
              node.operands[0]->dtype(), node.operands[1]->dtype(), OperandList(region, 3),
              SizeList({sizes[1], count, sizes[2]}, arguments), rule.centered,
              Fp64Text(rule.iou_threshold),
              Fp64Text(rule.drops_low_scores ? rule.score_threshold : std::nan("")), threads),
          .instructions = 8 * seen * static_cast<double>(selected),
          .least_cycles = kBarrier * seen};
}

IndexingKernel RoiAlignKernel(const Region& region, const Node& node, SizeArguments& arguments) {
  const attr::RoiAlign& options = node.roi_align();
  const Type& images = node.operands[0]->type;
  if (images.elements() == 0)
    throw InvalidInput(Describe(node.origins), " indexes the empty tensor ", images);
  const Type& type = node.result()->type;
  constexpr int64_t kMostSamples = attr::RoiAlign::kMostSamples;
  const int64_t samples = std::clamp<int64_t>(options.samples, 0, kMostSamples + 1);
  const auto usual_samples = static_cast<double>(samples > 0 ? samples * samples : 4);
  return {.call = {.variant = "a thread for each bin",
                   .extent = type.elements(),
                   .blocks = CeilDiv(type.elements(), kThreads),
                   .threads = kThreads,
                   .checks_indices = true},
          .header = "roi_align",
          .body = absl::Substitute(
              "  RoiAlign<$0, $1, Index>{$2, out0, $3, $4,\n      $5, $6, $7}.Run<$8>(extent, "
              "fault);\n",
              type.dtype, node.operands[1]->dtype(), OperandList(region, 3),
              SizeList(images.sizes(), arguments),
              SizeList({type.sizes()[2], type.sizes()[3], samples, kMostSamples}, arguments),
              Fp64Text(options.scale), options.half_pixel, options.average, kThreads),
          .instructions = static_cast<double>(type.elements()) * (200 + 100 * usual_samples)};
}

}  // namespace

IndexingKernel PlanIndexingKernel(const Region& region, SizeArguments& arguments) {
  const Node& node = *region.nodes[0];
  switch (node.op) {
    case Op::kTopK: return TopKKernel(region, node, arguments);
    case Op::kNonZero: return NonZeroKernel(node, arguments);
    case Op::kSuppress: return SuppressKernel(region, node, arguments);
    case Op::kRoiAlign: return RoiAlignKernel(region, node, arguments);
    default: return ScatterKernel(region, node, arguments);
  }
}

}  // namespace opf
