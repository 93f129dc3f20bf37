// The families of lowerings, and the formulas that several of them share.
#pragma once

#include "frontend/import/lowering.h"

namespace opf {

void AddActivations(LoweringTable& table);
void AddArithmetic(LoweringTable& table);
void AddAttention(LoweringTable& table);
void AddConstants(LoweringTable& table);
void AddConvolutions(LoweringTable& table);
void AddEinsum(LoweringTable& table);
void AddExperts(LoweringTable& table);
void AddGroupQueryAttention(LoweringTable& table);
void AddIndexing(LoweringTable& table);
void AddMovement(LoweringTable& table);
void AddNormalizations(LoweringTable& table);
void AddPackedWeights(LoweringTable& table);
void AddPadding(LoweringTable& table);
void AddPools(LoweringTable& table);
void AddMatMuls(LoweringTable& table);
void AddQLinear(LoweringTable& table);
void AddQuantization(LoweringTable& table);
void AddRandom(LoweringTable& table);
void AddRecurrent(LoweringTable& table);
void AddReductions(LoweringTable& table);
void AddResize(LoweringTable& table);
void AddRuntimeAttention(LoweringTable& table);
void AddRuntimeFusions(LoweringTable& table);
void AddSampling(LoweringTable& table);
void AddScans(LoweringTable& table);
void AddDeterminant(LoweringTable& table);
void AddScatters(LoweringTable& table);
void AddSignals(LoweringTable& table);
void AddTraditionalMl(LoweringTable& table);

template <class Lane>
Lane OnlyElement(const Tensor& tensor) {
  if (tensor.elements() != 1) throw InvalidInput("expected a scalar, got ", tensor.type());
  return tensor.At<Lane>(0);
}

Expr Gelu(Expr x);
Expr Clamp(Expr x, double low, double high);
// Whole numbers as the integer type `dtype`, clamped to its range.
Expr Saturate(Expr x, DType dtype);

using Activation = std::function<Expr(Expr)>;
// An activation that an attribute names. It takes its parameters, if it has any, from the fronts of
// the two lists.
Activation NamedActivation(const std::string& name, std::span<const double>& alphas,
                           std::span<const double>& betas);

// The weights of the pixels at these distances from an interpolated point.
Expr LinearWeights(Expr distances);
Expr CubicWeights(Expr distances, double a);
// For positions on an axis of `size` pixels.
Expr IsWithin(Expr positions, const Dim& size);
Expr ClampedIndex(Expr positions, const Dim& size);

// These keep the reduced axes, with size 1.
Expr Sum(Expr x, const Ints& axes);
Expr Mean(Expr x, const Ints& axes);
// The position of the first or the last extreme. NaN counts as one.
Expr ArgExtreme(Expr x, int64_t axis, Op reduce, bool last);
Expr Softmax(Expr x, const Ints& axes);
Expr InverseRootMeanSquare(Expr x, const Ints& axes, double epsilon);
Expr Standardize(Expr x, const Ints& axes, double epsilon);

Expr Unsqueeze(Expr x, const Ints& axes);
Expr Squeeze(Expr x, const Ints& axes);
// A vector, shaped to broadcast along `axis` of a tensor of `rank` axes.
Expr AlongAxis(Expr vector, int64_t axis, int rank);
// 0, 1, 2, ... along `axis` of `like`, shaped to broadcast with it.
Expr Positions(Expr like, int64_t axis);
Expr Flip(Expr x, int64_t axis);
// The slice at `index`, without that axis.
Expr Select(Expr x, int64_t axis, const Dim& index);
// Joins tensors along a new axis, and the reverse.
Expr Stack(std::vector<Expr> parts, int64_t axis);
std::vector<Expr> Unstack(Expr x, int64_t axis);
// The coordinates of each element of `indices`, with its value in place of the one on `axis`.
std::vector<Expr> ElementCoordinates(Expr indices, int64_t axis);
// ONNX's Gather: the axes of `indices` take the place of `axis`.
Expr GatherAlong(Expr data, int64_t axis, Expr indices);
// A negative amount crops.
Expr PadAxis(Expr x, int64_t axis, const Dim& before, const Dim& after, Expr fill);

// The sizes of the axes from `first` on, or from `first` up to `last`.
Shape DimsOf(Expr x, int64_t first);
Shape DimsOf(Expr x, int64_t first, int64_t last);
Shape Join(Shape front, const Shape& back);
// The size of each of `parts` equal parts of `whole`. `what` names the whole in an error.
Dim DivideEvenly(const Dim& whole, const Dim& parts, std::string_view what);

// NumPy's matmul, which also takes vectors.
Expr NumpyMatMul(Expr a, Expr b, double alpha = 1);
Expr Gemm(OnnxOp& op);
// The average pool that the attributes of `op` describe.
Expr AverageWindows(OnnxOp& op, Expr x);
// The convolution that the attributes of `op` describe, plus its input `bias` if that is given.
Expr Convolve(OnnxOp& op, Expr x, Expr weights, std::optional<int> bias);

}  // namespace opf
