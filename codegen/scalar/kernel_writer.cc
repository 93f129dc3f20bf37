#include "codegen/scalar/kernel_writer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "support/error.h"

namespace opf {
namespace {

// Half the range of an int, which leaves room for partial sums and a last, partly idle block.
constexpr int64_t kMaxNarrowIndex = int64_t{1} << 30;

constexpr std::string_view kAwait = "  AwaitEarlierKernels();\n";

int64_t LargestValue(const Region& region) {
  int64_t largest = 1;
  for (const Node* node : region.nodes)
    largest = std::max(largest, node->result()->type.elements());
  for (const Value* input : region.inputs) largest = std::max(largest, input->type.elements());
  for (const auto& [output, spacing] : region.spacings)
    largest = std::max(largest, spacing.Span(region.outputs[output]->type.elements()));
  for (const auto& [input, spacing] : region.input_spacings)
    largest = std::max(largest, spacing.Span(region.inputs[input]->type.elements()));
  return largest;
}

// Made of op names alone, because no text from a model may reach the source.
std::string KernelName(EmitterKind emitter, const Region& region) {
  constexpr size_t kMaxParts = 5;
  std::vector<std::string> parts = {std::string(Name(emitter))};
  for (const Node* node : region.nodes) {
    std::string part = absl::AsciiStrToLower(Info(node->op).name);
    const bool is_plumbing =
        node->op == Op::kReshape || node->op == Op::kConvert || node->op == Op::kComposite;
    if (!is_plumbing && parts.size() < kMaxParts && std::ranges::count(parts, part) == 0) {
      parts.push_back(std::move(part));
    }
  }
  if (emitter == EmitterKind::kAttention) return "attention_kernel";
  if (parts.size() == 1) parts.emplace_back("copy");
  return absl::StrJoin(parts, "_");
}

Ints FixedWidths(const Region& region, const Value* matmul) {
  Ints widths;
  if (matmul != nullptr) widths.push_back(matmul->shape().back().constant());
  for (const Value* weight : region.weights) {
    if (weight->type.rank() > 0) widths.push_back(weight->shape().back().constant());
  }
  std::erase(widths, 0);
  return widths;
}

Accuracy AccuracyOf(const PassOptions& options, const Value* matmul) {
  if (options.strict) return Accuracy::kStrict;
  if (matmul == nullptr) return Accuracy::kLastBit;
  const bool rounds =
      options.precision != Precision::kModel || IsHalf(matmul->producer->operands[0]->dtype());
  return rounds ? Accuracy::kRounded : Accuracy::kFewUlps;
}

}  // namespace

KernelWriter::KernelWriter(const Region& region, const PassOptions& options, Value* on_chip,
                           const Value* matmul)
    : region_(region),
      as_read_(on_chip != nullptr ? region.WithInput(on_chip) : region),
      style_{AccuracyOf(options, matmul != nullptr ? matmul : on_chip), options.checks_fp16_range},
      sizes_(options.takes_sizes, FixedWidths(region, matmul)),
      alignments_(region.inputs.size() + region.outputs.size(), 1) {}

int KernelWriter::vector_lanes() const {
  std::vector<Value*> arguments = region_.inputs;
  arguments.insert(arguments.end(), region_.outputs.begin(), region_.outputs.end());
  int64_t most_bytes = 0;
  for (const Value* value : arguments) most_bytes = std::max(most_bytes, value->type.bytes());
  if (region_.Unpacks()) return kVectorBytes / 2;  // The codes of a word.
  int width = 2;  // More than 8 lanes would only lengthen the code.
  for (const Value* value : arguments) {
    if (value->type.bytes() * 4 >= most_bytes) width = std::max(width, ByteWidth(value->dtype()));
  }
  return kVectorBytes / width;
}

std::string KernelWriter::Write(const ScalarProgram& program, int indent) {
  if (program.refusal()) throw InternalError("a fusion has no kernel: ", program.refusal()->reason);
  Statements statements = WriteStatements(program, as_read_, style_, sizes_);
  statements.alignments.erase(statements.alignments.begin() + std::ssize(region_.inputs),
                              statements.alignments.begin() + std::ssize(as_read_.inputs));
  std::ranges::transform(alignments_, statements.alignments, alignments_.begin(), std::ranges::max);
  checks_indices_ |= statements.checks_indices;
  relies_on_extent_ |= program.relies_on_extent();
  std::string text;
  for (const std::string& line : statements.lines)
    absl::StrAppend(&text, std::string(indent, ' '), line, "\n");
  return text;
}

KernelCall KernelWriter::Finish(KernelCall call, EmitterKind emitter, const std::string& body,
                                const std::string& preamble, const std::string& finisher) {
  std::vector<std::string> parameters;
  parameters.reserve(alignments_.size());
  for (size_t i = 0; i < region_.inputs.size(); ++i) {
    // The assembler may move a load through a restricted pointer above the wait for its writer.
    const bool is_weight = region_.IsWeight(static_cast<int>(i));
    parameters.push_back(absl::StrCat("const ", region_.inputs[i]->dtype(),
                                      is_weight ? "* __restrict__ in" : "* in", i));
  }
  for (size_t i = 0; i < region_.outputs.size(); ++i) {
    parameters.push_back(absl::StrCat(region_.outputs[i]->dtype(), "* __restrict__ out", i));
  }
  parameters.emplace_back("i64 wide_extent");
  parameters.emplace_back("const Ahead ahead");
  parameters.emplace_back("const bool is_backward");
  call.sizes = sizes_.values();
  if (!call.sizes.empty())
    parameters.push_back(absl::StrCat("const Vector<i64, ", call.sizes.size(), "> sizes"));
  if (call.scratch_bytes > 0) parameters.emplace_back("float4* scratch");
  for (size_t i = 0; i < call.tensor_maps.size(); ++i) {
    parameters.push_back(absl::StrCat("const __grid_constant__ TensorMap map", i));
  }
  call.checks_indices |= checks_indices_;
  if (call.checks_indices) parameters.emplace_back("i64* fault");

  const int64_t largest = std::max(LargestValue(region_), call.blocks * call.threads);
  const bool narrow = largest <= kMaxNarrowIndex;
  call.name = KernelName(emitter, region_);
  std::string bounds = absl::StrCat(call.threads);
  if (call.resident_blocks > 0) absl::StrAppend(&bounds, ", ", call.resident_blocks);
  const auto has = [&](Op op) { return std::ranges::count(region_.nodes, op, &Node::op) > 0; };
  const std::string headers = absl::StrCat(
      has(Op::kPhilox) ? "#include \"scalar/philox.cuh\"\n" : "",
      has(Op::kPackedMatMul) || has(Op::kUnpack) ? "#include \"scalar/packed.cuh\"\n" : "",
      preamble);
  call.source =
      absl::Substitute(R"(#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/sizes.cuh"
#include "row/rows.cuh"
$5
using Index = i$0;
using Unsigned = u$0;

extern "C" __global__ void __launch_bounds__($1) $2(
    $3) {
  const Index extent = wide_extent;
  FetchAhead(ahead);
$6$4}
)",
                       narrow ? 32 : 64, bounds, call.name, absl::StrJoin(parameters, ",\n    "),
                       body, headers, awaits_in_body_ ? "" : kAwait);
  if (!finisher.empty()) {
    absl::SubstituteAndAppend(
        &call.source, "\nextern \"C\" __global__ void $0(\n    $1) {\n$3$2}\n",
        call.finisher_name(), absl::StrJoin(parameters, ",\n    "), finisher, kAwait);
  }
  if (relies_on_extent_) {
    call.guards.push_back({Guard::Kind::kExtentAtMost, call.extent});
  } else if (narrow) {
    call.guards.push_back({Guard::Kind::kExtentAtMost, call.extent * kMaxNarrowIndex / largest});
  }
  for (int i = 0; i < std::ssize(alignments_); ++i) {
    if (alignments_[i] > 1) call.guards.push_back({Guard::Kind::kAligned, alignments_[i], i});
  }
  return call;
}

}  // namespace opf
