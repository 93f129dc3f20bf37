// A dense row-major tensor in host memory. Copies share the bytes.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "ir/tensor/type.h"

namespace opf {

class Tensor {
 public:
  Tensor() = default;
  // The elements are left uninitialized.
  Tensor(DType dtype, Ints sizes);
  // Uses memory that `data` keeps alive, such as a mapped file.
  Tensor(DType dtype, Ints sizes, std::shared_ptr<const void> data);

  // Here and below, `Lane` is double, int64_t or uint64_t, and values convert as Cast does.
  template <class Lane>
  static Tensor Of(DType dtype, Ints sizes, const std::vector<Lane>& values) {
    Tensor tensor(dtype, std::move(sizes));
    tensor.Write<Lane>(0, values);
    return tensor;
  }
  static Tensor Scalar(DType dtype, double value) { return Of<double>(dtype, {}, {value}); }
  static Tensor Vector(const Ints& values) { return Of(DType::kI64, {std::ssize(values)}, values); }
  static Tensor CopyOf(DType dtype, Ints sizes, const void* data);

  bool has_value() const { return dtype_ != DType::kUnknown; }
  DType dtype() const { return dtype_; }
  const Ints& sizes() const { return sizes_; }
  Type type() const { return {dtype_, ToShape(sizes_)}; }
  int64_t elements() const { return Product(sizes_); }
  int64_t bytes() const { return ByteSize(dtype_, sizes_); }

  const std::byte* data() const { return static_cast<const std::byte*>(data_.get()); }
  // Only for a tensor that the caller has just allocated.
  std::byte* mutable_data() { return const_cast<std::byte*>(data()); }
  std::string_view view() const {
    return {static_cast<const char*>(data_.get()), static_cast<size_t>(bytes())};
  }

  template <class Lane>
  void Read(int64_t first, std::span<Lane> values) const;
  template <class Lane>
  void Write(int64_t first, std::span<const Lane> values);

  template <class Lane>
  std::vector<Lane> ToVector() const {
    std::vector<Lane> values(elements());
    Read<Lane>(0, values);
    return values;
  }
  template <class Lane>
  Lane At(int64_t index) const {
    Lane value{};
    Read<Lane>(index, {&value, 1});
    return value;
  }

  Tensor Reshaped(Ints sizes) const { return {dtype_, std::move(sizes), data_}; }
  Tensor As(DType dtype) const;

 private:
  DType dtype_ = DType::kUnknown;
  Ints sizes_;
  std::shared_ptr<const void> data_;
};

// Calls `visit` with a value of the lane type that holds every value of `dtype`.
template <class Visitor>
decltype(auto) WithLane(DType dtype, Visitor&& visit) {
  if (IsFloat(dtype)) return visit(double{});
  if (dtype == DType::kU64) return visit(uint64_t{});
  return visit(int64_t{});
}

// Elements that loops convert at a time: a few such blocks fit the first-level cache.
inline constexpr int64_t kLaneBlock = 1024;

}  // namespace opf
