#include "codegen/matmul/im2col.h"

#include "codegen/matmul/choice.h"
#include "ir/graph/walk.h"
#include "passes/layout/channels_last.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

// For windows along `axes` axes, whose taps come last.
Ints TapsBeforeChannels(int64_t axes) {
  Ints order = Range(0, 2 * axes + 2);
  std::rotate(order.begin() + axes + 1, order.begin() + axes + 2, order.end());
  return order;
}

TensorMap::Windows WindowsOf(const ConvShape& shape) {
  return {ImageOf(shape), shape.narrow, shape.kernel, shape.strides, shape.dilations, shape.pads};
}

int64_t HaloOf(const TensorMap::Windows& windows, int from_end) {
  return (windows.taps.end()[from_end] - 1) * windows.dilations.end()[from_end];
}

bool Overlaps(const Node& window) {
  const Ints& steps = window.window().steps;
  const Ints sizes = window.result()->type.sizes();
  return !std::equal(steps.begin(), steps.end(), sizes.end() - std::ssize(steps),
                     std::greater_equal());
}

bool SlicesWholeVectorsOfChannels(const Node& node) {
  if (node.op != Op::kSlice) return false;
  const Shape& whole = node.operands[0]->shape();
  const auto is_aligned = [&](const Dim& channels) {
    return channels.constant() * ByteWidth(node.result()->dtype()) % kTileAlignment == 0;
  };
  return std::equal(whole.begin(), whole.end() - 1, node.result()->shape().begin()) &&
         node.slice().steps == Ints(whole.size(), 1) && is_aligned(whole.back()) &&
         is_aligned(node.slice().starts.back());
}

// Where windows do not overlap along a row, the pixels of one count as the channels of one pixel.
ConvShape WithTapsAsChannels(ConvShape shape) {
  const int64_t taps = shape.kernel.back();
  if (taps != shape.strides.back() || shape.dilations.back() != 1 || shape.pads.back() != 0 ||
      shape.wide.back() != shape.narrow.back() * taps)
    return shape;
  shape.wide.back() /= taps;
  shape.wide_channels *= taps;
  shape.kernel.back() = shape.strides.back() = 1;
  return shape;
}

// The limits of TMA's im2col mode.
bool FitsIm2col(const TensorMap::Windows& windows, int64_t element_bytes) {
  constexpr int64_t kMostStride = 8;
  const int64_t most_reach = windows.taps.size() == 2 ? 127 : 15;
  bool fits = windows.image.back() * element_bytes % kStepBytes == 0;
  for (size_t axis = 0; axis < windows.taps.size(); ++axis) {
    const int64_t last = (windows.counts[axis] - 1) * windows.strides[axis] - windows.pads[axis];
    fits &= windows.strides[axis] <= kMostStride && windows.pads[axis] <= most_reach &&
            std::abs(last - (windows.image[axis + 1] - 1)) <= most_reach &&
            (windows.taps[axis] - 1) * windows.dilations[axis] <= most_reach;
  }
  return fits;
}

}  // namespace

bool FitsTma(const TensorMap::Windows& windows, DType dtype) {
  return FitsIm2col(windows, ByteWidth(dtype)) ||
         (IsHalf(dtype) && PatchesOf(windows, GemmForm::k16Bit));
}

bool LeadsToReduction(const Node& conv) {
  constexpr int kMostSteps = 12;
  return WalkUsers(conv.result(), kMostSteps, [&](const Node& node) {
           if (IsReduce(node.op) || (node.op == Op::kWindow && !Overlaps(node)))
             return Visit::kFound;
           return FollowIf(IsElementwise(node.op) || node.op == Op::kReshape);
         }).found != nullptr;
}

ConvShape AsPlanar(const Node& conv) {
  ConvShape shape = ConvShape::Of(conv);
  if (shape.kernel.size() != 1) return shape;
  for (Ints* sizes : {&shape.wide, &shape.narrow, &shape.kernel, &shape.strides, &shape.dilations})
    sizes->insert(sizes->begin(), 1);
  shape.pads.insert(shape.pads.begin(), 0);
  return shape;
}

Ints ImageOf(const ConvShape& shape) {
  Ints image = shape.transposed ? shape.narrow : shape.wide;
  image.insert(image.begin(), shape.batch);
  image.push_back(shape.input_channels() * shape.groups);
  return image;
}

