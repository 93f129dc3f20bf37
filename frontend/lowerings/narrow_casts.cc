// Rounding to the narrow types. The results stay in a wide type; see import/narrow_values.h.
#include <cmath>
#include <limits>

#include "frontend/lowerings/quantization.h"
#include "ir/tensor/narrow.h"

namespace opf {
namespace {

using FormatKind = NarrowFormat::Kind;

Expr NotANumber(Expr like) { return like.Literal(std::numeric_limits<double>::quiet_NaN()); }

Expr RoundAwayFromZero(Expr x) {
  const Expr magnitude = Apply(Op::kAbs, x);
  const Expr whole = Apply(Op::kFloor, magnitude);
  return Where(Apply(Op::kLess, magnitude - whole, 0.5), whole, whole + 1) * Apply(Op::kSign, x);
}

// The low bits, as between any two integer types. A float is first rounded as in ONNX Runtime.
Expr WrapInteger(Expr x, const NarrowFormat& format) {
  if (IsFloat(x.dtype())) x = RoundAwayFromZero(Real(x));
  const Expr above_lowest = Cast(x, DType::kI64) - format.lowest();
  return Apply(Op::kBitwiseAnd, above_lowest, format.highest() - format.lowest()) + format.lowest();
}

Expr RoundToPowerOfTwo(OnnxOp& op, Expr x, const NarrowFormat& format) {
  const Expr magnitude = Apply(Op::kAbs, x);
  const Expr within = Clamp(magnitude, format.lowest(), format.highest());
  Expr y = Apply(Op::kMax, Apply(Op::kBinade, within), format.lowest());
  const std::string mode = op.Choice("round_mode", {"up", "down", "nearest"});
  if (mode == "up") y = Where(Apply(Op::kGreater, within, y), y * 2, y);
  if (mode == "nearest") y = Where(Apply(Op::kGreaterOrEqual, within, y * 1.5), y * 2, y);
  return Where(Apply(Op::kEqual, within, op.Flag("saturate", true) ? within : magnitude), y,
               NotANumber(x));
}

Expr RoundMantissa(OnnxOp& op, Expr x, const NarrowFormat& format) {
  const bool saturates = format.kind == FormatKind::kFinite || op.Flag("saturate", true);
  if (saturates && &format == &E4m3() && x.dtype() == DType::kF32)
    return Apply(Op::kFromE4m3, Apply(Op::kToE4m3, x));
  const double limit = format.highest() * (saturates ? 1 : 2);
  x = Clamp(x, -limit, limit);
  const Expr unit = Apply(Op::kMax, Apply(Op::kBinade, x), format.smallest_normal()) *
                    std::ldexp(1, -format.mantissa_bits);
  Expr y = Apply(Op::kRound, x / unit) * unit;
  if (!saturates) {
    y = Where(Apply(Op::kGreater, Apply(Op::kAbs, y), format.highest()),
              format.kind == FormatKind::kIeee ? x * HUGE_VAL : NotANumber(x), y);
  }
  if (format.kind == FormatKind::kFinite) return Where(Apply(Op::kIsNaN, y), y.Literal(0), y);
  if (format.kind != FormatKind::kUnsignedZero) return y;
  return Where(Apply(Op::kEqual, y, 0), y.Literal(0), y);
}

}  // namespace

Expr CastToNarrow(OnnxOp& op, Expr x, DType dtype) {
  const NarrowFormat& format = *NarrowFormatOf(dtype);
  if (!format.is_float()) return Cast(WrapInteger(x, format), format.wide_type());
  const Expr rounded = format.kind == FormatKind::kPowerOfTwo
                           ? RoundToPowerOfTwo(op, Real(x), format)
                           : RoundMantissa(op, Real(x), format);
  return Cast(rounded, format.wide_type());
}

}  // namespace opf
