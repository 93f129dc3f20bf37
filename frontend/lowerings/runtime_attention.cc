// ONNX Runtime's Attention, QAttention and MultiHeadAttention.
#include "frontend/lowerings/attention.h"
#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

// ONNX Runtime's padding mask holds the number of keys of each sample, or a flag for each key.
Expr PaddingMask(Expr mask, Expr scores) {
  if (mask.rank() == 1 && mask.dim(0) == scores.dim(0)) {
    return Apply(Op::kLess, Positions(scores, 3), AlongAxis(Cast(mask, DType::kI64), 0, 4));
  }
  if (mask.rank() != 2 && mask.rank() != 3)
    throw Unsupported("the mask ", mask->type, " is not supported");
  return Apply(Op::kGreater, Unsqueeze(mask, mask.rank() == 2 ? Ints{1, 2} : Ints{1}), 0);
}

Expr RuntimeAttend(OnnxOp& op, const Heads& heads, const Dim& past, int mask, int bias) {
  Expr scores = Scores(op, heads);
  if (op.has_input(bias)) scores = AddBias(scores, op.input(bias));
  if (op.has_input(mask)) {
    scores = AddBias(scores, Where(PaddingMask(op.input(mask), scores), scores.Literal(0),
                                   scores.Literal(op.Float("mask_filter_value", -10000))));
  }
  if (op.Flag("unidirectional") && scores.dim(2) != 1) {
    Builder& builder = op.builder();
    Expr keeps = Apply(Op::kLessOrEqual, Lead(scores, builder.Size(past)), 0);
    // The last query sees every key, even where there are more keys than queries.
    if (scores.dim(3) != past + scores.dim(2)) {
      const Expr is_last = Apply(Op::kEqual, Positions(scores, 2), builder.Size(scores.dim(2) - 1));
      keeps = Apply(Op::kOr, keeps, is_last);
    }
    scores = Keep(keeps, scores);
  }
  return MergeHeads(WeightedValues(Softmax(scores, {3}), heads));
}

// What the operators give out as their caches.
struct Caches {
  Expr key, value;
};

// Puts the cached rows before the new keys and values. Caches of a fixed capacity come with the
// number of rows in use, and keep their size.
Caches ExtendCaches(const Caches& past, const std::optional<Dim>& used, Heads& heads) {
  const auto extend = [&](Expr cache, Expr& rows) {
    rows = Concat({used ? Slice(cache, 2, 0, *used) : cache, rows}, 2);
    if (!used) return rows;
    const Dim spare = cache.dim(2) - rows.dim(2);
    if (spare.constant() < 0)
      throw InvalidInput("its cache ", cache->type, " has no room for ", rows.dim(2), " tokens");
    return Concat({rows, Slice(cache, 2, rows.dim(2), spare)}, 2);
  };
  return {extend(past.key, heads.key), extend(past.value, heads.value)};
}

// Packed operands are [batch, sequence, heads, 2 or 3, size].
Expr PackedPart(OnnxOp& op, int index, int64_t parts, int64_t part) {
  const Expr x = op.InputOfRank(index, 5);
  op.input(index, {x.dim(0), x.dim(1), op.Positive("num_heads"), parts, x.dim(4)});
  return Reshape(Select(x, 3, part), {x.dim(0), x.dim(1), x.dim(2) * x.dim(4)});
}

// The queries, the keys or the values.
Expr UnpackedInput(OnnxOp& op, int index) {
  if (op.input().rank() == 5) return PackedPart(op, 0, 3, index);
  if (index > 0 && op.input(1).rank() == 5) return PackedPart(op, 1, 2, index - 1);
  return index == 0 ? op.InputOfRank(0, 3) : op.input(index);
}

