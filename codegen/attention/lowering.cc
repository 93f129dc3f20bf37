#include "codegen/attention/lowering.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "codegen/attention/cost.h"
#include "codegen/attention/masks.h"
#include "codegen/matmul/choice.h"
#include "codegen/matmul/split_fp32.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

constexpr size_t kMostAttentionViews = 16;

using KnownKeyRanges = std::map<std::tuple<std::vector<Mask>, int64_t, bool>, KeyRanges>;

// The elements that computing `value` from as far back as pays would load.
int64_t LeastLoads(const Value* value, int depth) {
  const Node& node = *value->producer;
  if (node.op == Op::kIota || IsLiteral(value)) return 0;
  const bool is_cheap = IsView(node.op) || (IsElementwise(node.op) && Info(node.op).cost == 1);
  if (depth == 0 || !is_cheap) return value->type.elements();
  int64_t loads = 0;
  for (const Value* operand : node.operands) loads += LeastLoads(operand, depth - 1);
  return std::min(loads, value->type.elements());
}

// Such as a mask from positions, which is far larger than what it follows from.
bool IsBetterComputedInPlace(const Value* value) {
  constexpr int kDepth = 8;
  return value->constant() == nullptr &&
         (IsView(value->producer->op) || LeastLoads(value, kDepth) * 4 <= value->type.elements());
}

class AttentionLowering {
 public:
  AttentionLowering(Graph& graph, Node& matmul, const AttentionMatch& match, Origins origins,
                    const PassOptions& options)
      : graph_(graph),
        options_(options),
        isolated_(options.switches.isolated),
        matmul_(matmul),
        match_(match),
        masked_(PeelMasks(match)),
        origins_(std::move(origins)),
        builder_(graph, matmul, origins_),
        dtype_(matmul.operands[0]->dtype()),
        keys_(match.logits->shape().back().constant()),
        scale_(match.scores->matmul().alpha * masked_.scale.value_or(1)) {
    for (const Node* node : match.members) {
      const Shape& shape = node->result()->shape();
      if (shape.size() >= 2 && shape.back() == keys_)
        queries_ = std::gcd(queries_, shape.end()[-2].constant());
    }
    heads_ = match.logits->type.elements() / keys_ / queries_;
  }

  void Lower(KnownKeyRanges& known_ranges) {
    const Node& first = *match_.scores;
    const Expr queries = Operand(first, 0, first.matmul().transpose_a, &scale_);
    const Expr keys = Operand(first, 1, !first.matmul().transpose_b, &scale_);
    const Expr values = Operand(matmul_, 1, matmul_.matmul().transpose_b, nullptr);
    const Expr scores =
        Inside(Op::kMatMul, {queries, keys}, {DType::kF32, {heads_, queries_, keys_}},
               attr::MatMul{.alpha = scale_, .transpose_b = true}, Role::kScores);
    const Expr weights = Softmax(Logits(scores, known_ranges));
    const Expr sums = Inside(Op::kMatMul, {Retyped(weights, dtype_), values},
                             {DType::kF32, {heads_, queries_, values.dim(2)}}, attr::MatMul{},
                             Role::kWeightedValues);
    Finish(sums);
  }

 private:
  // Nothing inside the fusion is folded, so that it keeps its form.
  Expr Inside(Op op, std::vector<Value*> operands, const Type& type, Attributes attributes = {},
              Role role = {}) {
    Node& node = builder_.EmitNode(op, std::move(operands), std::move(attributes), {type});
    node.role = std::max(role, Role::kInAttention);
    return builder_.Wrap(node.result());
  }
  Expr Inferred(Op op, std::vector<Value*> operands, Attributes attributes = {}, Role role = {}) {
    const Type type = InferType(op, operands, attributes, {});
    return Inside(op, std::move(operands), type, std::move(attributes), role);
  }
  Expr Viewed(Op op, Value* x, const Shape& shape, Role role = {}) {
    return Inside(op, {x}, {x->dtype(), shape}, {}, role);
  }
  Expr Retyped(Expr x, DType dtype) {
    return x.dtype() == dtype ? x : Inside(Op::kConvert, {x}, {dtype, x.shape()});
  }
  void Absorb(const Node& node) {
    Merge(origins_, node.origins);
    builder_.set_origins(origins_);
  }
  // A view keeps its origins to itself, since it may be the end of another kernel's matmul.
  Expr Repeated(const Node& node, std::vector<Value*> operands, DType dtype) {
    if (!IsView(node.op)) Absorb(node);
    const Expr copy = Inside(node.op, std::move(operands), {dtype, node.result()->shape()},
                             node.attributes, node.role);
    Merge(copy->producer->origins, node.origins);
    return copy;
  }

