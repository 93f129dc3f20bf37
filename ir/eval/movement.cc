#include <algorithm>
#include <cstring>

#include "ir/eval/evaluator.h"
#include "ir/eval/primitives.h"
#include "support/error.h"

namespace opf {
namespace {

// Calls visit(dense position, mapped position, innermost axis) for each innermost run of `map`.
template <class Visitor>
void ForEachRun(IndexMap map, const Visitor& visit) {
  const int64_t count = map.extent();
  IndexMap::Axis run{1, 1};
  if (!map.axes.empty()) {
    run = map.axes.back();
    map.axes.pop_back();
  }
  Ints index(map.axes.size());
  int64_t mapped = map.offset;
  for (int64_t dense = 0; dense < count; dense += run.extent) {
    visit(dense, mapped, run);
    for (size_t axis = index.size(); axis-- > 0;) {
      mapped += map.axes[axis].stride;
      if (++index[axis] < map.axes[axis].extent) break;
      mapped -= map.axes[axis].stride * std::exchange(index[axis], 0);
    }
  }
}

template <size_t kWidth>
void CopyStrided(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                 int64_t count) {
  constexpr auto kStep = static_cast<int64_t>(kWidth);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * kStep, from + i * from_stride * kStep, kWidth);
  }
}

void CopyRun(int width, std::byte* to, int64_t to_stride, const std::byte* from,
             int64_t from_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * width);
    return;
  }
  switch (width) {
    case 1: return CopyStrided<1>(to, to_stride, from, from_stride, count);
    case 2: return CopyStrided<2>(to, to_stride, from, from_stride, count);
    case 4: return CopyStrided<4>(to, to_stride, from, from_stride, count);
    default: return CopyStrided<8>(to, to_stride, from, from_stride, count);
  }
}

// Writes `part` into `whole` with its first element at the index `corner`.
void Place(const Tensor& part, const Ints& corner, Tensor& whole) {
  const attr::Slice box{.starts = ToShape(corner), .steps = Ints(corner.size(), 1)};
  const int width = ByteWidth(part.dtype());
  ForEachRun(ViewMap(Op::kSlice, box, whole.sizes(), part.sizes()),
             [&](int64_t dense, int64_t mapped, IndexMap::Axis run) {
               CopyRun(width, whole.mutable_data() + mapped * width, run.stride,
                       part.data() + dense * width, 1, run.extent);
             });
}

}  // namespace

Tensor Pick(const Tensor& source, const IndexMap& map, const Ints& sizes) {
  Tensor result(source.dtype(), sizes);
  const int width = ByteWidth(source.dtype());
  ForEachRun(map, [&](int64_t dense, int64_t mapped, IndexMap::Axis run) {
    CopyRun(width, result.mutable_data() + dense * width, 1, source.data() + mapped * width,
            run.stride, run.extent);
  });
  return result;
}

Tensor BroadcastTo(const Tensor& tensor, const Ints& sizes) {
  if (tensor.elements() == Product(sizes)) return tensor.Reshaped(sizes);
  return Pick(tensor, BroadcastMap(tensor.sizes(), sizes), sizes);
}

Tensor EvaluateConcat(const std::vector<Tensor>& parts, int64_t axis, const Ints& sizes) {
  Tensor result(parts[0].dtype(), sizes);
  Ints corner(sizes.size());
  for (const Tensor& part : parts) {
    Place(part, corner, result);
    corner[axis] += part.sizes()[axis];
  }
  return result;
}

Tensor EvaluatePad(const Tensor& data, const Tensor& fill, const Ints& before, const Ints& sizes) {
  Tensor result = Pick(fill, BroadcastMap({}, sizes), sizes);
  Place(data, before, result);
  return result;
}

Tensor EvaluateTake(const std::vector<Tensor>& operands, int64_t first_axis, const Ints& sizes) {
  const Tensor& data = operands[0];
  const auto indexed = std::ssize(operands) - 1;
  const Ints extents(data.sizes().begin() + first_axis, data.sizes().end());
  const Ints strides = RowMajorStrides(extents);
  const Ints index_sizes(sizes.begin() + first_axis, sizes.end() - (std::ssize(strides) - indexed));
  Tensor result(data.dtype(), sizes);
  Ints starts(Product(index_sizes));
  for (int64_t axis = 0; axis < indexed; ++axis) {
    const int64_t extent = extents[axis];
    const Ints indices = BroadcastTo(operands[axis + 1], index_sizes).ToVector<int64_t>();
    for (size_t i = 0; i < starts.size(); ++i) {
      if (indices[i] < -extent || indices[i] >= extent) {
        throw InvalidInput("the index ", indices[i], " is out of range for an axis of size ",
                           extent);
      }
      starts[i] += (indices[i] < 0 ? indices[i] + extent : indices[i]) * strides[axis];
    }
  }
  const int64_t width = ByteWidth(data.dtype());
  std::byte* to = result.mutable_data();
  for (int64_t outer = 0, count = data.elements(); outer < count; outer += Product(extents)) {
    for (const int64_t start : starts)
      to = std::copy_n(data.data() + (outer + start) * width, strides[indexed - 1] * width, to);
  }
  return result;
}

}  // namespace opf
