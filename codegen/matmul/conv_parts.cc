#include "codegen/matmul/conv_parts.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/im2col.h"

namespace opf {
namespace {

// Of a tile's width, and of the channels that one instruction multiplies.
constexpr int64_t kGrain = 16;

// Output `i * stride + phase` has the taps `(phase + pad) % stride + j * stride`, which read input
// `i + (phase + pad) / stride - j`. So the windows of some phases begin one input later.
std::optional<attr::Parts> PhasesOf(const ConvShape& shape) {
  constexpr int64_t kMostPhases = 32;
  const int64_t rank = std::ssize(shape.kernel);
  attr::Parts parts{
      .strides = Ints(rank, 1), .dilations = Ints(rank, 1), .count = Product(shape.strides)};
  if (shape.groups != 1 || Product(shape.dilations) != 1 || parts.count > kMostPhases)
    return std::nullopt;
  for (int64_t axis = 0, inner = parts.count; axis < rank; ++axis) {
    const int64_t stride = shape.strides[axis];
    const int64_t pad = shape.pads[axis];
    if (shape.kernel[axis] % stride != 0 || shape.wide[axis] % stride != 0 || pad < 0 ||
        pad >= shape.kernel[axis])
      return std::nullopt;
    parts.counts.push_back(shape.wide[axis] / stride);
    parts.taps.push_back(shape.kernel[axis] / stride);
    parts.pads.push_back(parts.taps.back() - 1 - pad / stride);
    int64_t& late = parts.late.emplace_back();
    inner /= stride;
    for (int64_t part = 0; part < parts.count; ++part)
      late |= (part / inner % stride + pad % stride) / stride << part;
  }
  return parts;
}

std::optional<attr::Parts> PartsOf(const ConvShape& shape) {
  if (shape.transposed) return PhasesOf(shape);
  if (shape.groups == 1 || shape.input_channels() % kGrain != 0) return std::nullopt;
  return attr::Parts{shape.narrow, shape.kernel, shape.strides, shape.dilations,
                     shape.pads,   shape.groups, shape.groups,  Ints(shape.kernel.size())};
}

// [phases..., outputs, taps..., inputs], from [inputs, outputs, kernel...].
Expr FiltersOfPhases(Expr filters, const ConvShape& shape, const attr::Parts& parts) {
  const int64_t rank = std::ssize(shape.kernel);
  Shape split = {filters.dim(0), filters.dim(1)};
  Ints phases;
  Ints rest = {1};
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t stride = shape.strides[axis];
    const int64_t taps = parts.taps[axis];
    Ints order = Range(0, shape.kernel[axis]);
    for (int64_t& tap : order)
      tap = (tap / taps + shape.pads[axis]) % stride + (taps - 1 - tap % taps) * stride;
    if (!std::ranges::is_sorted(order)) {
      const Tensor table = Tensor::Of(DType::kI64, {std::ssize(order)}, order);
      filters = Take(filters, {filters.builder().Constant(table)}, axis + 2);
    }
    split.insert(split.end(), {stride, taps});
    phases.push_back(2 * axis + 2);
    rest.push_back(2 * axis + 3);
  }
  phases.insert(phases.end(), rest.begin(), rest.end());
  phases.push_back(0);
  return Transpose(Reshape(filters, split), phases);
}

// Moves each phase behind its axis.
Expr Interleaved(Expr sums, const ConvShape& shape, const attr::Parts& parts) {
  const int64_t rank = std::ssize(shape.kernel);
  Ints sizes = {shape.batch};
  sizes.insert(sizes.end(), parts.counts.begin(), parts.counts.end());
  sizes.insert(sizes.end(), shape.strides.begin(), shape.strides.end());
  sizes.push_back(shape.wide_channels);
  Ints order = {0};
  for (int64_t axis = 1; axis <= rank; ++axis) order.insert(order.end(), {axis, axis + rank});
  order.push_back(2 * rank + 1);
  const Expr interleaved = Transpose(Reshape(sums, ToShape(sizes)), order);
  if (interleaved->producer->op == Op::kTranspose) interleaved->producer->role = Role::kInterleaves;
  return interleaved;
}

// Each pixel gives its own outputs, so that any matmul will do.
bool IsPlainMatMul(const ConvShape& shape) {
  return shape.transposed && shape.kernel == shape.strides &&
         shape.pads == Ints(shape.pads.size()) && PhasesOf(shape)->counts == shape.narrow;
}

Expr MultiplyParts(const Node& conv, Expr image, const attr::Parts& parts, DType dtype) {
  Builder& builder = image.builder();
  const ConvShape shape = AsPlanar(conv);
  const Type& type = conv.result()->type;
  const Expr given = PlanarFilters(builder, conv, dtype);
  const Expr filters = Reshape(
      shape.transposed ? FiltersOfPhases(given, shape, parts) : FilterRows(given),
      {parts.count * shape.output_channels(), Product(parts.taps) * shape.input_channels()});
  image = Reshape(Convert(image, dtype), ToShape(ImageOf(shape)));
  const Expr sums =
      IsPlainMatMul(shape)
          ? builder.Emit(Op::kMatMul, {image, filters}, attr::MatMul{.transpose_b = true}, type)
          : Convert(
                builder.Emit(Op::kPartsGemm,
                             {image, Reshape(filters, {1, filters.dim(0), filters.dim(1)})}, parts),
                type.dtype);
  Shape result = type.shape;
  std::rotate(result.begin() + 1, result.begin() + 2, result.end());
  return Reshape(shape.transposed ? Interleaved(sums, shape, parts) : sums, result);
}

bool IsFasterInParts(const ConvShape& shape, const attr::Parts& parts, double own_us,
                     const PassOptions& options) {
  const TensorMap::Windows windows = WindowsOfPart(ImageOf(shape), parts);
  GemmProblem problem = GemmProblem::Bare(GemmForm::k16Bit, 1, shape.batch * Product(parts.counts),
                                          parts.count * shape.output_channels(),
                                          Product(parts.taps) * shape.input_channels());
  if (!IsPlainMatMul(shape)) {
    if (shape.output_channels() % kGrain != 0 || !FitsTma(windows, DType::kF16)) return false;
    problem.patches = PatchesOf(windows, problem.form);
    problem.part_columns = shape.output_channels();
  }
  const int64_t bytes = 2 * (Product(ImageOf(shape)) + problem.n * (problem.m + problem.k));
  return PredictGemmUs(problem, options.device.MemoryUs(bytes), options) < own_us;
}

// `image` is the reshaped result of `interleave`.
void InterleaveBehindWork(Graph& graph, const Node& interleave, Value* image) {
  absl::flat_hash_set<const Value*> moved = {image};
  std::vector<Value*> values = {image};
  const auto is_for_channels = [&](const Value* operand) {
    return moved.contains(operand) || operand->type.elements() == 1 ||
           operand->shape().back() == operand->type.elements();
  };
  for (size_t next = 0; next < values.size(); ++next) {
    for (const Node* user : values[next]->users) {
      if (IsElementwise(user->op) && user->result()->shape() == image->shape() &&
          std::ranges::all_of(user->operands, is_for_channels) &&
          moved.insert(user->result()).second)
        values.push_back(user->result());
    }
  }
  Graph::SetOperand(*image->producer, 0, interleave.operands[0]);
  for (Value* value : values) {
    const std::vector<Node*> users = value->users;
    Builder builder(graph, *std::next(value->producer->position), value->producer->origins);
    Value* phases = interleave.operands[0];
    const Expr outside = Reshape(
        Transpose(Reshape(builder.Wrap(value), phases->shape()), interleave.transpose().order),
        image->shape());
    for (Node* user : users) {
      if (!user->results.empty() && moved.contains(user->result())) continue;
      Graph::SetOperand(*user, std::ranges::find(user->operands, value) - user->operands.begin(),
                        outside);
    }
  }
}

}  // namespace

