// The attention and the rotary embedding of the decoders that ONNX Runtime's model builder writes.
#include <algorithm>

#include "frontend/lowerings/attention.h"

namespace opf {
namespace {

// The rows of `table` at `positions`. A negative one is an error, as is one past the end.
Expr RowsAt(Expr table, Expr positions) {
  const Expr past_end = table.builder().Size(table.dim(0));
  return Take(table, {Where(Apply(Op::kLess, positions, 0), past_end, positions)});
}

// [1, count], from `first` on.
Expr CountFrom(Expr first, const Dim& count) { return first + first.builder().Iota({1, count}); }

// Its `scale` has no effect in ONNX Runtime.
Expr RuntimeRotaryEmbedding(OnnxOp& op) {
  if (op.Flag("is_packed_batching")) throw Unsupported("packed batching is not supported");
  const Expr cos = op.InputOfRank(2, 2);
  const Expr sin = op.input(3, cos.shape());
  const int64_t rotated = op.Int("rotary_embedding_dim", 0);
  const bool merged = op.input().rank() == 3;
  const auto head_count = [&] {
    if (op.Int("num_heads", 0) != 0 || rotated != 0) return op.Positive("num_heads");
    return DivideEvenly(op.input().dim(2), cos.dim(1) * 2, "features").constant();
  };
  const Expr x = merged ? SplitHeads(op.input(), head_count()) : op.InputOfRank(0, 4);
  const Dim half = DivideEvenly(rotated == 0 ? x.dim(3) : rotated, 2, "rotated features");
  const Expr given = Cast(op.input(1), DType::kI64);
  const Expr positions = given.rank() < 2 ? CountFrom(Reshape(given, {}), x.dim(2))
                                          : Expand(given, {x.dim(0), x.dim(2)});
  const auto rows = [&](Expr table) { return RowsAt(Slice(table, 1, 0, half), positions); };
  const Expr y = Rotate(x, rows(cos), rows(sin), op.Flag("interleaved"));
  return merged ? MergeHeads(y) : y;
}

Heads ReadGroupedHeads(OnnxOp& op) {
  const int64_t count = op.Positive("num_heads");
  const int64_t shared = op.Positive("kv_num_heads");
  if (op.has_input(1) || op.has_input(2)) {
    const Expr query = SplitHeads(op.input(0), count);
    const Shape shape = {query.dim(0), query.dim(2), query.dim(3) * shared};
    return {query, SplitHeads(op.input(1, shape), shared), SplitHeads(op.input(2, shape), shared)};
  }
  // As columns, which the matmul in front can rotate in its epilogue.
  const Dim size = SplitHeads(op.input(), (Dim(shared) * 2 + count).constant()).dim(3);
  const auto heads = [&](int64_t first, int64_t taken) {
    return SplitHeads(Slice(op.input(), 2, size * first, size * taken), taken);
  };
  return {heads(0, count), heads(count, shared), heads(count + shared, shared)};
}

// Where the new rows go in a cache. It grows to `total_sequence_length`, unless it is longer.
class CachePlace {
 public:
  CachePlace(OnnxOp& op, const Heads& heads)
      : op_(op), added_(heads.query.dim(2)), start_(op.builder().Size(0)) {
    const Dim total = op.InputDim(6);
    const Dim past = op.has_input(3) ? op.InputOfRank(3, 4).dim(2) : 0;
    if (total == past + added_) {
      length_ = total;
    } else if (total.is_constant()) {
      length_ = FixedLength(total.constant(), past.constant());
    } else {
      // A cache whose size is given and whose use is not has a fixed capacity.
      length_ = past.constant();
      op.Assume(past - total);
      if (total != added_) op.Assume(total - added_ - 1);
    }
    // A prompt starts at 0, and `seqlens_k` then only says where its padding begins.
    is_prompt_ = total == added_;
    const Expr last = Cast(Reshape(op.input(5), {heads.query.dim(0), 1}), DType::kI64);
    if (is_prompt_) return;
    Builder& builder = op.builder();
    Expr first = last - builder.Size(added_ - 1);
    is_full_ = op.guesses_full_caches() && heads.query.dim(0) == 1 && !past.is_constant() &&
               total == past + added_ && op.Flag("do_rotary") && !op.has_input(9);
    if (is_full_)
      first = Where(Apply(Op::kEqual, first, builder.Size(past)), first, builder.Size(-1));
    // Reading it from a table makes a start at which the new rows do not fit an error.
    start_ = RowsAt(builder.Iota({length_ - added_ + 1}), first);
  }

  // Of the new tokens: [batch or 1, sequence].
  Expr positions() const { return CountFrom(start_, added_); }
  // The number of cached rows, to broadcast with heads.
  Expr start() const {
    if (is_full_) return op_.builder().Size(length_ - added_);
    return is_prompt_ ? start_ : Unsqueeze(start_, {2, 3});
  }
  bool is_lone_last_token() const { return is_full_ && added_ == 1; }

