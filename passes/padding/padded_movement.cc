#include "passes/padding/padded_movement.h"

#include <algorithm>

#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

std::vector<AxisLayout> MovedAxes(const Padded& x) {
  return x.AxesKeeping({Fill::kZero, Fill::kFinite});
}

Expr PadAlong(Expr x, int64_t axis, int64_t before, int64_t total, Expr fill) {
  Shape leading(x.rank(), 0);
  Shape trailing = leading;
  leading[axis] = before;
  trailing[axis] = total - before - x.dim(axis);
  return Pad(x, leading, trailing, fill);
}

// `index` broadcasts to `axes`.
Value* ZeroedWithin(PaddingBuilder& builder, Expr index, const std::vector<AxisLayout>& axes) {
  const Padded x{index, Padded{.axes = axes}.AxesKeeping({})};
  return builder.Zeroed(x, Range(0, x.rank())).value;
}

// A dense part of an axis of `total`, from `offset` on.
struct Placed {
  Expr elements;
  Expr is_inside;
};

Placed Place(PaddingBuilder& builder, const Padded& part, int64_t axis, const Dim& offset,
             const Dim& total) {
  const Expr x = builder.Wrap(part.value);
  const Expr position = builder.Positions(total);
  const Expr first = builder.SizeInRun(offset);
  const auto along = [&](Expr vector) { return AsAxis(vector, axis, x.rank()); };
  if (SizeOf(part.axes[axis]) == 1) return {x, along(Apply(Op::kEqual, position, first))};
  const Expr end = builder.SizeInRun(offset + SizeOf(part.axes[axis]));
  return {builder.TakeAlong(x, axis, Clamped(position - first, builder.Size(x.dim(axis) - 1))),
          along(Apply(Op::kAnd, Apply(Op::kLessOrEqual, first, position),
                      Apply(Op::kLess, position, end)))};
}

// Where each part starts is known, so only the last has padding.
Padded ConcatAtFixedOffsets(PaddingBuilder& builder, const std::vector<Padded>& parts, int64_t axis,
                            std::vector<AxisLayout> axes) {
  std::vector<Expr> values;
  values.reserve(parts.size());
  for (const Padded& part : parts) values.push_back(builder.Wrap(part.value));
  for (int i = 0; i < std::ssize(axes); ++i) {
    const auto has = [&](std::initializer_list<Fill> fills) {
      return std::ranges::all_of(parts,
                                 [&](const Padded& part) { return HasFill(part.axes[i], fills); });
    };
    if (has({Fill::kZero, Fill::kFinite}))
      axes[i] = WithFill(axes[i], has({Fill::kZero}) ? Fill::kZero : Fill::kFinite);
  }
  return {Concat(values, axis), std::move(axes)};
}

// Later parts overwrite the first's padding, and leave the rest of it as it is. So a cache can be
// updated in place.
Padded ConcatAtFreeOffsets(PaddingBuilder& builder, const std::vector<Padded>& parts, int64_t axis,
                           std::vector<AxisLayout> axes, Value* grown) {
  const Dim total = SizeOf(axes[axis]);
  const Expr first = builder.Wrap(parts[0].value);
  Padded joined{grown != nullptr
                    ? grown
                    : PadAlong(first, axis, 0, builder.Capacity(total), first.Literal(0)),
                std::move(axes)};
  Ints kept_zero;
  for (int i = 0; i < joined.rank(); ++i) {
    if (!IsFree(joined.axes[i]) || (grown == nullptr && !HasFill(parts[0].axes[i], {Fill::kZero})))
      continue;
    joined.axes[i] = WithFill(joined.axes[i], Fill::kZero);
    if (i != axis) kept_zero.push_back(i);
  }
  Dim offset = SizeOf(parts[0].axes[axis]);
  for (const Padded& part : std::span(parts).subspan(1)) {
    const auto [elements, is_inside] =
        Place(builder, builder.Zeroed(part, kept_zero), axis, offset, total);
    joined.value = Where(is_inside, elements, builder.Wrap(joined.value));
    offset = offset + SizeOf(part.axes[axis]);
  }
  return joined;
}

