// Random operators. An element's bits follow from the run's seed, the node and the element's
// position, so it can be computed anywhere, and more than once.
#include <bit>
#include <cmath>
#include <numbers>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// fp32 holds this many exactly.
constexpr int kUniformBits = 24;

Expr RandomBits(OnnxOp& op, const Shape& shape, uint64_t own_seed) {
  Builder& builder = op.builder();
  const auto number = [&](uint64_t value) {
    return builder.Constant(Tensor::Of<uint64_t>(DType::kU64, {}, {value}));
  };
  const Expr stream = Apply(Op::kPhilox, number(op.random_stream()), number(own_seed));
  return Apply(Op::kPhilox, Cast(builder.Iota(shape), DType::kU64),
               builder.Emit(Op::kSeed, {}) + stream);
}

Expr RandomBits(OnnxOp& op, const Shape& shape) {
  return RandomBits(op, shape, std::bit_cast<uint64_t>(op.Float("seed", 0)));
}

// In [0, 1), from the highest `count` bits.
Expr AsFraction(Expr bits, DType dtype, int count = kUniformBits) {
  return Cast(Apply(Op::kShiftRight, bits, 64 - count), dtype) * std::exp2(-count);
}

Expr Uniform(OnnxOp& op, const Shape& shape, DType dtype) {
  const Expr unit =
      AsFraction(RandomBits(op, shape), dtype, dtype == DType::kF64 ? 53 : kUniformBits);
  const double low = op.Float("low", 0);
  return unit * (op.Float("high", 1) - low) + low;
}

// By Box and Muller's transform.
Expr Normal(OnnxOp& op, const Shape& shape, DType dtype) {
  const Expr bits = RandomBits(op, shape);
  const Expr radius = Apply(Op::kSqrt, Apply(Op::kLog, -AsFraction(bits, dtype) + 1) * -2);
  const Expr turns = AsFraction(Apply(Op::kShiftLeft, bits, 32), dtype);
  return radius * Apply(Op::kCos, turns * (2 * std::numbers::pi)) * op.Float("scale", 1) +
         op.Float("mean", 0);
}

DType ResultType(OnnxOp& op, DType fallback) {
  return op.Has("dtype") ? static_cast<DType>(op.Int("dtype")) : fallback;
}

using Distribution = Expr (*)(OnnxOp&, const Shape&, DType);

Expr Draw(OnnxOp& op, Distribution distribution, const Shape& shape, DType dtype) {
  if (!IsFloat(dtype)) throw InvalidInput("it cannot draw numbers of the type ", dtype);
  return Convert(distribution(op, shape, Widened(dtype)), dtype);
}

Expr Bernoulli(OnnxOp& op) {
  const Expr chances = Convert(op.input(), Widened(op.input().dtype()));
  const Expr draws = AsFraction(RandomBits(op, chances.shape()), chances.dtype());
  return Cast(Apply(Op::kLess, draws, chances), ResultType(op, op.input().dtype()));
}

// The class with the largest sum of its logit and Gumbel noise.
Expr Multinomial(OnnxOp& op) {
  const Expr logits = Unsqueeze(op.InputOfRank(0, 2), {1});
  if (logits.dim(2) == 0) throw InvalidInput("it has no classes");
  const Expr bits = RandomBits(op, {logits.dim(0), op.Positive("sample_size", 1), logits.dim(2)});
  // Neither 0 nor 1.
  const Expr unit = AsFraction(bits, logits.dtype(), kUniformBits - 1) + std::exp2(-kUniformBits);
  const Expr noisy = logits - Apply(Op::kLog, -Apply(Op::kLog, unit));
  return Cast(Squeeze(TopK(noisy, 1, /*largest=*/true), {2}), ResultType(op, DType::kI32));
}

Results Dropout(OnnxOp& op) {
  const Expr x = op.input();
  const bool trains = op.has_input(2) && OnlyElement<double>(op.InputTensor(2)) != 0;
  const double ratio = trains && op.has_input(1) ? OnlyElement<double>(op.InputTensor(1)) : 0.5;
  if (!trains || ratio == 0) {
    if (!op.has_output(1)) return x;
    return {x,
            Expand(op.builder().Scalar(op.opset() < 10 ? x.dtype() : DType::kBool, 1), x.shape())};
  }
  if (std::isnan(ratio) || ratio < 0 || ratio >= 1)
    throw InvalidInput("its ratio ", ratio, " is not in [0, 1)");
  const Expr kept =
      Apply(Op::kGreaterOrEqual,
            AsFraction(RandomBits(op, x.shape(), op.Int("seed", 0)), DType::kF32), ratio);
  const Expr wide = Convert(x, Widened(x.dtype()));
  return {Convert(wide * (1 / (1 - ratio)) * Cast(kept, wide.dtype()), x.dtype()), kept};
}

}  // namespace

void AddRandom(LoweringTable& table) {
  const auto add = [&](const std::string& name, Distribution distribution) {
    table.Add(name, Form::kComposite, [distribution](OnnxOp& op) {
      if (!op.Has("shape")) throw InvalidInput("its attribute 'shape' is missing");
      return Draw(op, distribution, ToShape(op.IntList("shape")), ResultType(op, DType::kF32));
    });
    table.Add(name + "Like", Form::kComposite, [distribution](OnnxOp& op) {
      return Draw(op, distribution, op.input().shape(), ResultType(op, op.input().dtype()));
    });
  };
  add("RandomUniform", Uniform);
  add("RandomNormal", Normal);
  table.Add("Bernoulli", Form::kComposite, Bernoulli);
  table.Add("Multinomial", Form::kWidened, Multinomial);
  table.Add("Dropout", Form::kComposite, Dropout);
}

}  // namespace opf
