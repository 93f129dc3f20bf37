// The operators of `ai.onnx.ml` that converters put around a network: scalers and label lookups.
#include <cmath>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// One value, or one for each feature on the last axis of `x`.
template <class Lane>
Expr PerFeature(Expr x, std::string_view name, const std::vector<Lane>& values) {
  const int64_t count = std::ssize(values);
  if (count != 1 && (x.rank() == 0 || (x.dim(-1).is_constant() && x.dim(-1) != count)))
    throw InvalidInput("its ", name, " has ", count, " values, which do not fit ", x->type);
  return x.builder().Constant(Tensor::Of(x.dtype(), count == 1 ? Ints{} : Ints{count}, values));
}

Expr Scaler(OnnxOp& op) {
  Expr x = Cast(op.input(), op.input().dtype() == DType::kF64 ? DType::kF64 : DType::kF32);
  if (op.Has("offset")) x = x - PerFeature(x, "offset", op.FloatList("offset"));
  if (op.Has("scale")) x = x * PerFeature(x, "scale", op.FloatList("scale"));
  return Cast(x, DType::kF32);
}

Expr ArrayFeatureExtractor(OnnxOp& op) {
  const Expr x = op.input(0).rank() == 1 ? Unsqueeze(op.input(0), {0}) : op.input(0);
  return GatherAlong(x, x.Axis(-1), Reshape(op.input(1), {Product(op.input(1).shape())}));
}

Expr Binarizer(OnnxOp& op) {
  const Expr x = Cast(op.input(), IsFloat(op.input().dtype()) ? op.input().dtype() : DType::kF64);
  return Cast(Apply(Op::kGreater, x, op.Float("threshold", 0)), op.input().dtype());
}

Expr Imputer(OnnxOp& op) {
  const Expr x = op.input();
  if (!IsFloat(x.dtype())) {
    const Expr missing = PerFeature(x, "replaced value", Ints{op.Int("replaced_value_int64", 0)});
    return Where(Apply(Op::kEqual, x, missing),
                 PerFeature(x, "imputed_value_int64s", op.IntList("imputed_value_int64s")), x);
  }
  const double missing = op.Float("replaced_value_float", 0);
  return Where(std::isnan(missing) ? Apply(Op::kIsNaN, x) : Apply(Op::kEqual, x, missing),
               PerFeature(x, "imputed_value_floats", op.FloatList("imputed_value_floats")), x);
}

Expr Normalizer(OnnxOp& op) {
  const Expr x = Cast(op.input(), DType::kF32);
  const Ints axes = {x.Axis(-1)};
  const std::string kind = op.Choice("norm", {"MAX", "L1", "L2"});
  const Expr norm = [&] {
    if (kind == "MAX") return Reduce(Op::kReduceMax, x, axes);
    return kind == "L1" ? Sum(Apply(Op::kAbs, x), axes) : Apply(Op::kSqrt, Sum(x * x, axes));
  }();
  return Where(Apply(Op::kEqual, norm, 0), x, x / norm);
}

Expr LinearRegressor(OnnxOp& op) {
  if (op.String("post_transform", "NONE") != "NONE")
    throw Unsupported("a post_transform is not supported");
  const Expr x =
      Cast(op.input().rank() == 1 ? Unsqueeze(op.input(), {0}) : op.input(), DType::kF32);
  const std::vector<double> coefficients = op.FloatList("coefficients");
  const int64_t targets = op.Positive("targets", 1);
  const int64_t features =
      DivideEvenly(std::ssize(coefficients), targets, "coefficients").constant();
  const Expr weights =
      op.builder().Constant(Tensor::Of(DType::kF32, {targets, features}, coefficients));
  const Expr y = NumpyMatMul(x, Transpose(weights, {1, 0}));
  return op.Has("intercepts") ? y + PerFeature(y, "intercepts", op.FloatList("intercepts")) : y;
}

}  // namespace

void AddTraditionalMl(LoweringTable& table) {
  table.Add("ai.onnx.ml.ArrayFeatureExtractor", Form::kComposite, ArrayFeatureExtractor);
  table.Add("ai.onnx.ml.Binarizer", Form::kComposite, Binarizer);
  table.Add("ai.onnx.ml.Imputer", Form::kComposite, Imputer);
  table.Add("ai.onnx.ml.LinearRegressor", Form::kComposite, LinearRegressor);
  table.Add("ai.onnx.ml.Normalizer", Form::kComposite, Normalizer);
  table.Add("ai.onnx.ml.Scaler", Form::kComposite, Scaler);
}

}  // namespace opf