  // One side of a matmul as [heads, rows, columns], before any of it is inside the fusion.
  Expr AsHeads(const Node& matmul, int side, bool is_transposed) {
    Expr x = builder_.Wrap(matmul.operands[side]);
    Ints order = Range(0, x.rank());
    if (is_transposed) std::swap(order.end()[-2], order.back());
    x = PadToMultiple(Transpose(x, order), kTileAlignment / ByteWidth(dtype_));
    const MatMulShape shape = MeasureMatMul(matmul);
    Shape whole = shape.batch;
    whole.insert(whole.end(), {x.dim(-2), x.dim(-1)});
    x = Expand(x, whole);
    if (side == 0) return Reshape(x, {heads_, queries_, x.dim(-1)});
    const Dim matrices = Product(shape.batch);
    const Dim repeats = shape.m.constant() / queries_;
    return Reshape(
        Expand(Reshape(x, {matrices, 1, keys_, x.dim(-1)}), {matrices, repeats, keys_, x.dim(-1)}),
        {heads_, keys_, x.dim(-1)});
  }

  // Reads through as many views as the kernel can. With `scale`, factors on the way move into that.
  Expr Operand(const Node& matmul, int side, bool is_transposed, double* scale) {
    Value* value = AsHeads(matmul, side, is_transposed);
    HeadTensor tensor{.rows = value->shape()[1].constant(),
                      .columns = value->shape()[2].constant()};
    std::vector<const Node*> passed;
    struct {
      Value* source;
      size_t passed;
      double factor;
    } best{value, 0, 1};
    for (double factor = 1; value != nullptr && passed.size() < kMostAttentionViews;) {
      if (ByteWidth(value->dtype()) < ByteWidth(dtype_)) break;
      if (tensor.Pitch(heads_, dtype_)) best = {value, passed.size(), factor};
      if (isolated_.IncludesAny(value->producer->origins)) break;
      const Node& node = *passed.emplace_back(value->producer);
      if (IsView(node.op) && node.op != Op::kReshape) tensor.to_buffer.push_back(ViewMap(node));
      if (IsView(node.op) || node.op == Op::kConvert) {
        value = node.operands[0];
      } else {
        value = scale == nullptr ? nullptr : Unscaled(value, factor);
      }
    }
    if (scale != nullptr) *scale *= best.factor;
    // A change of type belongs with the kernel that computes the value.
    Builder before(graph_, matmul_, best.source->producer->origins);
    Expr x = builder_.Wrap(sources_.emplace_back(Convert(before.Wrap(best.source), dtype_)));
    for (const Node* node : std::span(passed).first(best.passed) | std::views::reverse) {
      if (IsView(node->op)) {
        x = Repeated(*node, {x}, dtype_);
      } else {
        Absorb(*node);
      }
    }
    return x;
  }

  // A constant that every tile would read or compute. It is prepared once, in the scores' layout.
  bool IsTableOfScores(const Value* value) const {
    constexpr int64_t kMostElements = 1 << 24;
    constexpr int kDepth = 8;
    const Shape& shape = value->shape();
    const Op op = value->producer->op;
    return !has_plain_tiles_ && value->dtype() == dtype_ && IsHalf(dtype_) && shape.size() >= 2 &&
           shape.back() == keys_ && shape.end()[-2] == queries_ && queries_ > 1 &&
           op != Op::kExpand && op != Op::kReshape && value->type.elements() <= kMostElements &&
           !match_.Follows(value) && IsWeight(value) && LeastLoads(value, kDepth) > 0;
  }

