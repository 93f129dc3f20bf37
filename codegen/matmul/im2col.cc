#include "codegen/matmul/im2col.h"

#include "codegen/matmul/choice.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

const Ints kTapsBeforeChannels = {0, 1, 2, 4, 5, 3};

// The limits of TMA's im2col mode.
bool FitsTma(const TensorMap::Windows& windows, DType dtype) {
  constexpr int64_t kMostStride = 8;
  constexpr int64_t kMostReach = 127;
  bool fits = windows.image[3] * ByteWidth(dtype) % 128 == 0;
  for (const int axis : {0, 1}) {
    const int64_t last = (windows.counts[axis] - 1) * windows.strides[axis] - windows.pads[axis];
    fits &= windows.strides[axis] <= kMostStride && windows.pads[axis] <= kMostReach &&
            std::abs(last - (windows.image[axis + 1] - 1)) <= kMostReach &&
            (windows.taps[axis] - 1) * windows.dilations[axis] <= kMostReach;
  }
  return fits;
}

}  // namespace

ConvShape AsPlanar(const Node& conv) {
  ConvShape shape = ConvShape::Of(conv);
  if (shape.kernel.size() != 1) return shape;
  for (Ints* sizes : {&shape.wide, &shape.narrow, &shape.kernel, &shape.strides, &shape.dilations})
    sizes->insert(sizes->begin(), 1);
  shape.pads.insert(shape.pads.begin(), 0);
  return shape;
}

bool IsPointwise(const ConvShape& shape) {
  return !shape.transposed && shape.groups == 1 && Product(shape.kernel) == 1 &&
         Product(shape.strides) == 1 && shape.wide == shape.narrow &&
         shape.pads == Ints(shape.pads.size());
}

bool FitsWindowMatrix(const ConvShape& shape, DType dtype) {
  return FitsTma({{shape.batch, shape.wide[0], shape.wide[1], shape.wide_channels},
                  shape.narrow,
                  shape.kernel,
                  shape.strides,
                  shape.dilations,
                  shape.pads},
                 dtype);
}

bool SuitsWindowMatrix(const Node& conv, const PassOptions& options) {
  // With fewer, loading every input once for each tap takes longer than multiplying it.
  constexpr int64_t kLeastOutputChannels = 128;
  // So few cost little to load again, and their patches would be too few to fill the GPU.
  constexpr int64_t kFewElements = 1 << 21;
  const ConvShape shape = AsPlanar(conv);
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  if (!options.uses_wgmma() || !options.PicksGenerated(conv.origins) || shape.transposed ||
      shape.groups != 1 || shape.kernel.size() != 2 || conv.operands[0]->type.elements() == 0 ||
      Widened(dtype) != DType::kF32) {
    return false;
  }
  const bool is_small =
      shape.batch * Product(shape.narrow) * Product(shape.kernel) * shape.wide_channels <=
      kFewElements;
  if (options.Splits(dtype)) {
    // Three products take longer than loading does.
    if (options.strict || Product(shape.kernel) * shape.wide_channels > kLongestSplitTf32 ||
        shape.narrow_channels < kLeastOutputChannels / 4) {
      return false;
    }
  } else if (!is_small && shape.narrow_channels < kLeastOutputChannels) {
    return false;
  }
  return FitsWindowMatrix(shape, dtype);
}

Expr WindowRows(Expr image, const ConvShape& shape) {
  Shape before(4, 0);
  Shape after(4, 0);
  std::vector<WindowAxis> axes;
  for (const int axis : {0, 1}) {
    const int64_t reach = (shape.narrow[axis] - 1) * shape.strides[axis] + shape.span(axis);
    before[axis + 1] = shape.pads[axis];
    after[axis + 1] = std::max<int64_t>(reach - shape.pads[axis] - shape.wide[axis], 0);
    axes.push_back({axis + 1, shape.narrow[axis], shape.kernel[axis], shape.strides[axis],
                    shape.dilations[axis]});
  }
  return Reshape(
      Transpose(Window(Pad(image, before, after, image.Literal(0)), axes), kTapsBeforeChannels),
      {shape.batch, shape.narrow[0], shape.narrow[1], Product(shape.kernel) * shape.wide_channels});
}

Expr FilterRows(Expr filters) {
  return Reshape(Transpose(filters, {0, 2, 3, 1}),
                 {filters.dim(0), filters.dim(1) * filters.dim(2) * filters.dim(3)});
}

Expr MultiplyWindows(const Node& conv, Expr image, const PassOptions& options) {
  const ConvShape shape = AsPlanar(conv);
  const DType dtype = options.Narrowed(image.dtype());
  const Expr windows =
      WindowRows(Reshape(Convert(image, dtype),
                         {shape.batch, shape.wide[0], shape.wide[1], shape.wide_channels}),
                 shape);
  const Expr filters =
      Reshape(Convert(image.builder().Wrap(conv.operands[1]), dtype),
              {shape.narrow_channels, shape.wide_channels, shape.kernel[0], shape.kernel[1]});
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
  const bool is_transposed =
      node->op == Op::kTranspose && node->transpose().order == kTapsBeforeChannels;
  if (is_transposed) step();
  if (node->op != Op::kWindow || node->window().axes != Ints{1, 2} ||
      node->result()->type.rank() != 6)
    return std::nullopt;
  const Ints sizes = node->result()->type.sizes();
  TensorMap::Windows windows{node->operands[0]->type.sizes(),
                             {sizes[1], sizes[2]},
                             {sizes[4], sizes[5]},
                             node->window().steps,
                             node->window().dilations,
                             {0, 0}};
  step();
  if (node->op == Op::kPad && pattern::Exactly(0)(node->operands[1])) {
    windows.image = node->operands[0]->type.sizes();
    windows.pads = ToInts({node->pad().before[1], node->pad().before[2]});
    step();
  }
  const int64_t taps = Product(windows.taps);
  const bool is_one_matrix = is_cut || operand->type.rank() != 3 || operand->shape()[0] == 1;
  const Dim& part = operand->shape().back();
  const bool has_whole_steps = !is_cut || part.constant() * ByteWidth(operand->dtype()) % 128 == 0;
  if ((!is_transposed && taps > 1) || !is_one_matrix || !has_whole_steps ||
      (is_cut ? operand->shape()[0] * part : part) != taps * sizes[3] ||
      windows.image[0] != sizes[0] || windows.image[3] != sizes[3] || Product(windows.image) == 0 ||
      !FitsTma(windows, operand->dtype())) {
    return std::nullopt;
  }
  return WindowMatrix{std::move(windows), nodes};
}

}  // namespace opf
