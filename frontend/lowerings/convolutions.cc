#include "frontend/lowerings/families.h"
#include "frontend/lowerings/windows.h"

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

Expr AddChannelBias(OnnxOp& op, Expr y, std::optional<int> bias) {
  if (!bias || !op.has_input(*bias)) return y;
  return y + AlongAxis(Convert(op.input(*bias, {y.dim(1)}), y.dtype()), 1, y.rank());
}

// The sums and the bias. `pads` are those in front of each spatial axis.
Expr Filter(OnnxOp& op, Op convolution, Expr x, Expr weights, const Kernel& kernel, Shape pads,
            const Shape& shape, std::optional<int> bias) {
  attr::Conv attributes{.pads = std::move(pads)};
  for (const KernelAxis& axis : kernel.axes) {
    attributes.strides.push_back(axis.stride);
    attributes.dilations.push_back(axis.dilation);
  }
  return AddChannelBias(
      op, op.builder().Emit(convolution, {x, weights}, std::move(attributes), {x.dtype(), shape}),
      bias);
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
    // Automatic pads only crop, as in ONNX Runtime and in ONNX's shape inference.
    sizes.push_back(wanted.empty() ? Min(extent * axis.stride, full) : wanted[i]);
    const Dim total = Max(full - sizes.back(), 0);
    axis.before = FloorDiv(kernel.auto_pad == AutoPad::kSameUpper ? total : total + 1, 2);
  }
  return sizes;
}

Expr ConvTranspose(OnnxOp& op) {
  const Expr x = op.input(0);
  const Expr weights = op.input(1);
  Kernel kernel = KernelOfWeights(op, x, weights);
  ExpectChannels(x, weights.dim(0));
  const int64_t groups = op.Positive("group", 1);
  DivideEvenly(weights.dim(0), groups, "channels");
  const Shape shape = Join({x.dim(0), weights.dim(1) * groups}, PlaceTransposed(op, x, kernel));
  Shape pads;
  for (const KernelAxis& axis : kernel.axes) pads.push_back(axis.before);
  return Filter(op, Op::kConvTranspose, x, weights, kernel, std::move(pads), shape, 2);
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
  DivideEvenly(weights.dim(0), groups, "filters");
  const WindowGeometry geometry = PlaceWindows(kernel, x.shape());
  return Filter(op, Op::kConv, x, weights, kernel,
                {geometry.before.begin() + 2, geometry.before.end()},
                Join({x.dim(0), weights.dim(0)}, geometry.Counts()), bias);
}

void AddConvolutions(LoweringTable& table) {
  table.Add("Conv", Form::kComposite,
            [](OnnxOp& op) { return Convolve(op, op.input(0), op.input(1), 2); });
  table.Add("ConvTranspose", Form::kComposite, ConvTranspose);
  table.Add("Col2Im", Form::kWidened, Col2Im);
}

}  // namespace opf
