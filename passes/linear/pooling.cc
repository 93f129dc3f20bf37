#include "passes/linear/pooling.h"

#include <algorithm>
#include <bit>

namespace opf {
namespace {

// `from` and `to` are runs of axes with the same elements, and none of size 1.
bool MapRun(std::span<const AxisPool> to, std::span<AxisPool*> from) {
  if (std::ranges::all_of(to, &AxisPool::is_none)) return true;
  if (to.size() == 1 && from.size() == 1) {
    *from[0] = to[0];
    return true;
  }
  const auto first_whole = std::ranges::find_if_not(to, &AxisPool::is_none);
  if (!std::all_of(first_whole, to.end(), std::mem_fn(&AxisPool::is_whole))) return false;
  if (first_whole == to.begin()) {
    if (!std::ranges::all_of(from, &Dim::is_constant, &AxisPool::length)) return false;
    for (AxisPool* axis : from) *axis = AxisPool::Whole(axis->length.constant());
    return true;
  }
  // An axis that was split, and summed over its inner part, is pooled.
  if (from.size() != 1) return false;
  for (const AxisPool& axis : to) from[0]->size *= axis.size;
  from[0]->step = from[0]->size;
  from[0]->count = FloorDiv(from[0]->length, from[0]->size);
  return true;
}

std::optional<Pooling> BeforeReshape(const Pooling& after, const Shape& shape) {
  Pooling before = Pooling::None(shape);
  std::vector<AxisPool> to;
  std::vector<AxisPool*> from;
  std::ranges::copy_if(after, std::back_inserter(to), [](auto& axis) { return axis.length != 1; });
  for (AxisPool& axis : before) {
    if (axis.length != 1) from.push_back(&axis);
  }
  size_t to_begin = 0;
  size_t from_begin = 0;
  Dim to_elements = 1;
  for (size_t to_end = 1; to_end <= to.size(); ++to_end) {
    to_elements = to_elements * to[to_end - 1].length;
    Dim from_elements = 1;
    size_t from_end = from_begin;
    while (from_end < from.size() && from_elements != to_elements)
      from_elements = from_elements * from[from_end++]->length;
    if (from_elements != to_elements) continue;
    if (!MapRun(std::span(to).subspan(to_begin, to_end - to_begin),
                std::span(from).subspan(from_begin, from_end - from_begin)))
      return std::nullopt;
    std::tie(to_begin, from_begin, to_elements) = std::tuple(to_end, from_end, 1);
  }
  if (to_begin < to.size()) return std::nullopt;
  return before;
}

}  // namespace

double PowerOfTwoFrom(int64_t count) {
  return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(count)));
}

Pooling Pooling::None(const Shape& shape) {
  Pooling pooling;
  for (const Dim& length : shape) pooling.push_back(AxisPool::None(length));
  return pooling;
}

bool Pooling::is_none() const { return std::ranges::all_of(*this, &AxisPool::is_none); }

Shape Pooling::counts() const {
  Shape counts;
  for (const AxisPool& axis : *this) counts.push_back(axis.count);
  return counts;
}

double Pooling::divisor() const {
  int64_t terms = 1;
  for (const AxisPool& axis : *this) terms *= axis.size;
  return PowerOfTwoFrom(terms);
}

bool Pooling::IsUniform(const Value* value) const {
  return std::equal(
      value->shape().rbegin(), value->shape().rend(), rbegin(),
      [](const Dim& dim, const AxisPool& axis) { return dim == 1 || axis.is_none(); });
}

std::optional<Pooling> Pooling::Before(const Node& view) const {
  if (view.op == Op::kReshape) return BeforeReshape(*this, view.operands[0]->shape());
  Pooling before = *this;
  for (size_t axis = 0; axis < size(); ++axis) before[view.transpose().order[axis]] = (*this)[axis];
  return before;
}

Expr Pooled(Expr x, const Pooling& pooling, double divisor) {
  const int64_t missing = std::ssize(pooling) - x.rank();
  double repeats = 1;
  Shape shape = x.shape();
  Ints axes;
  std::vector<WindowAxis> windows;
  for (int64_t axis = -missing; axis < x.rank(); ++axis) {
    const AxisPool& pool = pooling[axis + missing];
    if (axis < 0 || x.dim(axis) == 1) {
      repeats *= static_cast<double>(pool.size);
    } else if (!pool.is_none()) {
      axes.push_back(pool.is_whole() ? axis : x.rank() + std::ssize(windows));
      if (!pool.is_whole()) windows.push_back({axis, pool.count, pool.size, pool.step});
      shape[axis] = pool.count;
    }
  }
  x = Convert(x, Widened(x.dtype()));
  if (repeats != divisor) x = x * (repeats / divisor);
  return Reshape(Reduce(Op::kReduceSum, windows.empty() ? x : Window(x, windows), axes), shape);
}

}  // namespace opf