// The parts are joined with their padding, and each position then skips the padding before it.
Padded ConcatThroughGaps(PaddingBuilder& builder, const std::vector<Padded>& parts, int64_t axis,
                         std::vector<AxisLayout> axes) {
  std::vector<Expr> values;
  std::vector<Expr> each_size;
  Shape capacities;
  for (const Padded& part : parts) {
    values.push_back(builder.Wrap(part.value));
    each_size.push_back(Reshape(builder.SizeInRun(SizeOf(part.axes[axis])), {1}));
    capacities.push_back(values.back().dim(axis));
  }
  const int64_t count = std::ssize(parts);
  const Expr sizes = Concat(each_size, 0);
  const auto sum_where = [&](Expr condition, Expr terms) {
    return Reshape(Reduce(Op::kReduceSum, Where(condition, terms, builder.Size(0)), {1}),
                   {condition.dim(0)});
  };
  const Expr ends =
      sum_where(Apply(Op::kLessOrEqual, builder.Iota({count}), builder.Iota({count, 1})), sizes);
  const Expr position = builder.Positions(SizeOf(axes[axis]));
  const Expr skipped = sum_where(Apply(Op::kLessOrEqual, ends, AsAxis(position, 0, 2)),
                                 builder.Dims(capacities, {count}) - sizes);
  const Expr joined = Concat(values, axis);
  const Expr index = Clamped(position + skipped, builder.Size(joined.dim(axis) - 1));
  return {builder.TakeAlong(joined, axis, index), std::move(axes)};
}

}  // namespace

Shape Capacities(const PaddingBuilder& builder, const Shape& shape) {
  Shape capacities;
  capacities.reserve(shape.size());
  for (const Dim& dim : shape) capacities.emplace_back(builder.Capacity(dim));
  return capacities;
}

std::vector<AxisLayout> AlignBroadcast(PaddingBuilder& builder, std::span<Padded> operands,
                                       const Shape& shape, int unshared) {
  std::vector<AxisLayout> axes;
  for (int64_t axis = 0; axis < std::ssize(shape) - unshared; ++axis) {
    std::vector<AxisOf> sharing;
    for (Padded& operand : operands) {
      const int64_t own = axis - std::ssize(shape) + operand.rank();
      if (own >= 0 && IsFree(operand.axes[own])) sharing.push_back({&operand, own});
    }
    axes.push_back(builder.Align(sharing, shape[axis]));
  }
  return axes;
}

Padded PadIota(PaddingBuilder& builder, const Shape& shape) {
  Padded iota{builder.Iota(Capacities(builder, shape))};
  for (const Dim& dim : shape) iota.axes.push_back({{dim}});
  if (shape.empty() || std::all_of(shape.begin() + 1, shape.end(), std::mem_fn(&Dim::is_constant)))
    return iota;
  Expr index = builder.Size(0);
  for (int axis = 0; axis < iota.rank(); ++axis) {
    index = index * builder.SizeInRun(shape[axis]) +
            AsAxis(builder.Positions(shape[axis]), axis, iota.rank());
  }
  iota.value = index;
  return iota;
}

Padded PadTranspose(PaddingBuilder& builder, const Node& node, const Padded& x) {
  Padded moved{Transpose(builder.Wrap(x.value), node.transpose().order)};
  for (const int64_t axis : node.transpose().order) moved.axes.push_back(x.axes[axis]);
  return moved;
}

Padded PadExpand(PaddingBuilder& builder, const Padded& x, const Shape& shape) {
  Padded expanded{Expand(builder.Wrap(x.value), Capacities(builder, shape))};
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const int64_t own = axis - std::ssize(shape) + x.rank();
    expanded.axes.push_back(own >= 0 && IsFree(x.axes[own]) ? x.axes[own]
                                                            : AxisLayout{{shape[axis]}});
  }
  return expanded;
}

Padded PadSlice(PaddingBuilder& builder, const Node& node, Padded x, const Shape& shape) {
  x.axes = MovedAxes(x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim start = builder.Simplify(node.slice().starts[axis]);
    const int64_t step = node.slice().steps[axis];
    if (start == 0 && step == 1 && shape[axis] == SizeOf(x.axes[axis])) continue;
    x = builder.Densified(x, axis);
    const Expr whole = builder.Wrap(x.value);
    if (start.is_constant() || shape[axis] == 0) {
      x.value = Slice(whole, axis, builder.Capacity(start), builder.Capacity(shape[axis]), step);
    } else {
      const Expr index =
          builder.Positions(shape[axis]) * builder.Size(step) + builder.SizeInRun(start);
      x.value = builder.TakeAlong(whole, axis, Clamped(index, builder.Size(whole.dim(axis) - 1)));
    }
    x.axes[axis] = {{shape[axis]}};
  }
  return x;
}

Padded PadWindow(PaddingBuilder& builder, const Node& node, Padded x, const Shape& shape) {
  x.axes = MovedAxes(x);
  for (const int64_t axis : node.window().axes) {
    x = builder.Densified(x, axis);
    x.axes[axis] = {{shape[axis]}};
  }
  while (x.rank() < std::ssize(shape)) x.axes.push_back({{shape[x.rank()]}});
  x.value = builder.Emit(Op::kWindow, {x.value}, node.attributes,
                         {x.value->dtype(), Capacities(builder, shape)});
  return x;
}

