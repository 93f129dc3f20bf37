// Pooling a convolution's result in windows gives another convolution, whose taps are sums of the
// old ones. Summing a whole axis leaves only its borders, and the sums of what lies between.
#include <algorithm>
#include <map>
#include <numeric>

#include "passes/linear/pooled_layer.h"

namespace opf {
namespace {

struct ConvAxis {
  bool transposed;
  int64_t input, output, kernel, stride, dilation, pad;

  bool Meets(int64_t position, int64_t tap) const {
    const int64_t offset = tap * dilation - pad;
    if (transposed) return position * stride + offset >= 0 && position * stride + offset < output;
    return position >= offset && (position - offset) % stride == 0 &&
           (position - offset) / stride < output;
  }

  // `share` for each tap that meets the position, and 0 for the others.
  std::vector<double> TapsAt(int64_t position, double share) const {
    std::vector<double> row(kernel);
    for (int64_t tap = 0; tap < kernel; ++tap) row[tap] = Meets(position, tap) ? share : 0;
    return row;
  }
};

// Elements that follow each other in the input, or in the sums of its interior.
struct InputRun {
  bool is_interior;
  int64_t first, count;
};

struct PooledAxis {
  std::vector<std::vector<double>> taps;  // How much of each old tap goes into a new one.
  double divisor = 1;
  // Of windows.
  int64_t stride = 1, dilation = 1, pad = 0;
  // Of a whole axis. The interior meets the same taps every `period` positions.
  std::vector<InputRun> runs;
  int64_t interior = 0, periods = 0, period = 1;

