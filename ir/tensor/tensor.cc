#include "ir/tensor/tensor.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "ir/tensor/narrow.h"
#include "support/error.h"

namespace opf {
namespace {

// Floats saturate and NaN gives zero, as on the GPU; ONNX leaves both undefined.
template <class To, class From>
To ConvertElement(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    using Wide = std::conditional_t<(sizeof(To) < 4), int32_t, To>;
    constexpr Wide kLowest = std::numeric_limits<Wide>::lowest();
    constexpr Wide kHighest = std::numeric_limits<Wide>::max();
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(kLowest)) return static_cast<To>(kLowest);
    if (value >= static_cast<From>(kHighest)) return static_cast<To>(kHighest);
    return static_cast<To>(static_cast<Wide>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class Visitor>
void WithStorage(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kF32: return visit(float{});
    case DType::kF64: return visit(double{});
    case DType::kI8: return visit(int8_t{});
    case DType::kI16: return visit(int16_t{});
    case DType::kI32: return visit(int32_t{});
    case DType::kI64: return visit(int64_t{});
    case DType::kU8: return visit(uint8_t{});
    case DType::kU16: return visit(uint16_t{});
    case DType::kU32: return visit(uint32_t{});
    case DType::kU64: return visit(uint64_t{});
    case DType::kBool: return visit(bool{});
    default: throw Unsupported("the type ", dtype, " is not supported");
  }
}

unsigned LoadCode(const std::byte* data, int64_t index, int bits) {
  return std::to_integer<unsigned>(data[index * bits / 8] >> (index * bits % 8)) % (1U << bits);
}

// Clears the rest of the byte, so that the padding after the last element is zero.
void StoreCode(std::byte* data, int64_t index, int bits, unsigned code) {
  std::byte& byte = data[index * bits / 8];
  const int64_t shift = index * bits % 8;
  const std::byte earlier = shift == 0 ? std::byte{0} : byte & std::byte((1U << shift) - 1);
  byte = earlier | std::byte(code << shift);
}

}  // namespace

Tensor::Tensor(DType dtype, Ints sizes) : dtype_(dtype), sizes_(std::move(sizes)) {
  // Linux would promise the memory, and kill the process when it is touched.
  static const int64_t kHostMemory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t size = bytes();
  void* memory = size < kHostMemory ? std::malloc(std::max<int64_t>(size, 1)) : nullptr;
  if (memory == nullptr) {
    throw DeviceError("a tensor ", type(), " of ", size, " bytes does not fit host memory");
  }
  data_ = std::shared_ptr<void>(memory, std::free);
}

Tensor::Tensor(DType dtype, Ints sizes, std::shared_ptr<const void> data)
    : dtype_(dtype), sizes_(std::move(sizes)), data_(std::move(data)) {}

Tensor Tensor::CopyOf(DType dtype, Ints sizes, const void* data) {
  Tensor copy(dtype, std::move(sizes));
  std::copy_n(static_cast<const std::byte*>(data), copy.bytes(), copy.mutable_data());
  return copy;
}

template <class Lane>
void Tensor::Read(int64_t first, std::span<Lane> values) const {
  if (IsHalf(dtype_)) {
    const auto* bits = reinterpret_cast<const uint16_t*>(data()) + first;
    for (Lane& value : values) value = ConvertElement<Lane>(FromHalfBits(dtype_, *bits++));
  } else if (const NarrowFormat* format = NarrowFormatOf(dtype_)) {
    for (Lane& value : values)
      value = ConvertElement<Lane>(format->Decode(LoadCode(data(), first++, format->bits)));
  } else if (dtype_ == DType::kBool) {
    const std::byte* stored = data() + first;
    for (Lane& value : values) value = *stored++ != std::byte{0} ? 1 : 0;
  } else {
    WithStorage(dtype_, [&]<class Stored>(Stored) {
      const auto* stored = reinterpret_cast<const Stored*>(data()) + first;
      for (Lane& value : values) value = ConvertElement<Lane>(*stored++);
    });
  }
}

template <class Lane>
void Tensor::Write(int64_t first, std::span<const Lane> values) {
  if (IsHalf(dtype_)) {
    auto* bits = reinterpret_cast<uint16_t*>(mutable_data()) + first;
    for (const Lane value : values) *bits++ = ToHalfBits(dtype_, static_cast<double>(value));
    return;
  }
  if (const NarrowFormat* format = NarrowFormatOf(dtype_)) {
    for (const Lane value : values)
      StoreCode(mutable_data(), first++, format->bits, format->Encode(static_cast<double>(value)));
    return;
  }
  WithStorage(dtype_, [&]<class Stored>(Stored) {
    auto* stored = reinterpret_cast<Stored*>(mutable_data()) + first;
    for (const Lane value : values) *stored++ = ConvertElement<Stored>(value);
  });
}

Tensor Tensor::As(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, sizes_);
  const int64_t count = elements();
  WithLane(IsNarrow(dtype_) ? DType::kF64 : dtype_, [&]<class Lane>(Lane) {
    std::vector<Lane> block;
    for (int64_t first = 0; first < count; first += kLaneBlock) {
      block.resize(std::min(kLaneBlock, count - first));
      Read<Lane>(first, block);
      result.Write<Lane>(first, block);
    }
  });
  return result;
}

template void Tensor::Read(int64_t, std::span<double>) const;
template void Tensor::Read(int64_t, std::span<int64_t>) const;
template void Tensor::Read(int64_t, std::span<uint64_t>) const;
template void Tensor::Write(int64_t, std::span<const double>);
template void Tensor::Write(int64_t, std::span<const int64_t>);
template void Tensor::Write(int64_t, std::span<const uint64_t>);

}  // namespace opf