Results MultiHeadAttention(OnnxOp& op) {
  if (op.has_input(9)) throw Unsupported("the cache indirection of a beam search is not supported");
  const int64_t count = op.Positive("num_heads");
  const Dim width = UnpackedInput(op, 0).dim(2);
  const auto split = [&](int index) {
    const Expr x = UnpackedInput(op, index);
    // Keys and values that come as heads are a cache, which has its bias already.
    if (x.rank() == 4) return x;
    if (!op.has_input(3)) return SplitHeads(x, count);
    return SplitHeads(x + Slice(op.InputOfRank(3, 1), 0, width * index, x.dim(2)), count);
  };
  Heads heads{split(0), split(1), split(2)};
  const Dim added = heads.key.dim(2);
  Caches present{heads.key, heads.value};
  if (op.has_input(6) || op.has_input(7)) {
    const auto used = op.has_input(8) ? std::optional(op.InputDim(8)) : std::nullopt;
    present = ExtendCaches({op.input(6), op.input(7)}, used, heads);
  }
  return {RuntimeAttend(op, heads, heads.key.dim(2) - added, 4, 5), present.key, present.value};
}

// Where the inputs after the projection are.
struct AttentionInputs {
  int mask, past, bias, past_length;
};

// `all` holds the queries, the keys and the values. The two caches are one tensor.
Results AttendProjected(OnnxOp& op, Expr all, const AttentionInputs& inputs) {
  if (op.Flag("do_rotary")) throw Unsupported("do_rotary is not supported");
  const Shape sizes = op.Has("qkv_hidden_sizes")
                          ? ToShape(op.IntList("qkv_hidden_sizes"))
                          : Shape(3, DivideEvenly(all.dim(2), 3, "features"));
  if (sizes.size() != 3) throw InvalidInput("it needs three qkv_hidden_sizes");
  const auto split = [&](const Dim& first, const Dim& size) {
    return SplitHeads(Slice(all, 2, first, size), op.Positive("num_heads"));
  };
  Heads heads{split(0, sizes[0]), split(sizes[0], sizes[1]), split(sizes[0] + sizes[1], sizes[2])};
  Caches present{heads.key, heads.value};
  if (op.has_input(inputs.past)) {
    const Expr past = op.InputOfRank(inputs.past, 5);
    const auto used = op.Flag("past_present_share_buffer")
                          ? std::optional(op.InputDim(inputs.past_length))
                          : std::nullopt;
    present = ExtendCaches({Select(past, 0, 0), Select(past, 0, 1)}, used, heads);
  }
  const Expr y =
      RuntimeAttend(op, heads, heads.key.dim(2) - heads.query.dim(2), inputs.mask, inputs.bias);
  if (!op.has_output(1)) return y;
  return {y, Stack({present.key, present.value}, 0)};
}

Results ProjectedAttention(OnnxOp& op) {
  Expr all = MatMul(op.InputOfRank(0, 3), op.InputOfRank(1, 2));
  if (op.has_input(2)) all = all + op.input(2, {all.dim(2)});
  return AttendProjected(op, all, {.mask = 3, .past = 4, .bias = 5, .past_length = 6});
}

// Only its projection is quantized. It has nine inputs, so it takes no bias of the scores.
Results QAttention(OnnxOp& op) {
  if (op.Flag("past_present_share_buffer")) throw Unsupported("shared caches are not supported");
  const Expr bias = op.input(2, {op.InputOfRank(1, 2).dim(1)});
  const Expr all = DequantizedMatMul(op, {0, 3, 6}, {1, 4, 7});
  return AttendProjected(op, Convert(all + Real(bias), bias.dtype()),
                         {.mask = 5, .past = 8, .bias = 9, .past_length = 9});
}

}  // namespace

void AddRuntimeAttention(LoweringTable& table) {
  table.Add("com.microsoft.Attention", Form::kComposite, ProjectedAttention);
  table.Add("com.microsoft.QAttention", Form::kComposite, QAttention);
  table.Add("com.microsoft.MultiHeadAttention", Form::kComposite, MultiHeadAttention);
}

}  // namespace opf