  bool is_whole() const { return !runs.empty(); }
};

int64_t FloorQuotient(int64_t a, int64_t b) { return FloorDiv(a, b).constant(); }

std::optional<PooledAxis> SumAxis(const ConvAxis& conv) {
  const int64_t reach = (conv.kernel - 1) * conv.dilation - conv.pad;
  PooledAxis axis{.divisor = PowerOfTwoFrom(conv.output * conv.kernel),
                  .period = conv.transposed ? 1 : conv.stride};
  const int64_t first = conv.transposed ? CeilDiv(conv.pad, conv.stride) : reach - conv.stride + 1;
  const int64_t end = conv.transposed ? FloorQuotient(conv.output - 1 - reach, conv.stride) + 1
                                      : conv.output * conv.stride - conv.pad;
  axis.interior = std::clamp<int64_t>(first, 0, conv.input);
  axis.periods = (std::clamp(end, axis.interior, conv.input) - axis.interior) / axis.period;
  if (axis.periods == 1) axis.periods = 0;
  for (int64_t position = 0; position < conv.input; ++position) {
    const int64_t inner = position - axis.interior;
    const bool is_interior = inner >= 0 && inner < axis.periods * axis.period;
    if (is_interior && inner >= axis.period) continue;
    std::vector<double> row =
        conv.TapsAt(position, (is_interior ? PowerOfTwoFrom(axis.periods) : 1) / axis.divisor);
    if (std::ranges::max(row) == 0) continue;
    axis.taps.push_back(std::move(row));
    const int64_t index = is_interior ? inner : position;
    if (axis.runs.empty() || axis.runs.back().is_interior != is_interior ||
        axis.runs.back().first + axis.runs.back().count != index)
      axis.runs.push_back({is_interior, index, 0});
    ++axis.runs.back().count;
  }
  if (axis.taps.empty()) return std::nullopt;
  return axis;
}

// None where taps would be zero: they would turn an infinity that no result read into a NaN.
std::optional<PooledAxis> PoolAxis(const ConvAxis& conv, const AxisPool& pool, bool transposes) {
  PooledAxis axis{.divisor = PowerOfTwoFrom(pool.size), .stride = conv.stride * pool.step};
  int64_t unit = 1;
  if (conv.transposed) {
    unit = transposes ? pool.step : conv.stride;
    const int64_t larger = transposes ? conv.stride : pool.step;
    if (larger % unit != 0) return std::nullopt;
    axis.stride = larger / unit;
  }
  std::map<int64_t, std::vector<double>> rows;
  for (int64_t i = 0; i < pool.size * conv.kernel; ++i) {
    const int64_t member = i / conv.kernel;
    const int64_t offset = i % conv.kernel * conv.dilation - conv.pad;
    const int64_t distance = conv.transposed ? offset - member : offset + member * conv.stride;
    if (distance % unit != 0) continue;
    const int64_t place = conv.transposed && !transposes ? -distance / unit : distance / unit;
    rows.try_emplace(place, conv.kernel).first->second[i % conv.kernel] += 1 / axis.divisor;
  }
  if (rows.empty() || rows.begin()->first > 0) return std::nullopt;
  axis.pad = -rows.begin()->first;
  if (rows.size() > 1) axis.dilation = std::next(rows.begin())->first + axis.pad;
  for (auto& [place, row] : rows) {
    if (place + axis.pad != std::ssize(axis.taps) * axis.dilation) return std::nullopt;
    axis.taps.push_back(std::move(row));
  }
  return axis;
}

Expr KeepBorders(Expr x, int64_t number, const PooledAxis& axis) {
  Expr sums = x;
  if (axis.periods > 0) {
    Pooling pooling = Pooling::None(x.shape());
    pooling[number] = AxisPool::Whole(axis.periods);
    Shape shape = x.shape();
    shape[number] = axis.periods;
    if (axis.period > 1) {
      pooling.insert(pooling.begin() + number + 1, AxisPool::None(axis.period));
      shape.insert(shape.begin() + number + 1, axis.period);
    }
    sums = Pooled(Reshape(Slice(x, number, axis.interior, axis.periods * axis.period), shape),
                  pooling, PowerOfTwoFrom(axis.periods));
    shape = x.shape();
    shape[number] = axis.period;
    sums = Reshape(sums, shape);
  }
  std::vector<Expr> parts;
  parts.reserve(axis.runs.size());
  for (const InputRun& run : axis.runs) {
    parts.push_back(
        Convert(Slice(run.is_interior ? sums : x, number, run.first, run.count), sums.dtype()));
  }
  return Concat(parts, number);
}

Expr CombineTaps(Expr weights, int64_t number, const PooledAxis& axis) {
  const int64_t taps = std::ssize(axis.taps);
  const int64_t old_taps = weights.dim(number).constant();
  std::vector<double> factors;
  for (const auto& row : axis.taps) factors.insert(factors.end(), row.begin(), row.end());
  Shape shape = weights.shape();
  const Expr spread = Reshape(weights, {Product(std::span(shape).first(number)), 1, old_taps,
                                        Product(std::span(shape).subspan(number + 1))});
  const Expr matrix =
      weights.builder().Constant(Tensor::Of(weights.dtype(), {taps, old_taps, 1}, factors));
  shape[number] = taps;
  return Reshape(Reduce(Op::kReduceSum, spread * matrix, {2}), shape);
}

// Axes that were summed whole join the axis `channels`, which the spatial ones follow.
Expr JoinChannels(Expr x, int64_t channels, const std::vector<PooledAxis>& axes) {
  Ints order = Range(0, channels + 1);
  Shape shape(x.shape().begin(), x.shape().begin() + channels + 1);
  for (const bool whole : {true, false}) {
    for (int64_t i = 0; i < std::ssize(axes); ++i) {
      if (axes[i].is_whole() != whole) continue;
      order.push_back(channels + 1 + i);
      if (!whole) shape.emplace_back(1);
      shape.back() = shape.back() * x.dim(order.back());
    }
  }
  return Reshape(Transpose(x, order), shape);
}

class ConvPooler {
 public:
  ConvPooler(const Node& conv, Pooling pooling)
      : image_(conv.operands[0]),
        weights_(conv.operands[1]),
        was_transposed_(conv.op == Op::kConvTranspose),
        groups_((was_transposed_ ? conv.result() : image_)->shape()[1].constant() /
                weights_->shape()[1].constant()),
        pooling_(std::move(pooling)) {
    for (size_t i = 2; i < pooling_.size(); ++i) {
      const attr::Conv& given = conv.conv();
      old_axes_.push_back({was_transposed_, image_->shape()[i].constant(),
                           pooling_[i].length.constant(), weights_->shape()[i].constant(),
                           given.strides[i - 2], given.dilations[i - 2],
                           given.pads[i - 2].constant()});
    }
  }

