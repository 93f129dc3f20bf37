// Tensor types: an element type and a shape.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/sizes/dim.h"
#include "ir/tensor/dtype.h"

namespace opf {

using Ints = std::vector<int64_t>;
using Shape = std::vector<Dim>;

struct Type {
  DType dtype = DType::kUnknown;
  Shape shape;
  // False for a result of an operator that nothing describes, and for sequences and maps.
  bool has_shape = true;

  static Type Unranked(DType dtype) { return {dtype, {}, false}; }

  int rank() const { return static_cast<int>(shape.size()); }
  bool is_static() const;
  // These three need a static shape.
  Ints sizes() const;
  int64_t elements() const;
  int64_t bytes() const;

  std::string ToString() const;
  bool operator==(const Type& other) const = default;

  template <class Sink>
  friend void AbslStringify(Sink& sink, const Type& type) {
    sink.Append(type.ToString());
  }
};

inline Shape ToShape(const Ints& sizes) { return {sizes.begin(), sizes.end()}; }
Ints ToInts(const Shape& shape);
std::string ToString(const Shape& shape);
std::string ToString(const Ints& sizes);

Dim Product(std::span<const Dim> dims);
int64_t Product(std::span<const int64_t> sizes);
int64_t ByteSize(DType dtype, const Ints& sizes);

// NumPy's broadcasting.
Shape Broadcast(const Shape& a, const Shape& b);
// Whether `from` is known to broadcast to exactly `to`.
bool BroadcastsTo(const Shape& from, const Shape& to);

// first, first + 1, ..., last - 1
Ints Range(int64_t first, int64_t last);

}  // namespace opf
