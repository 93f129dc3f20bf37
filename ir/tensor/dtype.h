// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace opf {

// The numbers are ONNX's, so the types without an enumerator here pass through `optimize`.
enum class DType : int {
  kUnknown = 0,
  kF32 = 1,
  kU8 = 2,
  kI8 = 3,
  kU16 = 4,
  kI16 = 5,
  kI32 = 6,
  kI64 = 7,
  kString = 8,
  kBool = 9,
  kF16 = 10,
  kF64 = 11,
  kU32 = 12,
  kU64 = 13,
  kBF16 = 16,
  kF8E4M3 = 17,
};

std::string_view Name(DType type);
std::optional<DType> DTypeNamed(std::string_view name);

// Zero for strings and for types newer than this library.
int BitWidth(DType type);
inline int ByteWidth(DType type) { return BitWidth(type) / 8; }

inline bool IsHalf(DType type) { return type == DType::kF16 || type == DType::kBF16; }
inline bool IsFloat(DType type) {
  return IsHalf(type) || type == DType::kF32 || type == DType::kF64;
}
inline bool IsSigned(DType type) {
  return type == DType::kI8 || type == DType::kI16 || type == DType::kI32 || type == DType::kI64;
}
inline bool IsUnsigned(DType type) {
  return type == DType::kU8 || type == DType::kU16 || type == DType::kU32 || type == DType::kU64;
}
inline bool IsInteger(DType type) { return IsSigned(type) || IsUnsigned(type); }
inline bool IsByte(DType type) { return type == DType::kI8 || type == DType::kU8; }
inline bool IsComputable(DType type) {
  return IsFloat(type) || IsInteger(type) || type == DType::kBool;
}

// The type in which arithmetic on `type` is done.
inline DType Widened(DType type) { return IsHalf(type) ? DType::kF32 : type; }

// `value` as the nearest number of the float type `type`.
double RoundTo(DType type, double value);
double SmallestNormal(DType type);

uint16_t ToHalfBits(DType type, double value);
float FromHalfBits(DType type, uint16_t bits);

template <class Sink>
void AbslStringify(Sink& sink, DType type) {
  sink.Append(Name(type));
}

}  // namespace opf