  bool Plan(bool transposes) {
    transposes_ = transposes;
    axes_.clear();
    for (const ConvAxis& conv : old_axes_) {
      const AxisPool& pool = pooling_[2 + axes_.size()];
      const auto axis = pool.is_whole() ? SumAxis(conv) : PoolAxis(conv, pool, transposes);
      if (!axis) return false;
      axes_.push_back(*axis);
    }
    keeps_nan_ = AddsUpWeights() && MayMixSigns(weights_);
    return pooling_[1].is_none() || groups_ == 1;
  }

  PooledLayer Describe() const {
    PooledLayer pooled{.passes = pooling_[0].is_none() ? 0 : 1,
                       .merged = weights_,
                       .unmerged = weights_,
                       .divisor = WeightsDivisor() * PowerOfTwoFrom(pooling_[0].size)};
    const double depth = 2 * CountElements({image_->shape()[1]}) / static_cast<double>(groups_);
    pooled.flops_before = depth * CountElements({pooling_[0].length, pooling_[1].length});
    pooled.flops_after =
        depth * CountElements({pooling_[0].count, pooling_[1].count, keeps_nan_ ? 2 : 1});
    for (size_t i = 0; i < axes_.size(); ++i) {
      const ConvAxis& old = old_axes_[i];
      const bool spreads = transposes_ && !axes_[i].is_whole();
      pooled.flops_before *= CountElements({old.transposed ? old.input : old.output, old.kernel});
      pooled.flops_after *=
          CountElements({spreads ? old.input : pooling_[i + 2].count, std::ssize(axes_[i].taps)});
      if (axes_[i].is_whole()) pooled.passes += axes_[i].runs.size() > 1 ? 2 : 1;
    }
    pooled.build = [*this](Rewriter& builder, std::optional<Expr>) { return Build(builder); };
    return pooled;
  }

 private:
  bool AddsUpWeights() const {
    const auto adds_up = [](const std::vector<double>& row) {
      return std::ranges::count(row, 0) + 1 < std::ssize(row);
    };
    return !pooling_[1].is_none() || std::ranges::any_of(axes_, [&](const PooledAxis& axis) {
      return std::ranges::any_of(axis.taps, adds_up);
    });
  }

  double WeightsDivisor() const {
    double divisor = PowerOfTwoFrom(pooling_[1].size);
    for (const PooledAxis& axis : axes_) divisor *= axis.divisor;
    return divisor;
  }

  // [groups, output channels, input channels, taps...]
  Expr Weights(Builder& builder) const {
    Shape shape = weights_->shape();
    shape[0] = FloorDiv(shape[0], groups_);
    shape.insert(shape.begin(), groups_);
    Expr weights = Reshape(Convert(builder.Wrap(weights_), Widened(weights_->dtype())), shape);
    if (was_transposed_) weights = SwapChannels(weights);
    Pooling filters = Pooling::None(weights.shape());
    if (groups_ == 1) filters[1] = pooling_[1];
    const auto sum = [&](Expr terms) {
      terms = Pooled(terms, filters, filters.divisor());
      for (int64_t i = 0; i < std::ssize(axes_); ++i) terms = CombineTaps(terms, 3 + i, axes_[i]);
      return JoinChannels(terms, 2, axes_);
    };
    return keeps_nan_ ? Concat(SumsThatKeepNaN(weights, sum), 2) : sum(weights);
  }

  static Expr SwapChannels(Expr weights) {
    Ints order = Range(0, weights.rank());
    std::swap(order[1], order[2]);
    return Transpose(weights, order);
  }

