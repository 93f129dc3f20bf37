// Resize works on one axis at a time. Its positions and weights are computed in fp64 while
// importing. They become index arithmetic where that gives the same, and else small tables.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/lowerings/families.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

struct ResizedAxis {
  int64_t axis;
  Dim from, to;
  std::optional<double> scale;  // Absent when it is exactly `to / from`.
  double roi_start = 0;
  double roi_end = 1;

  bool Crops() const { return roi_start != 0 || roi_end != 1; }
  bool KeepsExtent() const { return from == to && !Crops(); }
  double Scale() const {
    return scale ? *scale
                 : static_cast<double>(to.constant()) / static_cast<double>(from.constant());
  }
};

bool IsLegacy(OnnxOp& op) { return op.opset() < 11; }

std::string CoordinateMode(OnnxOp& op) {
  if (IsLegacy(op)) return "asymmetric";
  return op.Choice("coordinate_transformation_mode",
                   {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                    "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
}

Dim ScaledSize(const Dim& size, double scale) {
  if (std::isnan(scale) || scale <= 0 || scale >= 0x1p31) {
    throw InvalidInput("its scale ", scale, " is out of range");
  }
  if (scale == std::floor(scale)) return size * static_cast<int64_t>(scale);
  // In fp32, like the scale itself, so that 0.7 of 10 is 7.
  const double scaled = RoundTo(DType::kF32, static_cast<double>(size.constant()) * scale);
  return Tensor::Scalar(DType::kF64, scaled).At<int64_t>(0);
}

void KeepAspectRatio(std::vector<ResizedAxis>& axes, bool not_larger) {
  const auto [least, most] = std::ranges::minmax(axes, {}, &ResizedAxis::Scale);
  const double scale = RoundTo(DType::kF32, (not_larger ? least : most).Scale());
  for (ResizedAxis& axis : axes) {
    axis.scale = scale;
    axis.to = std::llround(RoundTo(DType::kF32, scale * static_cast<double>(axis.from.constant())));
  }
}

std::vector<double> ReadScales(OnnxOp& op) {
  const int index = IsLegacy(op) ? 1 : 2;
  if (!op.has_input(index)) return op.FloatList("scales");
  return Product(op.input(index).shape()) == 0 ? std::vector<double>{} : op.InputFloats(index);
}

void ReadRegion(OnnxOp& op, std::vector<ResizedAxis>& axes) {
  op.input(1, {2 * std::ssize(axes)});
  const std::vector<double> roi = op.InputFloats(1);
  for (size_t i = 0; i < axes.size(); ++i) {
    axes[i].roi_start = roi[i];
    axes[i].roi_end = roi[axes.size() + i];
  }
}

std::vector<ResizedAxis> ReadAxes(OnnxOp& op) {
  const Expr x = op.input();
  const Ints named = op.IntList("axes", Range(0, x.rank()));
  const std::vector<double> scales = ReadScales(op);
  const Shape sizes = op.has_input(3) ? op.InputDims(3) : Shape{};
  if (scales.empty() == sizes.empty() || scales.size() + sizes.size() != named.size()) {
    throw InvalidInput("it needs either scales or sizes, one for each of ", named.size(), " axes");
  }
  std::vector<ResizedAxis> axes;
  for (size_t i = 0; i < named.size(); ++i) {
    const Dim& from = x.dim(named[i]);
    if (std::ranges::count(axes, x.Axis(named[i]), &ResizedAxis::axis) > 0) {
      throw InvalidInput("its axes ", ToString(named), " repeat");
    }
    axes.push_back(
        {x.Axis(named[i]), from, sizes.empty() ? ScaledSize(from, scales[i]) : sizes[i]});
    if (sizes.empty()) axes.back().scale = scales[i];
  }
  const std::string policy =
      op.Choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (!sizes.empty() && policy != "stretch") KeepAspectRatio(axes, policy == "not_larger");
  if (CoordinateMode(op) == "tf_crop_and_resize") ReadRegion(op, axes);
  return axes;
}

Expr AsReal(Builder& builder, const Dim& size) { return Cast(builder.Size(size), DType::kF64); }

Expr RoundedToFp32(Expr x) { return Cast(Cast(x, DType::kF32), DType::kF64); }

// For each position of the result, where it lies in the input.
//
// Where the position picks an element, each step rounds to fp32, as in PyTorch and ONNX Runtime.
// A scale of 0.2 is stored as a little more than that, and only rounding makes 1 / 0.2 five again.
// Casts do it, because a rewrite may change how an fp32 division rounds.
Expr SourcePositions(OnnxOp& op, const ResizedAxis& axis, bool picks) {
  const std::string mode = CoordinateMode(op);
  const auto rounded = [&](Expr x) { return picks ? RoundedToFp32(x) : x; };
  const Expr positions = Cast(op.builder().Iota({axis.to}), DType::kF64);
  const Expr from = AsReal(op.builder(), axis.from);
  const Expr to = AsReal(op.builder(), axis.to);
  if (mode == "align_corners" || mode == "tf_crop_and_resize") {
    if (axis.to == 1) {
      const double middle = mode == "align_corners" ? 0 : (axis.roi_start + axis.roi_end) / 2;
      return Expand(rounded((from - 1) * middle), {1});
    }
    const Expr steps = rounded(positions * rounded(from.Literal(axis.roi_end - axis.roi_start)));
    return rounded(rounded(rounded(steps * (from - 1)) / (to - 1)) +
                   rounded((from - 1) * axis.roi_start));
  }
  if (mode == "pytorch_half_pixel" && axis.to == 1) return Expand(from.Literal(0), {1});
  const Expr scale = rounded(axis.scale ? from.Literal(*axis.scale) : to / from);
  if (mode == "asymmetric") return rounded(positions / scale);
  const Expr centers = (positions + 0.5) / scale;
  if (mode == "tf_half_pixel_for_nn") return rounded(centers);
  if (mode != "half_pixel_symmetric") return rounded(centers) - 0.5;
  const Expr covered = rounded(to / rounded(from * scale));
  return rounded(rounded(from * 0.5 * (-covered + 1)) + centers - 0.5);
}

Expr NearestPositions(OnnxOp& op, const ResizedAxis& axis, Expr sources) {
  const std::string mode =
      op.Choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  if (IsLegacy(op)) return Apply(axis.Scale() < 1 ? Op::kCeil : Op::kFloor, sources);
  if (mode == "round_prefer_floor") return Apply(Op::kCeil, sources - 0.5);
  if (mode == "round_prefer_ceil") return Apply(Op::kFloor, sources + 0.5);
  return Apply(mode == "floor" ? Op::kFloor : Op::kCeil, sources);
}

// `table` as a constant, unless its size is symbolic.
Expr Tabulated(Expr table) {
  constexpr size_t kMostNodes = 512;
  constexpr int64_t kMostElements = int64_t{1} << 24;
  const std::optional<Tensor> known = EvaluateIfConstant(table, kMostNodes, kMostElements);
  return known ? table.builder().Constant(*known) : table;
}

// Nearly every nearest Resize reads position (a * i + b) / c, with a / c the ratio of its sizes.
Expr AsFormula(Expr table, const ResizedAxis& axis) {
  if (table->constant() == nullptr || !axis.from.is_constant() || axis.to == 0) return table;
  const Ints positions = table->constant()->ToVector<int64_t>();
  const int64_t common = std::gcd(axis.from.constant(), axis.to.constant());
  const int64_t a = axis.from.constant() / common;
  const int64_t c = axis.to.constant() / common;
  int64_t least = 0;
  int64_t most = INT64_MAX;
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    least = std::max(least, positions[i] * c - a * i);
    most = std::min(most, positions[i] * c - a * i + c - 1);
  }
  if (least > most) return table;
  Builder& builder = table.builder();
  return (builder.Iota({axis.to}) * builder.Size(a) + builder.Size(least)) / builder.Size(c);
}

Expr Interpolate(OnnxOp& op, Expr x, const ResizedAxis& axis, Expr sources, bool cubic) {
  // Antialiasing stretches the filter over all the input that one result stands for.
  const double shrink = op.Flag("antialias") && axis.to != 0 ? std::min(axis.Scale(), 1.0) : 1;
  const double reach = std::ceil((cubic ? 2 : 1) / shrink);
  const Expr column = Unsqueeze(sources, {1});
  const Expr offsets = Cast(op.builder().Iota({std::llround(2 * reach)}), DType::kF64);
  const Expr taps = Apply(Op::kFloor, column) + (offsets - (reach - 1));
  const Expr distances = (taps - column) * shrink;
  Expr weights =
      cubic ? CubicWeights(distances, op.Float("cubic_coeff_a", -0.75F)) : LinearWeights(distances);
  if (op.Flag("exclude_outside")) {
    weights = Where(IsWithin(taps, axis.from), weights, weights.Literal(0));
  }
  weights = Convert(weights / Sum(weights, {1}), x.dtype());
  weights = Tabulated(weights);
  const Expr positions = Tabulated(ClampedIndex(taps, axis.from));
  constexpr int64_t kMostSeparateTaps = 4;
  const int64_t count = offsets.dim(0).constant();
  if (count > kMostSeparateTaps) {
    const Shape spaced = Join(weights.shape(), Shape(x.rank() - axis.axis - 1, 1));
    const Expr terms = Take(x, {positions}, axis.axis) * Reshape(weights, spaced);
    return Squeeze(Sum(terms, {axis.axis + 1}), {axis.axis + 1});
  }
  // With no new axis, the image can keep its channels last.
  const auto term = [&](int64_t tap) {
    return Take(x, {Tabulated(Select(positions, 1, tap))}, axis.axis) *
           Tabulated(AlongAxis(Select(weights, 1, tap), axis.axis, x.rank()));
  };
  Expr sum = term(0);
  for (int64_t tap = 1; tap < count; ++tap) sum = sum + term(tap);
  return sum;
}

Expr Resize(OnnxOp& op) {
  const std::string mode = op.Choice("mode", {"nearest", "linear", "cubic"});
  const DType dtype = op.input().dtype();
  const std::vector<ResizedAxis> axes = ReadAxes(op);
  // Scales too near 1 to change a size copy the input, as in PyTorch and ONNX Runtime.
  if (std::ranges::all_of(axes, &ResizedAxis::KeepsExtent)) return op.input();
  const bool rounds = mode != "nearest" && !IsFloat(dtype);
  Expr x = Cast(op.input(), rounds ? DType::kF64 : dtype);
  std::optional<Expr> inside;
  for (const ResizedAxis& axis : axes) {
    // When they antialias, both decide that for each axis.
    if (axis.KeepsExtent() && (axis.scale.value_or(1) == 1 || op.Flag("antialias"))) continue;
    const Expr sources = SourcePositions(op, axis, mode == "nearest" || axis.Crops());
    if (mode == "nearest") {
      const Expr table = Tabulated(ClampedIndex(NearestPositions(op, axis, sources), axis.from));
      x = Take(x, {AsFormula(table, axis)}, axis.axis);
    } else {
      x = Interpolate(op, x, axis, sources, mode == "cubic");
    }
    if (!axis.Crops()) continue;
    const Expr within = AlongAxis(Tabulated(IsWithin(sources, axis.from)), axis.axis, x.rank());
    inside = inside ? Apply(Op::kAnd, *inside, within) : within;
  }
  if (inside) x = Where(*inside, x, x.Literal(op.Float("extrapolation_value", 0)));
  return rounds ? Saturate(Apply(Op::kRound, x), dtype) : x;
}

}  // namespace

Expr LinearWeights(Expr distances) { return Apply(Op::kRelu, -Apply(Op::kAbs, distances) + 1); }

Expr CubicWeights(Expr distances, double a) {
  const Expr d = Apply(Op::kMin, Apply(Op::kAbs, distances), 2);
  return Where(Apply(Op::kLessOrEqual, d, 1), (d * (a + 2) - (a + 3)) * d * d + 1,
               (d - 1) * (d - 2) * (d - 2) * a);
}

Expr IsWithin(Expr positions, const Dim& size) {
  const Expr last = Cast(positions.builder().Size(size - 1), positions.dtype());
  return Apply(Op::kAnd, Apply(Op::kGreaterOrEqual, positions, 0),
               Apply(Op::kLessOrEqual, positions, last));
}

Expr ClampedIndex(Expr positions, const Dim& size) {
  return Apply(Op::kMin, Apply(Op::kMax, Cast(positions, DType::kI64), 0),
               positions.builder().Size(size - 1));
}

void AddResize(LoweringTable& table) {
  table.Add("Resize", Form::kWidened, Resize);
  table.Add("Upsample", Form::kWidened, Resize);
}

}  // namespace opf