Expr PlanarFilters(Builder& builder, const Node& conv, DType dtype) {
  const ConvShape shape = AsPlanar(conv);
  Shape planar = ToShape(shape.kernel);
  planar.insert(planar.begin(), {shape.narrow_channels, shape.wide_channels / shape.groups});
  return Reshape(Convert(builder.Wrap(conv.operands[1]), dtype), planar);
}

bool IsPointwise(const ConvShape& shape) {
  return !shape.transposed && shape.groups == 1 && Product(shape.kernel) == 1 &&
         Product(shape.strides) == 1 && shape.wide == shape.narrow &&
         shape.pads == Ints(shape.pads.size());
}

bool FitsWindowMatrix(const ConvShape& shape, DType dtype) {
  return FitsTma(WindowsOf(shape), dtype);
}

std::optional<PatchProblem> PatchesOf(const TensorMap::Windows& windows, GemmForm form) {
  // With a larger halo, most of a patch would be halo.
  const int64_t most_halo = windows.counts.end()[-2] == 1 ? 64 : 8;
  constexpr int64_t kMostHaloHeight = 8;
  const int64_t channels = windows.image.back();
  const int64_t taps = windows.taps.end()[-2] * windows.taps.back();
  if (form != GemmForm::k16Bit || Product(windows.strides) != 1 || taps == 1 ||
      channels * ElementBytes(form) % kTileAlignment != 0 || HaloOf(windows, -1) > most_halo ||
      HaloOf(windows, -2) > kMostHaloHeight)
    return std::nullopt;
  const int64_t height = windows.counts.end()[-2];
  const int64_t width = windows.counts.back();
  return PatchProblem{
      .planes = windows.image[0] * Product(windows.counts) / (height * width),
      .height = height,
      .width = width,
      .halo_height = HaloOf(windows, -2),
      .halo_width = HaloOf(windows, -1),
      .patches = Product(windows.taps) / taps * CeilDiv(channels * ElementBytes(form), kStepBytes),
      .taps = taps,
      .is_required = !FitsIm2col(windows, ElementBytes(form))};
}

bool SuitsWindowMatrix(const Node& conv, const PassOptions& options) {
  // With fewer, loading every input once for each tap takes longer than multiplying it.
  constexpr int64_t kLeastOutputChannels = 128;
  // So few cost little to load again, and their patches would be too few to fill the GPU.
  constexpr int64_t kFewElements = 1 << 21;
  // A patch has room for 64.
  constexpr int64_t kLeastPatchChannels = 32;
  const ConvShape shape = WithTapsAsChannels(AsPlanar(conv));
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  if (!options.uses_wgmma() || !options.PicksGenerated(conv.origins) || shape.transposed ||
      shape.groups != 1 || shape.kernel.size() > 3 || conv.operands[0]->type.elements() == 0 ||
      Widened(dtype) != DType::kF32) {
    return false;
  }
  const bool is_small =
      shape.batch * Product(shape.narrow) * Product(shape.kernel) * shape.wide_channels <=
      std::max(kFewElements, Product(shape.kernel) > 1 ? conv.operands[0]->type.elements() : 0);
  const bool suits_patches = IsHalf(dtype) && PatchesOf(WindowsOf(shape), GemmForm::k16Bit) &&
                             shape.wide_channels >= kLeastPatchChannels &&
                             shape.narrow_channels * ByteWidth(dtype) % kTileAlignment == 0;
  if (suits_patches && !LeadsToReduction(conv)) return true;
  if (options.Splits(dtype)) {
    // Three products take longer than loading does.
    if (options.strict || Product(shape.kernel) * shape.wide_channels > kLongestSplitTf32 ||
        shape.narrow_channels < kLeastOutputChannels / 4) {
      return false;
    }
  } else if (!is_small && shape.narrow_channels < kLeastOutputChannels) {
    return false;
  }
  return FitsIm2col(WindowsOf(shape), ByteWidth(dtype));
}

Expr WithMargins(Expr image, const ConvShape& shape, int first_axis, Expr fill) {
  Shape before(image.rank(), 0);
  Shape after(image.rank(), 0);
  for (int axis = 0; axis < std::ssize(shape.kernel); ++axis) {
    const int64_t reach = (shape.narrow[axis] - 1) * shape.strides[axis] + shape.span(axis);
    before[first_axis + axis] = shape.pads[axis];
    after[first_axis + axis] = std::max<int64_t>(reach - shape.pads[axis] - shape.wide[axis], 0);
  }
  return Pad(image, before, after, fill);
}

