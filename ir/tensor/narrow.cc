#include "ir/tensor/narrow.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <ranges>

namespace opf {
namespace {

using NarrowKind = NarrowFormat::Kind;

constexpr int kFirstNarrowType = 17;

// In the order of ONNX's TensorProto.DataType.
constexpr auto kNarrowFormats = std::to_array<NarrowFormat>({
    {NarrowKind::kWithNaN, 8, 3, 7},        // f8e4m3fn
    {NarrowKind::kUnsignedZero, 8, 3, 8},   // f8e4m3fnuz
    {NarrowKind::kIeee, 8, 2, 15},          // f8e5m2
    {NarrowKind::kUnsignedZero, 8, 2, 16},  // f8e5m2fnuz
    {NarrowKind::kUnsigned, 4},             // u4
    {NarrowKind::kSigned, 4},               // i4
    {NarrowKind::kFinite, 4, 1, 1},         // f4e2m1
    {NarrowKind::kPowerOfTwo, 8, 0, 127},   // f8e8m0
    {NarrowKind::kUnsigned, 2},             // u2
    {NarrowKind::kSigned, 2},               // i2
});

unsigned TopBit(const NarrowFormat& format) { return 1U << (format.bits - 1); }
unsigned AllBits(const NarrowFormat& format) { return (1U << format.bits) - 1; }

// The values of the codes up to this one increase.
unsigned HighestCode(const NarrowFormat& format) {
  switch (format.kind) {
    case NarrowKind::kUnsigned: return AllBits(format);
    case NarrowKind::kPowerOfTwo: return AllBits(format) - 1;
    case NarrowKind::kWithNaN: return TopBit(format) - 2;
    case NarrowKind::kIeee: return TopBit(format) - 1 - (1U << format.mantissa_bits);
    default: return TopBit(format) - 1;
  }
}

unsigned NearestCode(const NarrowFormat& format, double magnitude) {
  const auto codes = std::views::iota(0U, HighestCode(format));
  return std::ranges::partition_point(
             codes,
             [&](unsigned code) {
               const double middle = (format.Decode(code) + format.Decode(code + 1)) / 2;
               return magnitude > middle || (magnitude == middle && code % 2 == 1);
             }) -
         codes.begin();
}

}  // namespace

const NarrowFormat* NarrowFormatOf(DType type) {
  const int index = static_cast<int>(type) - kFirstNarrowType;
  return index >= 0 && index < std::ssize(kNarrowFormats) ? &kNarrowFormats[index] : nullptr;
}

DType NarrowFormat::wide_type() const {
  if (is_float()) return DType::kF32;
  return kind == Kind::kSigned ? DType::kI8 : DType::kU8;
}

double NarrowFormat::lowest() const {
  if (kind == Kind::kUnsigned || kind == Kind::kPowerOfTwo) return Decode(0);
  return kind == Kind::kSigned ? -highest() - 1 : -highest();
}

double NarrowFormat::highest() const { return Decode(HighestCode(*this)); }

double NarrowFormat::smallest_normal() const {
  return std::ldexp(1, (kind == Kind::kPowerOfTwo ? 0 : 1) - bias);
}

double NarrowFormat::Decode(unsigned code) const {
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  const unsigned sign = TopBit(*this);
  if (kind == Kind::kUnsigned) return code;
  if (kind == Kind::kSigned) return static_cast<double>(code ^ sign) - sign;
  if (kind == Kind::kPowerOfTwo)
    return code > HighestCode(*this) ? kNaN : std::ldexp(1, static_cast<int>(code) - bias);
  if (kind == Kind::kUnsignedZero && code == sign) return kNaN;
  const unsigned magnitude = code & ~sign;
  const double direction = code == magnitude ? 1 : -1;
  if (kind == Kind::kIeee && magnitude == HighestCode(*this) + 1) return direction * HUGE_VAL;
  if (magnitude > HighestCode(*this)) return kNaN;
  const auto exponent = static_cast<int>(magnitude >> mantissa_bits);
  const unsigned one = 1U << mantissa_bits;
  const unsigned significand = magnitude % one + (exponent == 0 ? 0 : one);
  return direction * std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
}

unsigned NarrowFormat::Encode(double value) const {
  if (std::isnan(value)) {
    if (!is_float() || kind == Kind::kFinite) return 0;
    if (kind == Kind::kPowerOfTwo) return AllBits(*this);
    return kind == Kind::kUnsignedZero ? TopBit(*this) : TopBit(*this) - 1;
  }
  if (!is_float())
    return static_cast<unsigned>(std::lrint(std::clamp(value, lowest(), highest()))) &
           AllBits(*this);
  const unsigned code = kind == Kind::kIeee && std::isinf(value)
                            ? HighestCode(*this) + 1
                            : NearestCode(*this, std::abs(value));
  const bool has_sign = kind != Kind::kPowerOfTwo && (kind != Kind::kUnsignedZero || code != 0);
  return has_sign && std::signbit(value) ? code | TopBit(*this) : code;
}

}  // namespace opf
