// ONNX Runtime's mixtures of experts. Each token is multiplied by the weights that it gathers,
// which codegen/matmul/gathered_weights.h turns into a grouped matmul.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "frontend/import/narrow_values.h"
#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

// Both are [tokens, k].
struct Routing {
  Expr experts, shares;
};

// Phi-3.5-MoE's. A chosen expert shares only with the later ones that come within 2% of it.
Expr SparseShares(Expr logits, Expr experts) {
  constexpr double kJitter = 0.02;
  if (experts.dim(1) != 2) throw InvalidInput("its sparse mixer needs k = 2");
  const Expr is_first = Apply(Op::kEqual, Positions(logits, 1), Slice(experts, 1, 0, 1));
  const Expr none = logits.Literal(-HUGE_VAL);
  std::vector<Expr> shares;
  for (const Expr left : {logits, Where(is_first, none, logits)}) {
    const Expr top = Reduce(Op::kReduceMax, left, {1});
    const Expr gap = (top - logits) / Apply(Op::kMax, Apply(Op::kAbs, logits), top);
    const Expr near = Where(Apply(Op::kGreater, gap, kJitter), none, left);
    shares.push_back(Apply(Op::kReciprocal, Sum(Apply(Op::kExp, near - top), {1})));
  }
  return Concat(shares, 1);
}

Routing Route(OnnxOp& op, const Dim& tokens) {
  const Dim count = op.InputOfRank(2, 3).dim(0);
  const Expr logits = Real(op.input(1, {tokens, count}));
  const int64_t k = op.Positive("k", 1);
  if (k > count.constant())
    throw InvalidInput("it takes ", k, " of ", count.constant(), " experts");
  const Expr experts = TopK(logits, k, /*largest=*/true);
  const auto of_chosen = [&](Expr all) { return Take(all, ElementCoordinates(experts, 1)); };
  if (op.Flag("use_sparse_mixer")) return {experts, SparseShares(logits, experts)};
  return {experts, op.Flag("normalize_routing_weights") ? Softmax(of_chosen(logits), {1})
                                                        : of_chosen(Softmax(logits, {1}))};
}

Expr Activate(OnnxOp& op, const std::string& name, Expr x) {
  if (name == "relu") return Apply(Op::kRelu, x);
  if (name == "gelu") return Apply(Op::kGeluTanh, x);
  if (name == "identity") return x;
  if (name == "silu") return x * Apply(Op::kSigmoid, x);
  if (op.Has("swiglu_limit")) x = Apply(Op::kMin, x, op.Float("swiglu_limit", 0));
  return x * Apply(Op::kSigmoid, x * op.Float("activation_alpha", 1));
}

Expr SwigluFactor(OnnxOp& op, Expr x) {
  const double limit = op.Float("swiglu_limit", 0);
  return (op.Has("swiglu_limit") ? Clamp(x, -limit, limit) : x) + op.Float("activation_beta", 0);
}

// The inputs of its three layers.
struct ExpertLayers {
  std::array<int, 3> weights, biases;
  // [experts, columns, depth], in the type of the tokens.
  std::function<Expr(int layer, const Dim& depth)> read;
};

Expr MixExperts(OnnxOp& op, const ExpertLayers& layers) {
  const Expr x = op.input();
  if (x.rank() < 2) throw InvalidInput("its input is ", x->type, ", expected 2 or 3 axes");
  const Dim tokens = Product(DimsOf(x, 0, x.rank() - 1));
  const Dim width = x.dim(-1).constant();
  const Routing routing = Route(op, tokens);
  const Dim k = routing.experts.dim(1);
  const auto multiply = [&](Expr rows, int layer, Expr weights) {
    const Expr own = Take(weights, {routing.experts});
    const Expr sums = op.builder().Emit(Op::kMatMul, {Unsqueeze(rows, {2}), own},
                                        attr::MatMul{.transpose_b = true});
    const Expr y = Real(Squeeze(sums, {2}));
    if (!op.has_input(layers.biases[layer])) return y;
    const Expr biases = op.input(layers.biases[layer], DimsOf(weights, 0, 2));
    return y + Real(Take(biases, {routing.experts}));
  };
  const Expr rows = Reshape(x, {tokens, 1, width});
  const std::string activation =
      op.Choice("activation_type", {"relu", "gelu", "silu", "swiglu", "identity"});
  Expr hidden = multiply(rows, 0, layers.read(0, width));
  std::optional<Expr> factor;
  if (op.has_input(layers.weights[2])) {
    factor = multiply(rows, 2, layers.read(2, width));
  } else if (activation == "swiglu") {
    const Dim half = DivideEvenly(hidden.dim(2), 2, "the first layer's width");
    const int64_t fusion = op.Int("swiglu_fusion", 0);
    if (fusion < 0 || fusion > 2)
      throw InvalidInput("its swiglu_fusion is ", fusion, ", expected 0, 1 or 2");
    const bool alternates = fusion != 2;
    factor = alternates ? Slice(hidden, 2, 1, half, 2) : Slice(hidden, 2, half, half);
    hidden = Slice(hidden, 2, 0, half, alternates ? 2 : 1);
  }
  hidden = Activate(op, activation, hidden);
  if (factor) hidden = hidden * (activation == "swiglu" ? SwigluFactor(op, *factor) : *factor);
  const Expr last = layers.read(1, hidden.dim(2));
  if (last.dim(1) != width)
    throw InvalidInput("its second layer ", op.input(layers.weights[1])->type, " does not fit");
  const Expr results = multiply(Convert(hidden, x.dtype()), 1, last);
  const Expr mixed = Sum(results * Reshape(routing.shares, {tokens, k, 1}), {1});
  return Reshape(Convert(mixed, x.dtype()), x.shape());
}