  // As TMA needs its rows.
  Value* WithWholeVectors(Expr table) {
    const Expr padded = PadToMultiple(table, kTileAlignment / ByteWidth(dtype_));
    if (padded.shape() == table.shape()) return table;
    return Inside(Op::kSlice, {padded}, table->type,
                  attr::Slice{Shape(table.rank(), 0), Ints(table.rank(), 1)});
  }

  Value* Copied(Value* value) {
    const auto found = copies_.find(value);
    if (found != copies_.end()) return found->second;
    if (IsTableOfScores(value)) return copies_[value] = WithWholeVectors(builder_.Wrap(value));
    if (!match_.Follows(value) &&
        (!IsBetterComputedInPlace(value) || isolated_.IncludesAny(value->producer->origins))) {
      return value;
    }
    std::vector<Value*> operands = value->producer->operands;
    for (Value*& operand : operands) operand = Copied(operand);
    return copies_[value] = Repeated(*value->producer, std::move(operands), value->dtype());
  }

  // Reading a whole input once more would cost more than skipping tiles saves.
  bool HasKeyRanges() const {
    return !masked_.masks.empty() && std::ranges::none_of(masked_.masks, [&](const Mask& mask) {
      return mask.term->producer->op == Op::kInput && mask.term->shape() == masked_.shape &&
             heads_ > 1;
    });
  }

  // Hidden tiles can be skipped only once all queries, keys and values have been bounded. That
  // takes a pass over them, unless a GEMM does it as it stores them.
  bool PaysToSkip() const {
    if (options_.always_skips_hidden_keys) return true;
    const DeviceDescription& device = options_.device;
    double bounding_us = 0;
    bool has_projections = false;
    for (const Value* source : DistinctSources()) {
      const bool is_projected = IsStoredByGemm(source, options_);
      if (!is_projected) bounding_us += device.StreamingUs(source->type.bytes());
      // The projections become one GEMM, with one bound.
      if (!is_projected || !std::exchange(has_projections, true))
        bounding_us += device.rates().launch_us;
    }
    const AttentionSizes sizes{heads_, queries_, keys_, MeasureMatMul(*match_.scores).k.constant(),
                               matmul_.result()->shape().back().constant()};
    return SavedBySkippingUs(sizes, dtype_, options_) > bounding_us;
  }

  std::vector<Value*> DistinctSources() const {
    std::vector<Value*> distinct;
    for (Value* source : sources_) {
      if (std::ranges::count(distinct, source) == 0) distinct.push_back(source);
    }
    return distinct;
  }

  // Whether hidden keys may go unread: all is finite, and no score can overcome the masks.
  Expr Trusted(const Shape& shape) {
    std::optional<Expr> largest;
    for (Value* source : DistinctSources()) {
      Builder before(graph_, matmul_, source->producer->origins);
      Value* own = before.Emit(Op::kMagnitudeBound, {source});
      largest = largest ? Inferred(Op::kMax, {*largest, own}) : builder_.Wrap(own);
    }
    const auto depth = static_cast<double>(MeasureMatMul(*match_.scores).k.constant());
    const double limit = std::sqrt(LargestHiddenLogit(masked_) / (std::abs(scale_) * depth));
    const Expr is_trusted =
        Inferred(Op::kLess, {*largest, largest->Literal(std::min(limit, 1e30))});
    return Viewed(Op::kExpand, is_trusted, shape, Role::kIsTrustedRange);
  }

