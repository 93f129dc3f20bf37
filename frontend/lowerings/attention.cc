// ONNX's attention, with the corrections that it made after opset 24 was released.
#include "frontend/lowerings/attention.h"

#include <cmath>
#include <limits>

namespace opf {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

// The heads of `x` that share one head of `shared` become more rows of one matmul.
Expr GroupedMatMul(Expr x, Expr shared) {
  const Dim rows = DivideEvenly(x.dim(1), shared.dim(1), "query heads") * x.dim(2);
  const Expr matmul = MatMul(Reshape(x, {x.dim(0), shared.dim(1), rows, x.dim(3)}), shared);
  return Reshape(matmul, {x.dim(0), x.dim(1), x.dim(2), shared.dim(3)});
}

// Puts the inputs `index` and `index + 1` before the keys and values, and returns their length.
Dim PrependPast(OnnxOp& op, int index, Heads& heads) {
  if (!op.has_input(index) && !op.has_input(index + 1)) return 0;
  heads.key = Concat({op.input(index), heads.key}, 2);
  heads.value = Concat({op.input(index + 1), heads.value}, 2);
  return op.input(index).dim(2);
}

// From opset 24 a mask that is shorter than the keys hides the rest.
Expr ApplyMask(Expr scores, Expr mask, int opset) {
  const bool boolean = mask.dtype() == DType::kBool;
  const Dim missing = opset < 24 || mask.rank() == 0 ? 0 : scores.dim(3) - mask.dim(-1);
  if (missing.is_constant() && missing.constant() > 0) {
    mask = PadAxis(mask, -1, 0, missing, mask.Literal(boolean ? 0 : kMasked));
  }
  return boolean ? Keep(mask, scores) : AddBias(scores, mask);
}

Expr ApplyMasks(OnnxOp& op, Expr scores, const Dim& past) {
  Builder& builder = op.builder();
  if (op.has_input(3)) scores = ApplyMask(scores, op.input(3), op.opset());
  Expr offset = builder.Size(past);
  if (op.has_input(6)) {
    const Expr lengths = AlongAxis(op.input(6, {scores.dim(0)}), 0, 4);
    scores = Keep(Apply(Op::kLess, Positions(scores, 3), lengths), scores);
    if (!op.has_input(4)) offset = lengths - builder.Size(scores.dim(2));
  }
  const Expr lead = Lead(scores, offset);
  const int64_t left = op.Int("left_window_size", -1);
  const int64_t right = op.Flag("is_causal") ? 0 : op.Int("right_window_size", -1);
  if (left >= 0) scores = Keep(Apply(Op::kGreaterOrEqual, lead, builder.Size(-left)), scores);
  if (right >= 0) scores = Keep(Apply(Op::kLessOrEqual, lead, builder.Size(right)), scores);
  return scores;
}

Heads ReadHeads(OnnxOp& op) {
  if (op.input().rank() != 3)
    return {op.InputOfRank(0, 4), op.InputOfRank(1, 4), op.InputOfRank(2, 4)};
  const int64_t shared = op.Positive("kv_num_heads");
  return {SplitHeads(op.input(0), op.Positive("q_num_heads")), SplitHeads(op.input(1), shared),
          SplitHeads(op.input(2), shared)};
}

Results Attention(OnnxOp& op) {
  Heads heads = ReadHeads(op);
  const Dim past = PrependPast(op, 4, heads);
  const Expr scores = Scores(op, heads);
  const Expr capped = CapScores(op, scores);
  const Expr masked = ApplyMasks(op, capped, past);
  const bool in_doubles = op.Int("softmax_precision", 0) == static_cast<int>(DType::kF64);
  Expr weights = Softmax(in_doubles ? Convert(masked, DType::kF64) : masked, {3});
  if (static_cast<Value*>(masked) != capped) {
    // A query that sees no key gives zeros.
    const Expr blind = Apply(Op::kEqual, Reduce(Op::kReduceMax, masked, {3}), kMasked);
    weights = Where(blind, weights.Literal(0), weights);
  }
  const std::vector<Expr> stages = {scores, capped, masked, weights};
  const int64_t stage = op.Int("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) throw InvalidInput("its qk_matmul_output_mode is not 0 to 3");
  const DType dtype = heads.query.dtype();
  const Expr y = Convert(WeightedValues(weights, heads), dtype);
  return {op.input().rank() == 3 ? MergeHeads(y) : y, heads.key, heads.value,
          Convert(stages[stage], dtype)};
}

Expr RotaryEmbedding(OnnxOp& op) {
  const bool merged = op.input().rank() == 3;
  const Expr x = merged ? SplitHeads(op.input(), op.Positive("num_heads")) : op.InputOfRank(0, 4);
  const int64_t given = op.Int("rotary_embedding_dim", 0);
  const Dim half = DivideEvenly(given == 0 ? x.dim(3) : given, 2, "rotated features");
  const auto table = [&](int index) {
    const Expr rows = op.has_input(3) ? Take(op.input(index), {op.input(3)}) : op.input(index);
    return Expand(rows, {x.dim(0), x.dim(2), half});
  };
  const Expr cos = table(1);
  const Expr y = Rotate(x, cos, table(2), op.Flag("interleaved"));
  return merged ? MergeHeads(y) : y;
}

}  // namespace

Expr SplitHeads(Expr x, int64_t heads) {
  if (x.rank() != 3) throw InvalidInput(x->type, " is not [batch, sequence, features]");
  const Dim size = DivideEvenly(x.dim(2), heads, "features");
  return Transpose(Reshape(x, {x.dim(0), x.dim(1), heads, size}), {0, 2, 1, 3});
}

Expr MergeHeads(Expr x) {
  return Reshape(Transpose(x, {0, 2, 1, 3}), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

// Each side takes the root of the scale, so that a 16-bit matmul does not overflow.
Expr Scores(OnnxOp& op, const Heads& heads) {
  const double given = op.Float("scale", 0);
  const double scale =
      given != 0 ? given : 1 / std::sqrt(static_cast<double>(heads.query.dim(3).constant()));
  const double root = std::sqrt(std::abs(scale));
  const DType dtype = heads.query.dtype();
  const auto scaled = [&](Expr x, double by) {
    return Convert(Convert(x, Widened(dtype)) * by, dtype);
  };
  const Expr key = Transpose(scaled(heads.key, root), {0, 1, 3, 2});
  return Convert(GroupedMatMul(scaled(heads.query, std::copysign(root, scale)), key),
                 Widened(dtype));
}

Expr WeightedValues(Expr weights, const Heads& heads) {
  return GroupedMatMul(Convert(weights, heads.value.dtype()), heads.value);
}

Expr Keep(Expr keeps, Expr scores) {
  return Where(Expand(keeps, scores.shape()), scores, scores.Literal(kMasked));
}

Expr AddBias(Expr scores, Expr bias) {
  return scores + Expand(Cast(bias, scores.dtype()), scores.shape());
}

Expr Lead(Expr scores, Expr offset) { return Positions(scores, 3) - Positions(scores, 2) - offset; }

Expr CapScores(OnnxOp& op, Expr scores) {
  const double cap = op.Float("softcap", 0);
  return cap > 0 ? Apply(Op::kTanh, scores / cap) * cap : scores;
}

Expr Rotate(Expr x, Expr cos, Expr sin, bool interleaved) {
  const Dim half = cos.dim(2);
  const Dim size = half * 2;
  cos = Unsqueeze(cos, {1});
  sin = Unsqueeze(sin, {1});
  const Expr real = Slice(x, 3, 0, half, interleaved ? 2 : 1);
  const Expr imaginary = interleaved ? Slice(x, 3, 1, half, 2) : Slice(x, 3, half, half);
  const Expr pairs =
      Stack({cos * real - sin * imaginary, sin * real + cos * imaginary}, interleaved ? 4 : 3);
  const Expr y = Reshape(pairs, Join(DimsOf(x, 0, 3), {size}));
  return size == x.dim(3) ? y : Concat({y, Slice(x, 3, size, x.dim(3) - size)}, 3);
}

void AddAttention(LoweringTable& table) {
  table.Add("Attention", Form::kComposite, Attention);
  table.Add("RotaryEmbedding", Form::kWidened, RotaryEmbedding);
}

}  // namespace opf