  Expr Image(Builder& builder) const {
    Expr x = builder.Wrap(image_);
    // Axes with no borders are summed at once, and the others from the outside in.
    Pooling at_once = Pooling::None(x.shape());
    at_once[0] = pooling_[0];
    double divisor = PowerOfTwoFrom(at_once[0].size);
    for (size_t i = 0; i < axes_.size(); ++i) {
      if (axes_[i].periods != old_axes_[i].input) continue;
      at_once[2 + i] = AxisPool::Whole(axes_[i].periods);
      divisor *= PowerOfTwoFrom(axes_[i].periods);
    }
    if (!at_once.is_none()) x = Pooled(x, at_once, divisor);
    for (int64_t i = 0; i < std::ssize(axes_); ++i) {
      if (axes_[i].is_whole() && at_once[2 + i].is_none()) x = KeepBorders(x, 2 + i, axes_[i]);
    }
    return JoinChannels(x, 1, axes_);
  }

  // A kernel reads through a view, and a file needs fewer nodes for a Concat.
  Expr WithEachGroupTwice(Expr x, bool is_portable) const {
    if (is_portable && groups_ == 1) return Concat({x, x}, 1);
    Shape shape = x.shape();
    const Dim group = FloorDiv(Product(std::span(shape).subspan(1)), groups_);
    const Expr twice =
        Expand(Reshape(x, {shape[0], groups_, 1, group}), {shape[0], groups_, 2, group});
    shape[1] = shape[1] * 2;
    return Reshape(twice, shape);
  }

  Expr Build(Rewriter& builder) const {
    const DType wide = Widened(image_->dtype());
    Expr x = Image(builder);
    if (keeps_nan_) x = WithEachGroupTwice(x, builder.options().portable);
    Expr weights = Weights(builder);
    const Shape counts = pooling_.counts();
    if (x.rank() == 2) {
      const Expr rows = Reshape(Convert(x, wide), {x.dim(0), groups_, 1, weights.dim(2)});
      if (groups_ > 1) return Reshape(MatMul(rows, Transpose(weights, {0, 2, 1})), counts);
      return Reshape(
          builder.Emit(Op::kMatMul, {Convert(x, wide), Reshape(weights, {counts[1], x.dim(1)})},
                       attr::MatMul{.transpose_b = true}),
          counts);
    }
    attr::Conv attributes;
    Type type{KeepsPrecision(weights_, WeightsDivisor(), image_->dtype()) ? image_->dtype() : wide,
              {counts[0], counts[1]}};
    for (size_t i = 0; i < axes_.size(); ++i) {
      if (axes_[i].is_whole()) continue;
      attributes.pads.emplace_back(axes_[i].pad);
      attributes.strides.push_back(axes_[i].stride);
      attributes.dilations.push_back(axes_[i].dilation);
      type.shape.push_back(counts[2 + i]);
    }
    if (transposes_) weights = SwapChannels(weights);
    Shape shape(weights.shape().begin() + 1, weights.shape().end());
    shape[0] = shape[0] * groups_;
    const Expr sums = builder.Emit(
        transposes_ ? Op::kConvTranspose : Op::kConv,
        {Convert(x, type.dtype), Convert(Reshape(weights, shape), type.dtype)}, attributes, type);
    return Reshape(Convert(sums, wide), counts);
  }

  Value* image_;
  Value* weights_;
  bool was_transposed_;
  int64_t groups_;
  Pooling pooling_;
  std::vector<ConvAxis> old_axes_;
  bool transposes_ = false;
  bool keeps_nan_ = false;
  std::vector<PooledAxis> axes_;
};

}  // namespace

std::optional<PooledLayer> PoolConv(const Node& conv, const Pooling& pooling) {
  const Shape& image = conv.operands[0]->shape();
  const auto is_filled = [](const Dim& dim) { return dim.is_constant() && dim != 0; };
  if (!std::all_of(image.begin() + 1, image.end(), is_filled) || !IsWeight(conv.operands[1]) ||
      conv.operands[1]->type.elements() == 0)
    return std::nullopt;
  ConvPooler pooler(conv, pooling);
  if (pooler.Plan(false) || (conv.op == Op::kConvTranspose && pooler.Plan(true)))
    return pooler.Describe();
  return std::nullopt;
}

}  // namespace opf