  Expr Logits(Expr scores, KnownKeyRanges& known_ranges) {
    const bool may_be_plain = masked_.scale && scale_ > 0 && !HasBias(masked_);
    if (may_be_plain && masked_.masks.empty()) return scores;
    has_plain_tiles_ = may_be_plain && HasKeyRanges();
    Value* scaled = masked_.scale ? masked_.unmasked : match_.scores->result();
    copies_[scaled] = Retyped(Viewed(Op::kReshape, scores, scaled->shape()), scaled->dtype());
    if (Value* filled = FilledKeys(match_)) {
      Value* own = Viewed(Op::kReshape, Copied(filled), filled->shape(), Role::kFilledKeys);
      copies_[filled] = own;
    }
    const Shape& shape = masked_.shape;
    Expr logits = Viewed(Op::kReshape, Retyped(builder_.Wrap(Copied(match_.logits)), DType::kF32),
                         shape, Role::kLogits);
    const bool skips = HasKeyRanges() && MasksSeeFiniteScores(masked_, match_) && PaysToSkip();
    if (skips || (HasKeyRanges() && may_be_plain)) {
      const auto [known, is_new] =
          known_ranges.try_emplace({masked_.masks, keys_, masked_.scale.has_value()});
      if (is_new) {
        Builder before(graph_, matmul_, match_.logits->producer->origins);
        known->second = ComputeKeyRanges(before, masked_);
      }
      const KeyRanges& ranges = known->second;
      const auto part = [&](size_t i) {
        return Viewed(Op::kExpand, ranges[i], shape, kKeyRangeRoles[i]);
      };
      const Expr key = Inside(Op::kCast, {Inside(Op::kIota, {}, {DType::kI64, {keys_}})},
                              {DType::kI32, {keys_}});
      const Expr is_in_range = Inferred(Op::kAnd, {Inferred(Op::kLessOrEqual, {part(0), key}),
                                                   Inferred(Op::kLess, {key, part(1)})});
      if (may_be_plain) {
        logits = Inferred(Op::kWhere, {Inferred(Op::kAnd, {is_in_range, part(2)}),
                                       Viewed(Op::kReshape, scores, shape), logits});
      }
      if (skips) {
        const Expr is_skipped =
            Inferred(Op::kAnd, {Inferred(Op::kNot, {is_in_range}), Trusted(shape)});
        logits = Inferred(Op::kWhere, {is_skipped, logits.Literal(-HUGE_VAL), logits});
      }
    }
    return Viewed(Op::kReshape, logits, scores.shape());
  }

  Expr Softmax(Expr logits) {
    const Expr top = Inferred(Op::kReduceMax, {logits}, attr::Reduce{{2}});
    const Expr powers = Inferred(Op::kExp, {Inferred(Op::kSub, {logits, top})});
    const Expr weights =
        Inferred(Op::kDiv, {powers, Inferred(Op::kReduceSum, {powers}, attr::Reduce{{2}})});
    if (match_.zeroes == Zeroes::kNone) return weights;
    const Expr is_zero = match_.zeroes == Zeroes::kNaNRows
                             ? Inferred(Op::kIsNaN, {weights})
                             : Inferred(Op::kEqual, {top, top.Literal(-HUGE_VAL)});
    return Inferred(
        Op::kWhere, {is_zero, weights.Literal(0), weights}, {},
        match_.zeroes == Zeroes::kNaNRows ? Role::kZeroesNaNRows : Role::kZeroesBlindRows);
  }

  void Finish(Expr weighted_values) {
    const Type& type = matmul_.result()->type;
    Expr result = Convert(weighted_values, type.dtype);
    result = Reshape(Slice(result, 2, 0, type.shape.back()), type.shape);
    if (matmul_.matmul().alpha != 1) result = result * matmul_.matmul().alpha;
    if (matmul_.operands.size() == 3) result = result + builder_.Wrap(matmul_.operands[2]);
    Graph::ReplaceUses(matmul_.result(), result);
  }

