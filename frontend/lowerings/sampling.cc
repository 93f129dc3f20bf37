// Operators that read images at positions which are themselves data.
#include "frontend/lowerings/families.h"
#include "frontend/lowerings/windows.h"

namespace opf {
namespace {

struct Sampler {
  int64_t taps = 2;  // On each axis: 1 is nearest, 2 linear and 4 cubic.
  std::string padding = "zeros";
  bool align_corners = false;
};

// Mirrors at the centres of the outer pixels if the corners are aligned, else at their edges.
Expr Reflect(Expr positions, const Dim& size, bool align_corners) {
  const Expr period = positions.builder().Size(Max(size * 2 - (align_corners ? 2 : 0), 1));
  const Expr phase = Apply(Op::kMod, Cast(positions, DType::kI64), period);
  return Apply(Op::kMin, phase, period - phase - (align_corners ? 0 : 1));
}

// Reads [B, C, sizes...] at points given as one [B, P] of pixel positions for each axis, and gives
// [B, C, P].
Expr SamplePoints(Expr x, const std::vector<Expr>& points, const Sampler& sampler) {
  Builder& builder = x.builder();
  const int rank = x.rank() + 1;  // Of [B, C, P, taps...].
  std::vector<Expr> coordinates = {AlongAxis(builder.Iota({x.dim(0)}), 0, rank),
                                   AlongAxis(builder.Iota({x.dim(1)}), 1, rank)};
  Expr weights = x.Literal(1);
  Expr inside = builder.Scalar(DType::kBool, 1);
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Expr given = points[axis - 2];
    Expr point = Reshape(given, Join({given.dim(0), 1, given.dim(1)}, Shape(rank - 3, 1)));
    if (sampler.padding == "border") {
      // Far outside, neighbouring taps round to one number, or to none that an index can hold.
      const Expr beyond = Cast(builder.Size(x.dim(axis)), point.dtype());
      point = Apply(Op::kMin, Apply(Op::kMax, point, -1), beyond);
    }
    Expr taps = Apply(Op::kRound, point);
    if (sampler.taps > 1) {
      const Expr offsets = builder.Iota({sampler.taps}) - builder.Size(sampler.taps / 2 - 1);
      taps = Apply(Op::kFloor, point) + AlongAxis(Cast(offsets, point.dtype()), axis + 1, rank);
      const Expr distances = Convert(taps - point, x.dtype());
      weights =
          weights * (sampler.taps == 2 ? LinearWeights(distances) : CubicWeights(distances, -0.75));
    }
    if (sampler.padding == "zeros") inside = Apply(Op::kAnd, inside, IsWithin(taps, x.dim(axis)));
    coordinates.push_back(sampler.padding == "reflection"
                              ? Reflect(taps, x.dim(axis), sampler.align_corners)
                              : ClampedIndex(taps, x.dim(axis)));
  }
  const Expr terms = Where(inside, Take(x, coordinates) * weights, x.Literal(0));
  return Squeeze(Sum(terms, Range(3, rank)), Range(3, rank));
}

Expr GridSample(OnnxOp& op) {
  const DType dtype = op.input().dtype();
  const Expr x = Cast(op.input(), IsFloat(dtype) ? dtype : DType::kF64);
  const auto spatial = static_cast<int64_t>(SpatialRank(x));
  const Shape sizes = DimsOf(op.InputOfRank(1, x.rank()), 1, spatial + 1);
  const Expr grid = op.input(1, Join(Join({x.dim(0)}, sizes), {spatial}));
  const std::string mode = op.Choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  Sampler sampler{.padding = op.Choice("padding_mode", {"zeros", "border", "reflection"}),
                  .align_corners = op.Flag("align_corners")};
  if (!mode.ends_with("linear")) sampler.taps = mode == "nearest" ? 1 : 4;
  std::vector<Expr> points;
  for (int axis = 2; axis < x.rank(); ++axis) {
    // The grid lists the innermost axis first, and runs from -1 to 1.
    const Expr unit =
        Reshape(Select(grid, -1, x.rank() - 1 - axis), {x.dim(0), Product(sizes)}) + 1;
    const Expr size = Cast(op.builder().Size(x.dim(axis)), grid.dtype());
    points.push_back((sampler.align_corners ? unit * (size - 1) : unit * size - 1) * 0.5);
  }
  return Cast(Reshape(SamplePoints(x, points, sampler), Join(DimsOf(x, 0, 2), sizes)), dtype);
}

Expr AffineGrid(OnnxOp& op) {
  const Shape image = op.InputDims(1);
  const int64_t spatial = std::ssize(image) - 2;
  if (spatial != 2 && spatial != 3) throw InvalidInput("its size must have 4 or 5 elements");
  const Expr theta = op.input(0, {image[0], spatial, spatial + 1});
  const Shape column = Join(Join({theta.dim(0)}, Shape(spatial, 1)), {spatial});
  Expr grid = Reshape(Select(theta, 2, spatial), column);
  for (int64_t i = 0; i < spatial; ++i) {
    const Dim& size = image[2 + i];
    const Expr steps = Cast(op.builder().Iota({size}), theta.dtype()) * 2;
    const Expr extent = Cast(op.builder().Size(size), theta.dtype());
    // A single pixel lies at the centre, as in PyTorch, even if the corners are aligned.
    const Expr span = op.Flag("align_corners") ? Apply(Op::kMax, extent - 1, 1) : extent;
    const Expr unit = (steps + 1 - extent) / span;
    grid = grid +
           AlongAxis(unit, 1 + i, grid.rank()) * Reshape(Select(theta, 2, spatial - 1 - i), column);
  }
  return grid;
}

// Where the taps of a plain convolution lie on one axis: [kernel..., windows...].
Expr TapPositions(Builder& builder, const WindowGeometry& geometry, int64_t i) {
  const WindowAxis& window = geometry.windows[i];
  const int spatial = static_cast<int>(geometry.windows.size());
  const auto steps = [&](const Dim& count, int64_t step, int64_t axis) {
    return AlongAxis(builder.Iota({count}) * builder.Size(step), axis, 2 * spatial);
  };
  return steps(window.size, window.dilation, i) + steps(window.count, window.step, spatial + i) -
         builder.Size(geometry.before[window.axis]);
}

Expr DeformConv(OnnxOp& op) {
  const Expr x = op.input(0);
  const auto spatial = static_cast<int64_t>(SpatialRank(x));
  const int64_t groups = op.Positive("group", 1);
  const int64_t offset_groups = op.Positive("offset_group", 1);
  const Shape kernel = DimsOf(op.InputOfRank(1, x.rank()), 2);
  const Dim filters = op.input(1).dim(0);
  const Expr weights =
      op.input(1, Join({filters, DivideEvenly(x.dim(1), groups, "channels")}, kernel));
  const WindowGeometry geometry = PlaceWindows(ReadKernel(op, ToInts(kernel)), x.shape());
  const Shape sizes = geometry.Counts();
  const Dim images = x.dim(0) * offset_groups;
  const Dim taps = Product(kernel);
  const Expr offsets = Reshape(op.input(2, Join({x.dim(0), taps * offset_groups * spatial}, sizes)),
                               {images, taps, spatial, Product(sizes)});
  const Shape point_list = {images, taps * Product(sizes)};
  std::vector<Expr> points;
  for (int64_t i = 0; i < spatial; ++i) {
    const Expr plain = Expand(TapPositions(op.builder(), geometry, i), Join(kernel, sizes));
    points.push_back(Reshape(Select(offsets, 2, i), point_list) +
                     Cast(Reshape(plain, {point_list[1]}), x.dtype()));
  }
  const Shape grouped =
      Join({images, DivideEvenly(x.dim(1), offset_groups, "channels")}, DimsOf(x, 2));
  Expr columns = SamplePoints(Reshape(x, grouped), points, {});
  if (op.has_input(4)) {
    const Expr mask = op.input(4, Join({x.dim(0), taps * offset_groups}, sizes));
    columns = columns * Reshape(mask, {images, 1, point_list[1]});
  }
  const Dim depth = weights.dim(1) * taps;
  const Expr product =
      MatMul(Reshape(weights, {groups, DivideEvenly(filters, groups, "filters"), depth}),
             Reshape(columns, {x.dim(0), groups, depth, Product(sizes)}));
  const Expr y = Reshape(product, Join({x.dim(0), filters}, sizes));
  return op.has_input(3) ? y + AlongAxis(op.input(3, {filters}), 1, y.rank()) : y;
}

Expr RoiAlign(OnnxOp& op) {
  const Expr x = op.InputOfRank(0, 4);
  const Expr image_numbers = op.InputOfRank(2, 1);
  const Expr boxes = op.input(1, {image_numbers.dim(0), 4});
  const std::string coordinates =
      op.Choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"});
  const attr::RoiAlign options{.samples = op.Int("sampling_ratio", 0),
                               .scale = op.Float("spatial_scale", 1),
                               .half_pixel = op.opset() >= 16 && coordinates == "half_pixel",
                               .average = op.Choice("mode", {"avg", "max"}) == "avg"};
  const Shape shape = {boxes.dim(0), x.dim(1), op.Positive("output_height", 1),
                       op.Positive("output_width", 1)};
  return op.builder().Emit(Op::kRoiAlign, {x, boxes, Cast(image_numbers, DType::kI64)}, options,
                           {x.dtype(), shape});
}

}  // namespace

void AddSampling(LoweringTable& table) {
  table.Add("GridSample", Form::kWidened, GridSample);
  table.Add("AffineGrid", Form::kWidened, AffineGrid);
  table.Add("DeformConv", Form::kWidened, DeformConv);
  table.Add("RoiAlign", Form::kComposite, RoiAlign);
}

}  // namespace opf