void InterleavePhasesLast(Graph& graph) {
  for (const Node& node : graph.nodes()) {
    if (node.role == Role::kInterleaves && node.result()->users.size() == 1 &&
        node.result()->users[0]->op == Op::kReshape)
      InterleaveBehindWork(graph, node, node.result()->users[0]->result());
  }
  graph.EraseDeadNodes();
}

ConvAsMatMul ConvAsParts(const Node& conv, std::optional<double> own_us,
                         const PassOptions& options) {
  const ConvShape shape = AsPlanar(conv);
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  const std::optional<attr::Parts> parts = PartsOf(shape);
  if (!parts || !IsHalf(dtype) || shape.kernel.size() > 3 || shape.flops() == 0 ||
      shape.batch * Product(parts->counts) > kMaxGemmExtent ||
      !IsFasterInParts(shape, *parts, own_us.value_or(INFINITY), options))
    return nullptr;
  return [&conv, parts, dtype](Expr image) { return MultiplyParts(conv, image, *parts, dtype); };
}

TensorMap::Windows WindowsOfPart(const Ints& image, const attr::Parts& parts) {
  TensorMap::Windows windows{image,         parts.counts,    parts.taps,
                             parts.strides, parts.dilations, parts.pads};
  windows.image.back() /= parts.groups;
  return windows;
}

}  // namespace opf
