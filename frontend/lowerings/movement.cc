#include <algorithm>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

Expr ReshapeOp(OnnxOp& op) {
  const Expr x = op.input();
  Shape shape = op.InputDims(1);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && !op.Flag("allowzero")) shape[axis] = x.dim(static_cast<int64_t>(axis));
  }
  if (const auto free = std::ranges::find(shape, Dim(-1)); free != shape.end()) {
    *free = 1;
    const Dim rest = Product(shape);
    if (rest == 0) throw InvalidInput("its target shape has both 0 and -1");
    *free = FloorDiv(Product(x.shape()), rest);
  }
  return Reshape(x, shape);
}

Expr Flatten(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t given = op.Int("axis", 1);
  const int64_t axis = given == x.rank() ? given : x.Axis(given);
  const std::span<const Dim> dims = x.shape();
  return Reshape(x, {Product(dims.first(axis)), Product(dims.subspan(axis))});
}

Expr SqueezeOp(OnnxOp& op) {
  const Expr x = op.input();
  Ints axes = op.IntListOrInput("axes", 1);
  if (axes.empty()) {
    axes = Range(0, x.rank());
    std::erase_if(axes, [&](int64_t axis) { return x.dim(axis).constant() != 1; });
  }
  return Squeeze(x, axes);
}

Expr TransposeOp(OnnxOp& op) {
  Ints reversed = Range(0, op.input().rank());
  std::ranges::reverse(reversed);
  return Transpose(op.input(), op.IntList("perm", reversed));
}

// A slice bound as an index from the front, within [low, size + high_from_size].
Dim ResolveBound(const Dim& bound, const Dim& size, int64_t low, int64_t high_from_size) {
  // Exporters write "to the end" as the largest 32-bit or 64-bit number.
  constexpr int64_t kFar = (int64_t{1} << 31) - 1;
  Dim high = size + high_from_size;
  if (bound.is_constant() && !size.is_constant() && bound.constant() >= kFar) return high;
  if (bound.is_constant() && !size.is_constant() && bound.constant() <= -kFar) return low;
  if (bound.IsNonNegative()) return Min(bound, high);
  return Min(Max(size + bound.constant(), low), high);
}

Expr SliceOp(OnnxOp& op) {
  Expr x = op.input();
  const bool in_inputs = op.has_input(1);
  const Shape starts = in_inputs ? op.InputDims(1) : ToShape(op.IntList("starts"));
  const Shape ends = in_inputs ? op.InputDims(2) : ToShape(op.IntList("ends"));
  Ints axes = op.IntListOrInput("axes", 3);
  if (axes.empty()) axes = Range(0, std::ssize(starts));
  const Ints steps = op.has_input(4) ? op.InputInts(4) : Ints(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    throw InvalidInput("its starts, ends, axes and steps differ in length");
  }
  for (size_t i = 0; i < starts.size(); ++i) {
    if (steps[i] == 0) throw InvalidInput("a step is 0");
    constexpr int64_t kLongestStep = int64_t{1} << 48;
    const int64_t step = std::clamp(steps[i], -kLongestStep, kLongestStep);
    const int64_t backward = step < 0 ? -1 : 0;
    const Dim size = x.dim(axes[i]);
    const Dim first = ResolveBound(starts[i], size, 0, backward);
    const Dim last = ResolveBound(ends[i], size, backward, backward);
    const Dim span = step < 0 ? first - last : last - first;
    x = Slice(x, axes[i], first, Max(FloorDiv(span + std::abs(step) - 1, std::abs(step)), 0), step);
  }
  return x;
}

Results Split(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t axis = op.Int("axis", 0);
  Shape sizes = op.has_input(1) ? op.InputDims(1) : ToShape(op.IntList("split"));
  if (sizes.empty()) {
    const int count = op.output_count();
    sizes.assign(count, FloorDiv(x.dim(axis) + (count - 1), count));
    sizes.back() = x.dim(axis) - sizes[0] * (count - 1);
  }
  Results parts;
  Dim first = 0;
  for (const Dim& size : sizes) {
    parts.push_back(Slice(x, axis, first, size));
    first = first + size;
  }
  const Dim left_over = x.dim(axis) - first;
  if (std::ssize(sizes) != op.output_count() || (left_over.is_constant() && left_over != 0)) {
    throw InvalidInput("the sizes ", ToString(sizes), " do not split ", x->type, " into ",
                       op.output_count(), " on axis ", axis);
  }
  return parts;
}

Expr Tile(OnnxOp& op) {
  const Expr x = op.input();
  const Shape repeats = op.InputDims(1);
  if (std::ssize(repeats) != x.rank())
    throw InvalidInput("it needs one repeat count for each axis");
  Shape spaced;
  Shape expanded;
  Shape result;
  for (int axis = 0; axis < x.rank(); ++axis) {
    spaced.insert(spaced.end(), {1, x.dim(axis)});
    expanded.insert(expanded.end(), {repeats[axis], x.dim(axis)});
    result.push_back(repeats[axis] * x.dim(axis));
  }
  return Reshape(Expand(Reshape(x, spaced), expanded), result);
}