// Older files name the last two sizes the other way round, for the same order in memory.
Expr ExpertRows(OnnxOp& op, int input, const Dim& length) {
  const Expr x = op.InputOfRank(input, 3);
  const Dim count = op.input(2).dim(0);
  if (x.dim(0) != count) throw InvalidInput("its layers differ in their number of experts");
  return Reshape(x, {count, DivideEvenly(x.dim(1) * x.dim(2), length, "an expert's size"), length});
}

Expr MoE(OnnxOp& op) {
  static constexpr std::array kWeights = {2, 4, 6};
  return MixExperts(op, {kWeights, {3, 5, 7}, [&](int layer, const Dim& depth) {
                           return ExpertRows(op, kWeights[layer], depth);
                         }});
}

Expr QMoE(OnnxOp& op) {
  static constexpr std::array kWeights = {2, 5, 8};
  constexpr int kZeroPoints = 11;
  if (op.Int("weights_prepacked", -1) > 0)
    throw Unsupported("weights that are prepacked for another kernel are not supported");
  if (op.Int("weights_prepacked", -1) < 0) {
    throw Unsupported(
        "it does not say how its weights are ordered, and ONNX Runtime's CUDA and CPU providers "
        "differ; if the file was not made for CUDA, give the node weights_prepacked = 0");
  }
  for (int input = kZeroPoints + 3; input < op.input_count(); ++input) {
    if (op.has_input(input)) throw Unsupported("its input ", input, " is not supported");
  }
  if (op.String("quant_type", "int") != "int") throw Unsupported("its weights must be integers");
  const auto read = [&](int layer, const Dim& depth) {
    const std::string own_bits = absl::StrCat("fc", layer + 1, "_expert_weight_bits");
    const int64_t bits = ReadBits(op, op.Has(own_bits) ? own_bits : "expert_weight_bits");
    const Expr bytes = ExpertRows(op, kWeights[layer], DivideEvenly(depth, 8 / bits, "a row"));
    const Expr codes = UnpackBits(CheckedBytes(bytes, "weights"), bits);
    const int64_t block = op.Int("block_size", 0) > 0 ? op.Int("block_size") : depth.constant();
    const Shape blocks = {codes.dim(0), codes.dim(1), DivideEvenly(depth, block, "a row")};
    const Expr scales = op.input(kWeights[layer] + 1);
    if (Product(scales.shape()) != Product(blocks))
      throw InvalidInput("its scales ", scales->type, " do not fit its weights");
    const auto for_each_weight = [&](Expr values) {
      return RepeatForBlocks(Reshape(values, blocks), 2, block, depth);
    };
    Expr zero_points = codes.Literal(MiddleCode(bits));
    if (op.has_input(kZeroPoints + layer)) {
      Shape stored = scales.shape();
      stored.back() = BlockCount(stored.back(), 8 / bits);
      const Expr packed = CheckedBytes(op.input(kZeroPoints + layer, stored), "zero points");
      zero_points = for_each_weight(Slice(UnpackBits(packed, bits), -1, 0, scales.dim(-1)));
    }
    return Convert(DecodeBlocks(codes, zero_points, for_each_weight(scales)), op.input().dtype());
  };
  return MixExperts(op, {kWeights, {4, 7, 10}, read});
}

}  // namespace

void AddExperts(LoweringTable& table) {
  table.Add("com.microsoft.MoE", Form::kComposite, MoE);
  table.Add("com.microsoft.QMoE", Form::kComposite, QMoE);
}

}  // namespace opf
