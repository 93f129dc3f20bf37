// The operators of Fourier transforms, and their windows.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "frontend/lowerings/families.h"
#include "frontend/lowerings/fourier.h"

namespace opf {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// The real signal of a one-sided spectrum, in which each frequency also stands for its mirror
// image.
Expr InverseOfHalf(Expr x, int64_t length) {
  x = Slice(x, -2, 0, Min(x.dim(-2), length / 2 + 1));
  const Expr is_own_mirror =
      Apply(Op::kEqual, Apply(Op::kMod, Positions(x, -2) * 2, x.builder().Size(length)), 0);
  return Slice(Fourier(Where(is_own_mirror, x, x * 2), length, length, /*inverse=*/true), -1, 0, 1);
}

Expr Dft(OnnxOp& op) {
  const int64_t axis = op.input().Axis(op.has_input(2) ? op.InputDim(2).constant()
                                                       : op.Int("axis", op.opset() < 20 ? 1 : -2));
  if (axis == op.input().rank() - 1)
    throw InvalidInput("its axis holds the real and imaginary parts");
  const Expr x = MoveAxis(op.input(), axis, -2);
  const bool inverse = op.Flag("inverse");
  const bool half = op.Flag("onesided");
  const Dim natural = inverse && half ? x.dim(-2) * 2 - 2 : x.dim(-2);
  const int64_t length = (op.has_input(1) ? op.InputDim(1) : natural).constant();
  const Expr y = inverse && half ? InverseOfHalf(x, length)
                                 : Fourier(x, length, half ? length / 2 + 1 : length, inverse);
  return Cast(MoveAxis(y, -2, axis), x.dtype());
}

Expr Stft(OnnxOp& op) {
  const Expr x = op.input().rank() == 2 ? Unsqueeze(op.input(), {2}) : op.InputOfRank(0, 3);
  const int64_t step = op.InputDim(1).constant();
  const int64_t length = (op.has_input(3) ? op.InputDim(3) : op.input(2).dim(0)).constant();
  const Dim count = FloorDiv(x.dim(1) - length, step) + 1;
  Expr frames = Cast(MoveAxis(Window(x, {{1, count, length, step}}), 2, 3), DType::kF64);
  if (op.has_input(2)) frames = frames * Cast(Unsqueeze(op.input(2, {length}), {1}), DType::kF64);
  const int64_t frequencies = op.Flag("onesided", true) ? length / 2 + 1 : length;
  return Cast(Fourier(frames, length, frequencies, /*inverse=*/false), x.dtype());
}

DType OutputType(OnnxOp& op) { return static_cast<DType>(op.Int("output_datatype", 1)); }

Expr CosineWindow(OnnxOp& op, double constant, double first, double second) {
  const Dim size = op.InputDim(0);
  const Expr period =
      Cast(op.builder().Size(op.Flag("periodic", true) ? size : size - 1), DType::kF64);
  const Expr angles = Cast(op.builder().Iota({size}), DType::kF64) * kTurn / period;
  return Cast(Apply(Op::kCos, angles * 2) * second - Apply(Op::kCos, angles) * first + constant,
              OutputType(op));
}

// Triangles whose corners are evenly spaced in mels, and rounded down to a frequency.
Expr MelWeightMatrix(OnnxOp& op) {
  const Dim bands = op.InputDim(0);
  const Dim length = op.InputDim(1);
  const auto real = [&](int index) { return Cast(Reshape(op.input(index), {}), DType::kF64); };
  const auto mel = [&](int index) { return Apply(Op::kLog1p, real(index) / 700); };
  const Expr steps = Cast(op.builder().Iota({bands + 2}), DType::kF64);
  const Expr hertz = Apply(Op::kExpm1, steps * (mel(4) - mel(3)) / (real(0) + 2) + mel(3)) * 700;
  const Expr corners = Apply(Op::kFloor, hertz * (real(1) + 1) / real(2));
  const Expr frequencies = Cast(op.builder().Iota({FloorDiv(length, 2) + 1, 1}), DType::kF64);
  const Expr peaks = Slice(corners, 0, 1, bands);
  const auto slope = [&](int64_t side) {
    const Expr width = Apply(Op::kMax, Apply(Op::kAbs, Slice(corners, 0, side, bands) - peaks), 1);
    return LinearWeights((frequencies - peaks) / width);
  };
  return Cast(Where(Apply(Op::kLess, frequencies, peaks), slope(0), slope(2)), OutputType(op));
}

}  // namespace

void AddSignals(LoweringTable& table) {
  table.Add("DFT", Form::kComposite, Dft);
  table.Add("STFT", Form::kComposite, Stft);
  table.Add("MelWeightMatrix", Form::kComposite, MelWeightMatrix);
  table.Add("HannWindow", Form::kComposite,
            [](OnnxOp& op) { return CosineWindow(op, 0.5, 0.5, 0); });
  table.Add("HammingWindow", Form::kComposite,
            [](OnnxOp& op) { return CosineWindow(op, 25.0 / 46, 21.0 / 46, 0); });
  table.Add("BlackmanWindow", Form::kComposite,
            [](OnnxOp& op) { return CosineWindow(op, 0.42, 0.5, 0.08); });
}

}  // namespace opf