// Both operators split an image into blocks, reorder the six axes and merge them again.
Expr DepthToSpace(OnnxOp& op) {
  const Expr x = op.InputOfRank(0, 4);
  const Dim block = op.Positive("blocksize");
  const Dim depth = DivideEvenly(x.dim(1), block * block, "channels");
  const bool depth_last = op.Choice("mode", {"DCR", "CRD"}) == "DCR";
  const Shape channels = depth_last ? Shape{block, block, depth} : Shape{depth, block, block};
  const Expr split = Reshape(x, Join(Join({x.dim(0)}, channels), DimsOf(x, 2)));
  return Reshape(Transpose(split, depth_last ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3}),
                 {x.dim(0), depth, x.dim(2) * block, x.dim(3) * block});
}

Expr SpaceToDepth(OnnxOp& op) {
  const Expr x = op.InputOfRank(0, 4);
  const Dim block = op.Positive("blocksize");
  const Dim height = DivideEvenly(x.dim(2), block, "rows");
  const Dim width = DivideEvenly(x.dim(3), block, "columns");
  const bool depth_last = op.Choice("mode", {"DCR", "CRD"}) == "DCR";
  const Expr split = Reshape(x, {x.dim(0), x.dim(1), height, block, width, block});
  return Reshape(Transpose(split, depth_last ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}),
                 {x.dim(0), x.dim(1) * block * block, height, width});
}

}  // namespace

Shape DimsOf(Expr x, int64_t first) { return DimsOf(x, first, x.rank()); }

Shape DimsOf(Expr x, int64_t first, int64_t last) {
  if (first < 0 || first > last || last > x.rank())
    throw InvalidInput(x->type, " has too few axes");
  return {x.shape().begin() + first, x.shape().begin() + last};
}

Shape Join(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Dim DivideEvenly(const Dim& whole, const Dim& parts, std::string_view what) {
  Dim size = FloorDiv(whole, parts);
  if (size.is_constant() && size * parts != whole) {
    throw InvalidInput(whole, " ", what, " do not divide by ", parts);
  }
  return size;
}

Expr Flip(Expr x, int64_t axis) { return Slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1); }

Expr Select(Expr x, int64_t axis, const Dim& index) {
  return Squeeze(Slice(x, axis, index, 1), {axis});
}

Expr Stack(std::vector<Expr> parts, int64_t axis) {
  for (Expr& part : parts) part = Unsqueeze(part, {axis});
  return Concat(parts, axis);
}

std::vector<Expr> Unstack(Expr x, int64_t axis) {
  std::vector<Expr> parts;
  for (const int64_t i : Range(0, x.dim(axis).constant())) parts.push_back(Select(x, axis, i));
  return parts;
}

Expr Unsqueeze(Expr x, const Ints& axes) {
  const int64_t rank = x.rank() + std::ssize(axes);
  Ints sorted;
  for (const int64_t axis : axes) sorted.push_back(axis < 0 ? axis + rank : axis);
  std::ranges::sort(sorted);
  Shape shape = x.shape();
  for (const int64_t axis : sorted) {
    if (axis < 0 || axis > std::ssize(shape) || std::ranges::count(sorted, axis) > 1) {
      throw InvalidInput("cannot add the axes ", ToString(axes), " to ", x->type);
    }
    shape.insert(shape.begin() + axis, 1);
  }
  return Reshape(x, shape);
}

Expr Squeeze(Expr x, const Ints& axes) {
  std::vector<bool> dropped(x.rank());
  for (const int64_t axis : axes) {
    if (x.dim(axis).constant() != 1)
      throw InvalidInput("axis ", axis, " of ", x->type, " is not 1");
    dropped[x.Axis(axis)] = true;
  }
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!dropped[axis]) shape.push_back(x.dim(axis));
  }
  return Reshape(x, shape);
}

Expr AlongAxis(Expr vector, int64_t axis, int rank) {
  if (axis >= rank) throw InvalidInput("its input needs at least ", axis + 1, " axes");
  Shape shape(rank - axis, 1);
  shape[0] = Product(vector.shape());
  return Reshape(vector, shape);
}

Expr Positions(Expr like, int64_t axis) {
  Shape shape(like.rank() - like.Axis(axis), 1);
  shape[0] = like.dim(axis);
  return like.builder().Iota(shape);
}

void AddMovement(LoweringTable& table) {
  table.Add("Reshape", Form::kPrimitive, ReshapeOp);
  table.Add("Flatten", Form::kPrimitive, Flatten);
  table.Add("Squeeze", Form::kPrimitive, SqueezeOp);
  table.Add("Unsqueeze", Form::kPrimitive,
            [](OnnxOp& op) { return Unsqueeze(op.input(), op.IntListOrInput("axes", 1)); });
  table.Add("Transpose", Form::kPrimitive, TransposeOp);
  table.Add("Expand", Form::kComposite, [](OnnxOp& op) {
    return Expand(op.input(), Broadcast(op.input().shape(), op.InputDims(1)));
  });
  table.Add("Concat", Form::kComposite,
            [](OnnxOp& op) { return Concat(op.inputs(), op.Int("axis")); });
  table.Add("Slice", Form::kComposite, SliceOp);
  table.Add("Split", Form::kComposite, Split);
  table.Add("Tile", Form::kComposite, Tile);
  table.Add("DepthToSpace", Form::kComposite, DepthToSpace);
  table.Add("SpaceToDepth", Form::kComposite, SpaceToDepth);
}

}  // namespace opf
