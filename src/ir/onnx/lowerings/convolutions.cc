#include <algorithm>

#include "ir/onnx/lowerings/families.h"
#include "ir/onnx/lowerings/windows.h"

namespace opf {
namespace {

Kernel KernelOfWeights(OnnxOp& op, Expr x, Expr weights) {
  if (SpatialRank(weights) != SpatialRank(x)) {
    throw InvalidInput("the weights ", weights->type, " do not fit ", x->type);
  }
  const Ints sizes = ToInts(DimsOf(weights, 2));
  if (op.IntList("kernel_shape", sizes) != sizes) {
    throw InvalidInput("its kernel_shape is not that of the weights ", weights->type);
  }
  return ReadKernel(op, sizes);
}

void ExpectChannels(Expr x, const Dim& channels) {
  if (x.dim(1).is_constant() && channels.is_constant() && x.dim(1) != channels) {
    throw InvalidInput("its weights take ", channels, " channels, but its input is ", x->type);
  }
}

Expr AddBias(OnnxOp& op, Expr y, std::optional<int> bias) {
  if (!bias || !op.has_input(*bias)) return y;
  return y + AlongAxis(Convert(op.input(*bias, {y.dim(1)}), y.dtype()), 1, y.rank());
}

// Each filter reads one channel, so its sum is too short for a matrix product to pay.
Expr DepthwiseProduct(Expr windows, Expr weights, const Dim& filters_per_group) {
  const DType wide = Widened(weights.dtype());
  const Shape kernel = DimsOf(weights, 2);
  const Shape spaced = Join({windows.dim(1), filters_per_group}, Shape(kernel.size(), 1));
  const Expr terms = Convert(Unsqueeze(windows, {2}), wide) *
                     Convert(Reshape(weights, Join(spaced, kernel)), wide);
  return Sum(terms, Range(terms.rank() - std::ssize(kernel), terms.rank()));
}

// The filters of each group times its windows, which are laid out as columns.
Expr GroupedProduct(Expr windows, Expr weights, const Dim& filters_per_group, int64_t groups) {
  const int rank = weights.rank();
  const Dim depth = Product(DimsOf(weights, 1));
  Ints order = Range(0, windows.rank());
  std::rotate(order.begin() + 2, order.begin() + rank, order.end());
  const Expr columns = Reshape(Transpose(windows, order),
                               {windows.dim(0), groups, depth, Product(DimsOf(windows, 2, rank))});
  return MatMul(Reshape(weights, {groups, filters_per_group, depth}), columns);
}

// The spatial sizes of a transposed convolution. Sets the pads in front, if they follow from those.
Shape PlaceTransposed(OnnxOp& op, Expr x, Kernel& kernel) {
  const size_t rank = kernel.axes.size();
  const Ints extra = PerAxis(op, "output_padding", rank, 0);
  Ints wanted = op.IntList("output_shape");
  // Some exporters list the batch and the channels too.
  if (wanted.size() == rank + 2) wanted.erase(wanted.begin(), wanted.begin() + 2);
  if (!wanted.empty() && wanted.size() != rank) {
    throw InvalidInput("its output_shape ", ToString(wanted), " does not fit ", x->type);
  }
  Shape sizes;
  for (size_t i = 0; i < rank; ++i) {
    KernelAxis& axis = kernel.axes[i];
    const Dim& extent = x.shape()[i + 2];
    const Dim full = (extent - 1) * axis.stride + axis.span() + extra[i];
    if (wanted.empty() && kernel.auto_pad == AutoPad::kNone) {
      sizes.push_back(full - axis.before - axis.after);
      continue;
    }
    sizes.push_back(wanted.empty() ? extent * axis.stride : wanted[i]);
    const Dim total = Max(full - sizes.back(), 0);
    axis.before = FloorDiv(kernel.auto_pad == AutoPad::kSameUpper ? total : total + 1, 2);
  }
  return sizes;
}

// One product gives what each input position adds to its window of the result.
Expr ConvTranspose(OnnxOp& op) {
  const Expr x = op.input(0);
  const Expr weights = op.input(1);
  Kernel kernel = KernelOfWeights(op, x, weights);
  ExpectChannels(x, weights.dim(0));
  const int64_t groups = op.Positive("group", 1);
  const Dim depth = DivideEvenly(weights.dim(0), groups, "channels");
  const Dim filters = weights.dim(1) * groups;
  const Shape sizes = PlaceTransposed(op, x, kernel);
  const Expr matrices = Reshape(weights, {groups, depth, Product(DimsOf(weights, 1))});
  const Expr product = MatMul(Transpose(matrices, {0, 2, 1}),
                              Reshape(x, {x.dim(0), groups, depth, Product(DimsOf(x, 2))}));
  const Expr columns =
      Reshape(product, Join(Join({x.dim(0) * filters}, DimsOf(weights, 2)), DimsOf(x, 2)));
  const Expr y = OverlapAdd(Convert(columns, Widened(x.dtype())), kernel, sizes);
  return Convert(AddBias(op, Reshape(y, Join({x.dim(0), filters}, sizes)), 2), x.dtype());
}

Expr Col2Im(OnnxOp& op) {
  const Shape image = op.InputDims(1);
  const Ints block = op.InputInts(2);
  if (block.size() != image.size()) throw InvalidInput("its image and block differ in rank");
  const Kernel kernel = ReadKernel(op, block);
  const Shape counts = PlaceWindows(kernel, Join({1, 1}, image)).Counts();
  const Expr x = op.input(0, {op.input().dim(0), op.input().dim(1), Product(counts)});
  const Dim channels = DivideEvenly(x.dim(1), Product(block), "rows");
  const Expr columns = Reshape(x, Join(Join({x.dim(0) * channels}, ToShape(block)), counts));
  return Reshape(OverlapAdd(columns, kernel, image), Join({x.dim(0), channels}, image));
}

}  // namespace

Expr Convolve(OnnxOp& op, Expr x, Expr weights, std::optional<int> bias) {
  const Kernel kernel = KernelOfWeights(op, x, weights);
  const int64_t groups = op.Positive("group", 1);
  ExpectChannels(x, weights.dim(1) * groups);
  const Dim filters_per_group = DivideEvenly(weights.dim(0), groups, "filters");
  const Expr zero = x.Literal(0);
  const Expr windows = SlidingWindows(x, PlaceWindows(kernel, x.shape()), zero, zero);
  const Expr sums = groups > 1 && weights.dim(1) == 1
                        ? DepthwiseProduct(windows, weights, filters_per_group)
                        : GroupedProduct(windows, weights, filters_per_group, groups);
  const Expr y = Reshape(sums, Join({x.dim(0), weights.dim(0)}, DimsOf(windows, 2, x.rank())));
  return Convert(AddBias(op, y, bias), x.dtype());
}

void AddConvolutions(LoweringTable& table) {
  table.Add("Conv", Form::kComposite,
            [](OnnxOp& op) { return Convolve(op, op.input(0), op.input(1), 2); });
  table.Add("ConvTranspose", Form::kComposite, ConvTranspose);
  table.Add("Col2Im", Form::kWidened, Col2Im);
}

}  // namespace opf
