#include "frontend/model/sparse.h"

#include <cstring>

#include "frontend/tensors/tensor_proto.h"
#include "support/error.h"

namespace opf {
namespace {

// The indices are flat positions, or one row of coordinates for each value.
Ints FlatPositions(const Tensor& indices, int64_t count, const Ints& sizes) {
  const Ints extents = indices.sizes().size() == 2 ? sizes : Ints{Product(sizes)};
  const Ints coordinates = indices.ToVector<int64_t>();
  if (std::ssize(coordinates) != count * std::ssize(extents))
    throw InvalidInput("its indices are ", indices.type(), ", for ", count, " values");
  Ints positions(count, 0);
  for (size_t i = 0; i < coordinates.size(); ++i) {
    const int64_t extent = extents[i % extents.size()];
    if (coordinates[i] < 0 || coordinates[i] >= extent)
      throw InvalidInput("its index ", coordinates[i], " is out of range");
    int64_t& position = positions[i / extents.size()];
    position = position * extent + coordinates[i];
  }
  return positions;
}

Tensor Densify(const pb::SparseTensorProto& sparse) {
  const Tensor values = ReadTensor(sparse.values());
  const Ints sizes(sparse.dims().begin(), sparse.dims().end());
  if (!IsComputable(values.dtype()))
    throw Unsupported("the type ", values.dtype(), " is not supported");
  if (sizes.size() > kMaxRank) throw Unsupported("it has more than ", kMaxRank, " axes");
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
    throw InvalidInput("it has a negative dimension: ", ToString(sizes));
  Tensor dense(values.dtype(), sizes);
  std::fill_n(dense.mutable_data(), dense.bytes(), std::byte{0});
  if (values.elements() == 0) return dense;
  const int64_t width = ByteWidth(values.dtype());
  const std::byte* next = values.data();
  for (const int64_t to : FlatPositions(ReadTensor(sparse.indices()), values.elements(), sizes)) {
    std::memcpy(dense.mutable_data() + to * width, next, width);
    next += width;
  }
  return dense;
}

}  // namespace

Tensor ReadSparseTensor(const pb::SparseTensorProto& sparse) {
  try {
    return Densify(sparse);
  } catch (const Error& error) {
    throw error.Within("sparse tensor ", Quoted(sparse.values().name()));
  }
}

const pb::SparseTensorProto* FindSparseInitializer(const pb::GraphProto& graph,
                                                   std::string_view name) {
  for (const pb::SparseTensorProto& sparse : graph.sparse_initializer()) {
    if (sparse.values().name() == name) return &sparse;
  }
  return nullptr;
}

}  // namespace opf