  // The cache in input `index`, then `added`, then zeros.
  Expr Append(int index, Expr added) const {
    const Expr zero = added.Literal(0);
    if (is_prompt_) return PadAxis(added, 2, 0, length_ - added_, zero);
    const Expr given =
        op_.input(index, {added.dim(0), added.dim(1), op_.input(3).dim(2), added.dim(3)});
    if (is_full_) return Concat({given, added}, 2);
    const Expr past = PadAxis(given, 2, 0, length_ - given.dim(2), zero);
    const Expr row = Positions(past, 2) - start();
    const Expr fresh =
        Where(Apply(Op::kLess, row, op_.builder().Size(added_)), Spread(added, row), zero);
    return Where(Apply(Op::kLess, row, 0), past, fresh);
  }

 private:
  int64_t FixedLength(int64_t total, int64_t past) const {
    const int64_t added = added_.constant();
    if (total < added) {
      throw InvalidInput("its total_sequence_length is ", total, ", less than its ", added,
                         " new tokens");
    }
    if (total - added > past) {
      throw InvalidInput("its total_sequence_length is ", total, ", more than its ", past,
                         " cached and ", added, " new tokens");
    }
    return std::max(past, total);
  }

  // For each row of the cache, the nearest of the new rows.
  Expr Spread(Expr added, Expr row) const {
    if (added_ == 0 || added_ == 1) return added_ == 1 ? added : added.Literal(0);
    const Expr nearest =
        Squeeze(Apply(Op::kMin, Apply(Op::kMax, row, 0), op_.builder().Size(added_ - 1)), {3});
    const Expr heads = op_.builder().Iota({added.dim(1), 1});
    return Take(added, {Positions(nearest, 0), heads, nearest});
  }

  OnnxOp& op_;
  Dim added_, length_;
  bool is_prompt_ = false;
  bool is_full_ = false;  // A guess, which the rotation's positions check.
  Expr start_;            // [batch, 1], or a scalar for a prompt.
};

void RotateHeads(OnnxOp& op, const CachePlace& place, Heads& heads) {
  const Expr table = op.InputOfRank(7, 2);
  const Expr positions =
      op.has_input(9) ? Slice(op.InputOfRank(9, 2), 1, 0, heads.query.dim(2)) : place.positions();
  const Expr cos = RowsAt(table, positions);
  const Expr sin = RowsAt(op.input(8, table.shape()), positions);
  const DType dtype = heads.query.dtype();
  const auto wide = [&](Expr x) { return Convert(x, Widened(dtype)); };
  for (Expr* x : {&heads.query, &heads.key})
    *x = Convert(Rotate(wide(*x), wide(cos), wide(sin), op.Flag("rotary_interleaved")), dtype);
}

Expr AttendCausally(OnnxOp& op, Heads heads, const CachePlace& place) {
  const Dim keys = heads.key.dim(2);
  // A sink is one more key, whose logit is given and whose value is zero.
  const bool has_sink = op.has_input(11) || op.Int("smooth_softmax", 0) == 1;
  if (has_sink) {
    for (Expr* x : {&heads.key, &heads.value}) *x = PadAxis(*x, 2, 0, 1, x->Literal(0));
  }
  Expr scores = CapScores(op, Scores(op, heads));
  if (op.has_input(10)) {
    const Expr bias = op.InputOfRank(10, 4);
    scores = AddBias(scores, PadAxis(bias, 3, 0, scores.dim(3) - bias.dim(3), bias.Literal(0)));
  }
  const Expr lead = Lead(scores, place.start());
  if (!place.is_lone_last_token()) scores = Keep(Apply(Op::kLessOrEqual, lead, 0), scores);
  if (op.Int("local_window_size", -1) != -1) {
    const Expr outside = op.builder().Size(-op.Positive("local_window_size"));
    scores = Keep(Apply(Op::kGreater, lead, outside), scores);
  }
  if (has_sink) {
    const Expr sink =
        op.has_input(11) ? AlongAxis(op.input(11, {scores.dim(1)}), 1, 4) : scores.Literal(0);
    scores = Where(Apply(Op::kLess, Positions(scores, 3), op.builder().Size(keys)), scores,
                   Convert(sink, scores.dtype()));
  }
  return MergeHeads(WeightedValues(Softmax(scores, {3}), heads));
}

Results GroupQueryAttention(OnnxOp& op) {
  for (int index = 12; index < op.input_count(); ++index) {
    if (op.has_input(index))
      throw Unsupported("quantized caches and norms of the queries and keys are not supported");
  }
  if (!op.Flag("causal", true)) throw Unsupported("it is supported only with a causal mask");
  Heads heads = ReadGroupedHeads(op);
  const CachePlace place(op, heads);
  if (op.Flag("do_rotary")) RotateHeads(op, place, heads);
  heads.key = place.Append(3, heads.key);
  heads.value = place.Append(4, heads.value);
  return {AttendCausally(op, heads, place), heads.key, heads.value};
}

}  // namespace

void AddGroupQueryAttention(LoweringTable& table) {
  table.Add("com.microsoft.GroupQueryAttention", Form::kComposite, GroupQueryAttention);
  table.Add("com.microsoft.RotaryEmbedding", Form::kWidened, RuntimeRotaryEmbedding);
}

}  // namespace opf