Padded PadPad(PaddingBuilder& builder, const Node& node, Padded x, Expr fill, const Shape& shape) {
  const bool is_zero = pattern::Exactly(0)(fill) && !std::signbit(fill->constant()->At<double>(0));
  Shape before;
  Ints trailed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    before.push_back(builder.Simplify(node.pad().before[axis]));
    const Dim size = SizeOf(x.axes[axis]);
    if (shape[axis] == size) continue;
    x = builder.Densified(x, axis);
    if (!before[axis].is_constant()) {
      const auto [elements, is_inside] = Place(builder, x, axis, before[axis], shape[axis]);
      x = {Where(is_inside, elements, fill), x.AxesKeeping({})};
      x.axes[axis] = {{shape[axis]}};
      before[axis] = 0;
    } else if (shape[axis] != size + before[axis]) {
      trailed.push_back(axis);
    }
  }
  x = is_zero ? builder.Zeroed(x, trailed) : builder.Masked(x, trailed, fill, Fill::kUnknown);
  Shape after = Capacities(builder, shape);
  Padded padded{.axes = x.AxesKeeping({})};
  for (int axis = 0; axis < x.rank(); ++axis) {
    before[axis] = builder.Capacity(before[axis]);
    after[axis] = after[axis] - before[axis] - x.value->shape()[axis];
    if (x.axes[axis].size() == 1) padded.axes[axis] = {{shape[axis]}};
  }
  padded.value = Pad(builder.Wrap(x.value), before, after, fill);
  return padded;
}

Padded PadConcat(PaddingBuilder& builder, const Node& node, std::vector<Padded> parts,
                 const Shape& shape, Value* grown) {
  const int64_t axis = node.concat().axis;
  if (shape[axis] == 0) return parts[0];
  std::erase_if(parts, [&](const Padded& part) { return SizeOf(part.axes[axis]) == 0; });
  if (parts.size() == 1) return parts[0];
  std::vector<AxisLayout> axes;
  for (int i = 0; i < std::ssize(shape); ++i) {
    std::vector<AxisOf> sharing;
    for (Padded& part : parts) {
      if (i == axis) part = builder.Densified(part, axis);
      sharing.push_back({&part, i});
    }
    axes.push_back(builder.Align(sharing, shape[i]));
  }
  const auto is_free = [&](const Padded& part) { return IsFree(part.axes[axis]); };
  // Each part at a free offset costs every element a load.
  constexpr size_t kMostPlacedParts = 4;
  if (std::none_of(parts.begin(), parts.end() - 1, is_free))
    return ConcatAtFixedOffsets(builder, parts, axis, std::move(axes));
  return parts.size() > kMostPlacedParts && grown == nullptr
             ? ConcatThroughGaps(builder, parts, axis, std::move(axes))
             : ConcatAtFreeOffsets(builder, parts, axis, std::move(axes), grown);
}

Padded PadTake(PaddingBuilder& builder, const Node& node, std::vector<Padded> operands,
               const Shape& shape) {
  const Padded& data = operands[0];
  const std::span<Padded> indices = std::span(operands).subspan(1);
  const int64_t first = node.take().axis;
  const int64_t whole_axes = data.rank() - first - std::ssize(indices);
  Padded taken{
      .axes = AlignBroadcast(builder, indices, {shape.begin() + first, shape.end() - whole_axes})};
  std::vector<Value*> stored = {data.value};
  for (size_t i = 0; i < indices.size(); ++i) {
    Expr index = builder.Wrap(builder.Zeroed(indices[i], Range(0, indices[i].rank())).value);
    if (IsFree(data.axes[first + i])) {
      // An index beyond the size must stay an error, though the capacity has room for it.
      const Expr size = builder.SizeInRun(SizeOf(data.axes[first + i]));
      index = Where(Apply(Op::kLess, index, 0), index + size, index);
      const Expr fits =
          Apply(Op::kAnd, Apply(Op::kGreaterOrEqual, index, 0), Apply(Op::kLess, index, size));
      index = Where(fits, builder.StoredIndex(index, data.axes[first + i]),
                    builder.Size(data.value->shape()[first + i]));
      // In an empty axis, the padding's index 0 would be an error too.
      if (builder.MayBeZero(SizeOf(data.axes[first + i])))
        index = builder.Wrap(ZeroedWithin(builder, index, taken.axes));
    }
    stored.push_back(index);
  }
  const std::vector<AxisLayout> moved = MovedAxes(data);
  taken.axes.insert(taken.axes.end(), moved.end() - whole_axes, moved.end());
  taken.axes.insert(taken.axes.begin(), moved.begin(), moved.begin() + first);
  taken.value = builder.Emit(Op::kTake, std::move(stored), node.attributes);
  return taken;
}

}  // namespace opf
