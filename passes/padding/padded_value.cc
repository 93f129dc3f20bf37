#include "passes/padding/padded_value.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "passes/padding/pad_graph.h"
#include "support/error.h"

namespace opf {
namespace {

bool IsAnyOf(Fill fill, std::initializer_list<Fill> fills) {
  return std::ranges::count(fills, fill) > 0;
}

// A fixed extent inside another adds no gaps, so the two are one.
void Append(AxisLayout& axis, const Extent& inner) {
  if (axis.empty() || (inner.is_free() && axis.back().size != 1)) {
    axis.push_back(inner);
  } else if (inner.is_free()) {
    axis.back() = inner;
  } else {
    axis.back().size = axis.back().size * inner.size;
  }
}

AxisLayout Flattened(const Padded& x) {
  AxisLayout flat = {{1}};
  for (const AxisLayout& axis : x.axes) {
    for (const Extent& extent : axis) Append(flat, extent);
  }
  return flat;
}

std::optional<Dim> ExactQuotient(const Dim& a, const Dim& b) {
  const Dim quotient = FloorDiv(a, b);
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

// Takes an axis of this size from the inner end of `rest`, if no element need move for that.
std::optional<AxisLayout> TakeInnermost(AxisLayout& rest, Dim size, bool is_last_one) {
  AxisLayout reversed;
  while (size != 1) {
    if (rest.empty()) return std::nullopt;
    Extent& inner = rest.back();
    // A guard holds the two shapes to as many elements, so what is left at the end matches.
    if (rest.size() == 1 && is_last_one) inner.size = size;
    if (const std::optional<Dim> outer = ExactQuotient(size, inner.size)) {
      reversed.push_back(inner);
      rest.pop_back();
      size = *outer;
    } else if (size.is_constant() && (rest.size() == 1 || ExactQuotient(inner.size, size))) {
      reversed.push_back({size});
      inner.size = FloorDiv(inner.size, std::exchange(size, 1));
    } else {
      return std::nullopt;
    }
  }
  AxisLayout axis = {{1}};
  for (const Extent& extent : reversed | std::views::reverse) Append(axis, extent);
  return axis;
}

std::optional<std::vector<AxisLayout>> Regrouped(AxisLayout flat, const Shape& shape) {
  std::vector<AxisLayout> axes(shape.size());
  const auto outermost = std::ranges::find_if(shape, [](const Dim& dim) { return dim != 1; });
  for (auto dim = shape.end(); dim != shape.begin();) {
    --dim;
    std::optional<AxisLayout> axis = TakeInnermost(flat, *dim, dim == outermost);
    if (!axis) return std::nullopt;
    axes[dim - shape.begin()] = std::move(*axis);
  }
  return axes;
}

// What holds for the rows of a softmax does so only while they stay whole.
void ForgetSplitRows(const Padded& before, std::vector<AxisLayout>& after) {
  for (AxisLayout& axis : after) {
    for (Extent& extent : axis) {
      const bool was_an_axis = std::ranges::any_of(before.axes, [&](const AxisLayout& old) {
        return old.size() == 1 && old[0].size == extent.size && old[0].fill == extent.fill;
      });
      if (!was_an_axis && !IsAnyOf(extent.fill, {Fill::kZero, Fill::kFinite}))
        extent.fill = Fill::kUnknown;
    }
  }
}

}  // namespace

Dim SizeOf(const AxisLayout& axis) {
  Dim size = 1;
  for (const Extent& extent : axis) size = size * extent.size;
  return size;
}

bool HasFill(const AxisLayout& axis, std::initializer_list<Fill> any_of) {
  return std::ranges::all_of(axis, [&](const Extent& extent) {
    return !extent.is_free() || IsAnyOf(extent.fill, any_of);
  });
}

AxisLayout WithFill(AxisLayout axis, Fill fill) {
  for (Extent& extent : axis) extent.fill = fill;
  return axis;
}

std::vector<AxisLayout> Padded::AxesKeeping(std::initializer_list<Fill> kept) const {
  std::vector<AxisLayout> copy = axes;
  for (AxisLayout& axis : copy) {
    for (Extent& extent : axis) {
      if (!IsAnyOf(extent.fill, kept)) extent.fill = Fill::kUnknown;
    }
  }
  return copy;
}

PaddingBuilder::PaddingBuilder(Graph& graph, const SizeBox& box)
    : Builder(graph),
      box_(box),
      sizes_(graph.AddInput({DType::kI64, {kMostSizesInRun}}, "sizes")) {}

Shape PaddingBuilder::FinishSizes() {
  if (sizes_in_run_.empty()) sizes_in_run_.emplace_back(0);
  sizes_->type.shape = {std::ssize(sizes_in_run_)};
  return sizes_in_run_;
}

Dim PaddingBuilder::Simplify(const Dim& dim) {
  if (dim.is_constant()) return dim;
  const auto [known, is_new] = simplified_.try_emplace(dim.ToString());
  if (is_new) known->second = box_.Simplify(dim);
  return known->second;
}

bool PaddingBuilder::IsOnDevice(const Dim& dim) const {
  std::set<std::string> names;
  if (!counts_.empty()) dim.CollectSymbols(names);
  return std::ranges::any_of(names,
                             [&](const std::string& name) { return counts_.contains(name); });
}

Expr PaddingBuilder::SizeFromHost(const Dim& dim) {
  if (std::ssize(sizes_in_run_) == kMostSizesInRun)
    throw Unsupported("it computes with more than ", kMostSizesInRun, " free sizes");
  sizes_in_run_.push_back(dim);
  return Reshape(Slice(Wrap(sizes_), 0, std::ssize(sizes_in_run_) - 1, 1), {});
}

Expr PaddingBuilder::ComputeSize(const Dim& dim) {
  const auto compute = [&](const Dim::Factor& factor) {
    if (factor.kind == Dim::Factor::Kind::kSymbol) {
      const auto count = counts_.find(factor.text);
      return count != counts_.end() ? Wrap(count->second) : SizeInRun(Dim::Symbol(factor.text));
    }
    const Expr a = SizeInRun(factor.operands[0]);
    const Expr b = SizeInRun(factor.operands[1]);
    // The division truncates, and Mod has the sign of the divisor.
    return factor.kind == Dim::Factor::Kind::kMin ? Apply(Op::kMin, a, b)
                                                  : (a - Apply(Op::kMod, a, b)) / b;
  };
  Expr sum = Size(dim.offset());
  for (const auto& [factors, coefficient] : dim.terms()) {
    Expr term = Size(coefficient);
    for (const Dim::Factor& factor : factors) term = term * compute(factor);
    sum = sum + term;
  }
  return sum;
}

Expr PaddingBuilder::SizeInRun(const Dim& dim) {
  if (dim.is_constant()) return Size(dim);
  Value*& scalar = scalars_[dim.ToString()];
  if (scalar == nullptr) scalar = IsOnDevice(dim) ? ComputeSize(dim) : SizeFromHost(dim);
  return Wrap(scalar);
}

Expr PaddingBuilder::IsValid(const Padded& x, int64_t axis) {
  const AxisLayout& layout = x.axes[axis];
  Shape sizes;
  Shape capacities;
  for (const Extent& extent : layout) {
    sizes.push_back(extent.size);
    capacities.emplace_back(Capacity(extent.size));
  }
  Value*& mask = masks_[ToString(sizes)];
  if (mask == nullptr) {
    const int rank = static_cast<int>(layout.size());
    for (int i = 0; i < rank; ++i) {
      if (!layout[i].is_free()) continue;
      const Expr own = AsAxis(Apply(Op::kLess, Positions(sizes[i]), SizeInRun(sizes[i])), i, rank);
      mask = mask == nullptr ? own : Apply(Op::kAnd, Wrap(mask), own);
    }
    mask = Reshape(Expand(Wrap(mask), capacities), {Product(capacities)});
  }
  return AsAxis(Wrap(mask), axis, x.rank());
}

Expr PaddingBuilder::StoredIndex(Expr index, const AxisLayout& axis) {
  std::optional<Expr> stored;
  int64_t stride = 1;
  const auto add = [&](Expr digit) {
    if (stride != 1) digit = digit * Size(stride);
    stored = stored ? *stored + digit : digit;
  };
  for (const Extent& extent : axis | std::views::drop(1) | std::views::reverse) {
    Expr size = SizeInRun(extent.size);
    if (MayBeZero(extent.size)) size = Apply(Op::kMax, size, 1);
    const Expr outer = index / size;
    add(index - outer * size);
    index = outer;
    stride *= Capacity(extent.size);
  }
  add(index);
  return *stored;
}

Padded PaddingBuilder::Masked(Padded x, const Ints& axes, Expr fill, Fill kind) {
  std::optional<Expr> is_valid;
  for (const int64_t axis : axes) {
    if (!IsFree(x.axes[axis])) continue;
    const Expr own = IsValid(x, axis);
    is_valid = is_valid ? Apply(Op::kAnd, *is_valid, own) : own;
  }
  if (!is_valid) return x;
  x.value = Where(*is_valid, Wrap(x.value), fill);
  x.axes = kind == Fill::kZero ? x.AxesKeeping({Fill::kZero, Fill::kFinite}) : x.AxesKeeping({});
  for (const int64_t axis : axes) x.axes[axis] = WithFill(x.axes[axis], kind);
  return x;
}

Padded PaddingBuilder::Zeroed(const Padded& x, Ints axes) {
  std::erase_if(axes, [&](int64_t axis) { return HasFill(x.axes[axis], {Fill::kZero}); });
  return axes.empty() ? x : Masked(x, axes, Wrap(x.value).Literal(0), Fill::kZero);
}

Padded PaddingBuilder::Densified(Padded x, int64_t axis) {
  if (x.axes[axis].size() == 1) return x;
  const Dim size = SizeOf(x.axes[axis]);
  const Expr index = Apply(Op::kMin, Positions(size), SizeInRun(size - 1));
  x.value = TakeAlong(Wrap(x.value), axis, StoredIndex(index, x.axes[axis]));
  x.axes[axis] = {{size}};
  return x;
}

AxisLayout PaddingBuilder::Align(const std::vector<AxisOf>& axes, const Dim& size) {
  const auto layout = [](const AxisOf& one) -> AxisLayout& { return one.padded->axes[one.axis]; };
  const bool are_alike = std::ranges::all_of(axes, [&](const AxisOf& one) {
    return std::ranges::equal(layout(one), layout(axes[0]), {}, &Extent::size, &Extent::size);
  });
  if (!axes.empty() && are_alike && layout(axes[0]).size() > 1)
    return WithFill(layout(axes[0]), Fill::kUnknown);
  for (const auto& [padded, axis] : axes) *padded = Densified(*padded, axis);
  return {{size}};
}

Padded PaddingBuilder::Reshaped(const Padded& x, const Shape& shape) {
  Shape capacities;
  std::vector<AxisLayout> dense;
  for (const Dim& dim : shape) {
    capacities.emplace_back(Capacity(dim));
    dense.push_back({{dim}});
  }
  if (Product(capacities) == 0) return {Reshape(Wrap(x.value), capacities), dense};
  const AxisLayout flat = Flattened(x);
  if (std::optional<std::vector<AxisLayout>> axes = Regrouped(flat, shape)) {
    ForgetSplitRows(x, *axes);
    return {Reshape(Wrap(x.value), capacities), std::move(*axes)};
  }
  // Each element of the result looks up the one with its row-major index.
  Expr index = Size(0);
  const int rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < rank; ++axis)
    index = index * SizeInRun(shape[axis]) + AsAxis(Positions(shape[axis]), axis, rank);
  index = Apply(Op::kMin, Expand(index, capacities), SizeInRun(SizeOf(flat) - 1));
  return {TakeAlong(Reshape(Wrap(x.value), {Product(capacities)}), 0, StoredIndex(index, flat)),
          dense};
}

Expr AsAxis(Expr vector, int64_t axis, int rank) {
  Shape shape(rank - axis, 1);
  shape[0] = vector.dim(0);
  return Reshape(vector, shape);
}

Expr PaddingBuilder::TakeAlong(Expr x, int64_t axis, Expr indices) {
  // A count may be 0, and its guards are checked only after the run.
  if (std::ranges::any_of(std::views::keys(box_.high), IsCount))
    indices = Clamped(indices, Size(x.dim(axis) - 1));
  return Emit(Op::kTake, {x, indices}, attr::Take{.axis = axis, .in_range = true});
}

Expr Clamped(Expr index, Expr last) { return Apply(Op::kMin, Apply(Op::kMax, index, 0), last); }

}  // namespace opf
