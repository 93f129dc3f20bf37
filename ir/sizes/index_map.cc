#include "ir/sizes/index_map.h"

#include <algorithm>

namespace opf {

IndexMap IndexMap::Coalesced() const {
  IndexMap map{.offset = offset};
  for (const Axis& axis : axes) {
    if (axis.extent == 1) continue;
    if (!map.axes.empty() && map.axes.back().stride == axis.stride * axis.extent) {
      map.axes.back() = {map.axes.back().extent * axis.extent, axis.stride};
    } else {
      map.axes.push_back(axis);
    }
  }
  return map;
}

int64_t IndexMap::extent() const {
  int64_t product = 1;
  for (const Axis& axis : axes) product *= axis.extent;
  return product;
}

Ints RowMajorStrides(const Ints& sizes) {
  Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i)
    strides[i - 2] = CheckedMul(strides[i - 1], sizes[i - 1]);
  return strides;
}

Ints InverseOrder(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) inverse[order[axis]] = axis;
  return inverse;
}

IndexMap InverseMap(const Node& transpose) {
  return ViewMap(Op::kTranspose, attr::Transpose{InverseOrder(transpose.transpose().order)},
                 transpose.result()->type.sizes(), transpose.operands[0]->type.sizes());
}

IndexMap BroadcastMap(const Ints& from, const Ints& to) {
  const Ints strides = RowMajorStrides(from);
  const size_t added = to.size() - from.size();
  IndexMap map;
  for (size_t i = 0; i < to.size(); ++i) {
    map.axes.push_back({to[i], i < added || from[i - added] == 1 ? 0 : strides[i - added]});
  }
  return map.Coalesced();
}

IndexMap ViewMap(Op op, const Attributes& attributes, const Ints& operand, const Ints& result) {
  if (op == Op::kReshape) return BroadcastMap(result, result);
  if (op == Op::kExpand) return BroadcastMap(operand, result);
  const Ints strides = RowMajorStrides(operand);
  IndexMap map;
  const auto* transpose = std::get_if<attr::Transpose>(&attributes);
  for (size_t i = 0; i < operand.size(); ++i) {
    map.axes.push_back({result[i], strides[transpose != nullptr ? transpose->order[i] : i]});
    if (const auto* slice = std::get_if<attr::Slice>(&attributes)) {
      map.offset += slice->starts[i].constant() * strides[i];
      if (result[i] > 1) map.axes[i].stride *= slice->steps[i];
    }
  }
  if (const auto* window = std::get_if<attr::Window>(&attributes)) {
    for (size_t i = 0; i < window->axes.size(); ++i) {
      const int64_t axis = window->axes[i];
      map.axes[axis].stride *= window->steps[i];
      map.axes.push_back({result[operand.size() + i], strides[axis] * window->dilations[i]});
    }
  }
  return map.Coalesced();
}

IndexMap ViewMap(const Node& view) {
  return ViewMap(view.op, view.attributes, view.operands[0]->type.sizes(),
                 view.result()->type.sizes());
}

ReduceMaps SplitAxes(const Ints& operand, const Ints& reduced_axes) {
  const Ints strides = RowMajorStrides(operand);
  ReduceMaps maps;
  for (int64_t axis = 0; axis < std::ssize(operand); ++axis) {
    IndexMap& map = std::ranges::count(reduced_axes, axis) > 0 ? maps.reduced : maps.kept;
    map.axes.push_back({operand[axis], strides[axis]});
  }
  return {maps.kept.Coalesced(), maps.reduced.Coalesced()};
}

}  // namespace opf