  Graph& graph_;
  const PassOptions& options_;
  const NodeNames& isolated_;
  Node& matmul_;
  const AttentionMatch& match_;
  const MaskedScores masked_;
  Origins origins_;
  Builder builder_;
  DType dtype_;
  int64_t heads_ = 0, queries_ = 0, keys_;
  double scale_;
  bool has_plain_tiles_ = false;  // Their logits are the scaled scores.
  std::vector<Value*> sources_;   // Of the queries, the keys and the values.
  absl::flat_hash_map<const Value*, Value*> copies_;
};

std::string WhyNoLargeHeads(const Node& matmul, const AttentionMatch& match,
                            const PassOptions& options) {
  const std::string heads = absl::StrCat("heads of over ", kMostOfSmallHead, " elements ");
  const DType dtype = matmul.operands[0]->dtype();
  if (!options.uses_wgmma() || !IsHalf(dtype)) return heads + "need 16 bits and Hopper's wgmma";
  const MatMulShape shape = MeasureMatMul(matmul);
  const AttentionSizes sizes{Product(shape.batch).constant(), shape.m.constant(),
                             shape.k.constant(), MeasureMatMul(*match.scores).k.constant(),
                             shape.n.constant()};
  if (options.matmul_backend == MatMulBackend::kGenerated ||
      PaysToFuseLargeHeads(sizes, dtype, !PeelMasks(match).masks.empty(), options))
    return {};
  return absl::StrCat(heads, "are predicted to be faster unfused at this size. ",
                      SpellOption("products", "generated"), " fuses them");
}

std::string WhyNotFused(const Node& matmul, const AttentionMatch& match,
                        const PassOptions& options) {
  constexpr int64_t kMostRows = int64_t{1} << 28;
  if (!match.obstacle.empty()) return match.obstacle;
  if (options.switches.disabled_emitters.contains("attention"))
    return SpellOption("disable-emitter") + " turns it off";
  if (options.strict) return SpellOption("strict") + " keeps the order of a softmax's roundings";
  if (!options.device.architecture().has_mma) return "its kernel needs sm_80 or later";
  if (Widened(matmul.operands[0]->dtype()) != DType::kF32) return "tensor cores take no fp64";
  const int64_t depth = MeasureMatMul(*match.scores).k.constant();
  const int64_t width = matmul.result()->shape().back().constant();
  if (depth == 0 || std::max(depth, width) > kMostOfLargeHead)
    return absl::StrCat("a head has from 1 to ", kMostOfLargeHead, " elements");
  const int64_t keys = match.logits->shape().back().constant();
  if (keys == 0) return "it has no keys";
  if (std::max(keys, match.logits->type.elements() / keys) > kMostRows)
    return absl::StrCat("a kernel takes at most ", kMostRows, " queries or keys");
  return IsLargeHead(depth, width) ? WhyNoLargeHeads(matmul, match, options) : "";
}

// A mask may have become the first matmul's addend.
void SplitAddend(Graph& graph, Node& scores) {
  Builder builder(graph, scores, scores.origins);
  const Expr bare = builder.Emit(Op::kMatMul, {scores.operands[0], scores.operands[1]},
                                 scores.attributes, scores.result()->type);
  Graph::ReplaceUses(scores.result(), bare + builder.Wrap(scores.operands[2]));
}

}  // namespace

void LowerAttention(Graph& graph, PassContext& context) {
  KnownKeyRanges known_ranges;
  for (Node& node : graph.nodes()) {
    std::optional<AttentionMatch> match = MatchAttention(node);
    if (!match) continue;
    Origins origins = node.origins;
    for (const Node* member : match->members) Merge(origins, member->origins);
    if (std::string reason = WhyNotFused(node, *match, context.options); !reason.empty()) {
      context.remarks.push_back({Remark::Kind::kDeclined, std::string(step::kAttention),
                                 std::move(origins), std::move(reason)});
      continue;
    }
    if (!context.Decide(step::kAttention, origins)) continue;
    if (match->scores->operands.size() == 3) {
      SplitAddend(graph, *match->scores);
      match = MatchAttention(node);
    }
    if (match && match->obstacle.empty())
      AttentionLowering(graph, node, *match, std::move(origins), context.options)
          .Lower(known_ranges);
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
