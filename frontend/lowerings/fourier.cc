// A short transform is a product with a table. A long one splits into short ones (Cooley and
// Tukey), after a prime length has become a convolution (Bluestein). Each takes [rows, samples, 1
// or 2].
#include "frontend/lowerings/fourier.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

constexpr int64_t kLongestTable = 512;
constexpr int64_t kLongestTransform = int64_t{1} << 28;

// exp(sign * 2 pi i * steps / period), with the two parts on a new last axis.
Expr Rotations(Expr steps, int64_t period, double sign) {
  const Expr angles = Cast(Apply(Op::kMod, steps, steps.builder().Size(period)), DType::kF64) *
                      (sign * 2 * std::numbers::pi / static_cast<double>(period));
  return Stack({Apply(Op::kCos, angles), Apply(Op::kSin, angles)}, -1);
}

Expr TimesI(Expr z) { return Stack({-Select(z, -1, 1), Select(z, -1, 0)}, -1); }

// `a` may be real.
Expr ComplexProduct(Expr a, Expr b) {
  return a.dim(-1) == 1 ? a * b : Slice(a, -1, 0, 1) * b + Slice(a, -1, 1, 1) * TimesI(b);
}

Expr ByTable(Expr x, int64_t length, int64_t count, double sign) {
  Builder& builder = x.builder();
  const Expr table = Rotations(builder.Iota({x.dim(1), 1}) * builder.Iota({count}), length, sign);
  const Expr rotations = x.dim(2) == 1 ? table : Stack({table, TimesI(table)}, 1);
  const Dim depth = x.dim(1) * x.dim(2);
  return Reshape(MatMul(Reshape(x, {x.dim(0), depth}), Reshape(rotations, {depth, 2 * count})),
                 {x.dim(0), count, 2});
}

Expr Transform(Expr x, int64_t length, double sign);

// Sample a * inner + b goes to frequency c + outer * d.
Expr ByFactors(Expr x, int64_t outer, int64_t inner, double sign) {
  Builder& builder = x.builder();
  const Dim& rows = x.dim(0);
  const auto swapped = [&](Expr y, int64_t first, int64_t second) {
    return Transpose(Reshape(y, {rows, first, second, y.dim(-1)}), {0, 2, 1, 3});
  };
  const Expr columns = Reshape(swapped(x, outer, inner), {rows * inner, outer, x.dim(2)});
  const Expr twiddled = ComplexProduct(
      Reshape(Transform(columns, outer, sign), {rows, inner, outer, 2}),
      Rotations(builder.Iota({inner, 1}) * builder.Iota({outer}), outer * inner, sign));
  const Expr lines = Reshape(swapped(twiddled, inner, outer), {rows * outer, inner, 2});
  return Reshape(swapped(Transform(lines, inner, sign), outer, inner), {rows, outer * inner, 2});
}

// n * k is (n^2 + k^2 - (k - n)^2) / 2.
Expr ByConvolution(Expr x, int64_t length, double sign) {
  Builder& builder = x.builder();
  const auto room = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  const Expr position = builder.Iota({length});
  const Expr chirp = Rotations(position * position, 2 * length, sign);
  const Expr around = builder.Iota({1, room});
  const Expr distance = Apply(Op::kMin, around, builder.Size(room) - around);
  const Expr filter = Transform(Rotations(distance * distance, 2 * length, -sign), room, -1);
  const Expr signal = Transform(ComplexProduct(x, chirp), room, -1);
  const Expr convolved = Slice(Transform(ComplexProduct(signal, filter), room, 1), 1, 0, length);
  return ComplexProduct(convolved, chirp) / static_cast<double>(room);
}

// Samples that `x` lacks are zero.
Expr Transform(Expr x, int64_t length, double sign) {
  if (length <= kLongestTable) return ByTable(x, length, length, sign);
  x = PadAxis(x, 1, 0, length - x.dim(1), x.Literal(0));
  auto outer = static_cast<int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % outer != 0) --outer;
  return outer == 1 ? ByConvolution(x, length, sign) : ByFactors(x, outer, length / outer, sign);
}

}  // namespace

Expr Fourier(Expr x, int64_t length, int64_t count, bool inverse) {
  if (length < 1) throw InvalidInput("its length is ", length, ", expected 1 or more");
  if (length > kLongestTransform)
    throw Unsupported("lengths above ", kLongestTransform, " are not supported");
  const int64_t parts = x.dim(-1).constant();
  if (parts != 1 && parts != 2) throw InvalidInput(x->type, " is neither real nor complex");
  x = Slice(Cast(x, DType::kF64), -2, 0, Min(x.dim(-2), length));
  const Shape outer = DimsOf(x, 0, x.rank() - 2);
  const Expr rows = Reshape(x, {Product(outer), x.dim(-2), parts});
  const double sign = inverse ? 1 : -1;
  const Expr spectra = length <= kLongestTable ? ByTable(rows, length, count, sign)
                                               : Slice(Transform(rows, length, sign), 1, 0, count);
  const Expr y = Reshape(spectra, Join(outer, {count, 2}));
  return inverse ? y / static_cast<double>(length) : y;
}

}  // namespace opf