Expr PaddedWindows(Expr image, const ConvShape& shape, int first_axis) {
  std::vector<WindowAxis> axes;
  axes.reserve(shape.kernel.size());
  for (int axis = 0; axis < std::ssize(shape.kernel); ++axis) {
    axes.push_back({first_axis + axis, shape.narrow[axis], shape.kernel[axis], shape.strides[axis],
                    shape.dilations[axis]});
  }
  return Window(WithMargins(image, shape, first_axis, image.Literal(0)), axes);
}

Expr WindowRows(Expr image, const ConvShape& shape) {
  Shape rows = {shape.batch};
  rows.insert(rows.end(), shape.narrow.begin(), shape.narrow.end());
  rows.emplace_back(Product(shape.kernel) * shape.wide_channels);
  return Reshape(
      Transpose(PaddedWindows(image, shape, 1), TapsBeforeChannels(std::ssize(shape.kernel))),
      rows);
}

Expr FilterRows(Expr filters) {
  return Reshape(Transpose(filters, ToLast(filters.rank(), filters.rank())),
                 {filters.dim(0), Product(std::span(filters.shape()).subspan(1))});
}

Expr MultiplyWindows(const Node& conv, Expr image, const PassOptions& options) {
  const DType dtype = options.Narrowed(image.dtype());
  const ConvShape folded = WithTapsAsChannels(AsPlanar(conv));
  const Expr windows = WindowRows(Reshape(Convert(image, dtype), ToShape(ImageOf(folded))), folded);
  const Expr filters = PlanarFilters(image.builder(), conv, dtype);
  Shape matrix = conv.result()->shape();
  matrix.erase(matrix.begin() + 1);
  matrix.push_back(windows.dim(-1));
  return image.builder().Emit(Op::kMatMul, {Reshape(windows, matrix), FilterRows(filters)},
                              attr::MatMul{.transpose_b = true}, {conv.result()->dtype()});
}

std::optional<WindowMatrix> AsWindowMatrix(const Value* operand) {
  int nodes = 0;
  const Node* node = operand->producer;
  const auto step = [&] {
    node = node->operands[0]->producer;
    ++nodes;
  };
  const bool is_cut = node->op == Op::kTranspose && node->transpose().order == Ints{1, 0, 2};
  if (is_cut) step();
  while (node->op == Op::kReshape) step();
  const int64_t rank = node->result()->type.rank();
  const int64_t axes = rank / 2 - 1;
  if (rank != 6 && rank != 8) return std::nullopt;
  const bool is_transposed =
      node->op == Op::kTranspose && node->transpose().order == TapsBeforeChannels(axes);
  if (is_transposed) step();
  if (node->op != Op::kWindow || node->window().axes != Range(1, axes + 1)) return std::nullopt;
  const Ints sizes = node->result()->type.sizes();
  const int64_t channels = sizes[axes + 1];
  TensorMap::Windows windows{
      node->operands[0]->type.sizes(),   {sizes.begin() + 1, sizes.begin() + axes + 1},
      {sizes.end() - axes, sizes.end()}, node->window().steps,
      node->window().dilations,          Ints(axes)};
  step();
  if (node->op == Op::kPad && pattern::Exactly(0)(node->operands[1])) {
    windows.image = node->operands[0]->type.sizes();
    windows.pads = ToInts({node->pad().before.begin() + 1, node->pad().before.end() - 1});
    step();
  }
  const int64_t taps = Product(windows.taps);
  const bool is_one_matrix = is_cut || operand->type.rank() != 3 || operand->shape()[0] == 1;
  const Dim& part = operand->shape().back();
  const bool has_whole_steps = !is_cut || part.constant() * ByteWidth(operand->dtype()) % 128 == 0;
  if ((!is_transposed && taps > 1) || !is_one_matrix || !has_whole_steps ||
      (is_cut ? operand->shape()[0] * part : part) != taps * channels ||
      windows.image[0] != sizes[0] || windows.image.back() != channels ||
      Product(windows.image) == 0 ||
      !(is_cut ? FitsIm2col(windows, ByteWidth(operand->dtype()))
               : FitsTma(windows, operand->dtype()))) {
    return std::nullopt;
  }
  if (!SlicesWholeVectorsOfChannels(*node)) return WindowMatrix{std::move(windows), nodes};
  return WindowMatrix{std::move(windows), nodes + 1, node->slice().starts.back().constant(),
                      node->operands[0]->shape().back().constant() - channels};
}

}  // namespace opf
