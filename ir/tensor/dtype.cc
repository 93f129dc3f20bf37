#include "ir/tensor/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace opf {
namespace {

struct TypeInfo {
  std::string_view name;
  int bits;
};

// In the order of ONNX's TensorProto.DataType.
constexpr auto kTypes = std::to_array<TypeInfo>({
    {"unknown", 0},      {"f32", 32},  {"u8", 8},       {"i8", 8},         {"u16", 16},
    {"i16", 16},         {"i32", 32},  {"i64", 64},     {"string", 0},     {"bool", 8},
    {"f16", 16},         {"f64", 64},  {"u32", 32},     {"u64", 64},       {"complex64", 64},
    {"complex128", 128}, {"bf16", 16}, {"f8e4m3fn", 8}, {"f8e4m3fnuz", 8}, {"f8e5m2", 8},
    {"f8e5m2fnuz", 8},   {"u4", 4},    {"i4", 4},       {"f4e2m1", 4},     {"f8e8m0", 8},
    {"u2", 2},           {"i2", 2},
});

const TypeInfo& TypeInfoOf(DType type) {
  const auto index = static_cast<size_t>(type);
  return kTypes[index < kTypes.size() ? index : 0];
}

}  // namespace

std::string_view Name(DType type) { return TypeInfoOf(type).name; }

int BitWidth(DType type) { return TypeInfoOf(type).bits; }

std::optional<DType> DTypeNamed(std::string_view name) {
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

uint16_t ToHalfBits(DType type, double value) {
  if (type == DType::kF16) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

float FromHalfBits(DType type, uint16_t bits) {
  if (type == DType::kF16) return std::bit_cast<_Float16>(bits);
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

double RoundTo(DType type, double value) {
  if (IsHalf(type)) return FromHalfBits(type, ToHalfBits(type, value));
  return type == DType::kF32 ? static_cast<float>(value) : value;
}

double SmallestNormal(DType type) {
  if (type == DType::kF16) return 0x1p-14;
  if (type == DType::kF64) return std::numeric_limits<double>::min();
  return std::numeric_limits<float>::min();
}

}  // namespace opf
