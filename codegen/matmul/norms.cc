#include "codegen/matmul/norms.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "codegen/matmul/choice.h"
#include "codegen/matmul/norm_match.h"
#include "codegen/matmul/tilings.h"
#include "ir/graph/builder.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"
#include "passes/fusion/region.h"

namespace opf {
namespace {

constexpr int kMostSteps = 8;
constexpr int64_t kShortRun = 32;

Expr RowMean(Expr x) {
  return Reduce(Op::kReduceSum, x, {x.rank() - 1}) / static_cast<double>(x.dim(-1).constant());
}

Expr Standardized(Expr x, const attr::Norm& norm) {
  Expr wide = Convert(x, DType::kF32);
  if (norm.centers) wide = wide - RowMean(wide);
  const Expr root = Apply(Op::kSqrt, RowMean(wide * wide) + norm.epsilon);
  return Convert(wide * Apply(Op::kReciprocal, root), x.dtype());
}

Expr RowOf(Builder& builder, const std::vector<double>& numbers) {
  return builder.Constant(Tensor::Of(DType::kF32, {std::ssize(numbers)}, numbers));
}

double LargestMagnitude(const std::vector<double>& numbers) {
  double largest = 0;
  for (const double number : numbers)
    largest = std::isnan(number) ? INFINITY : std::max(largest, std::abs(number));
  return largest;
}

// Nothing else needs them as they are, and they are not packed.
bool AreOwnWeights(const Value* weights) {
  return weights->users.size() == 1 &&
         WalkProducers(weights, kMostSteps, [](const Node& node) {
           if (node.result()->users.size() > 1 && !IsLiteral(node.result())) return Visit::kFound;
           if (node.op == Op::kConstant) return Visit::kStop;
           return IsView(node.op) || node.op == Op::kConcat || node.op == Op::kPad ? Visit::kFollow
                                                                                   : Visit::kFound;
         }).found_none();
}

bool IsLayerOf(const Node& node, const Value* rows, const PassOptions& options) {
  return node.op == Op::kMatMul && BeforeReshapes(node.operands[0]) == rows &&
         !node.matmul().transpose_a && node.operands[0]->shape().back() == rows->shape().back() &&
         node.operands[1]->type.rank() == 2 && AreOwnWeights(node.operands[1]) &&
         (node.operands.size() == 2 || IsWeight(node.operands[2])) &&
         TakesGeneratedEpilogue(node, options.For(node.origins));
}

// A matmul's epilogue can finish the norm for it.
bool IsResidualSum(const Node& node) {
  return node.op == Op::kAdd && std::ranges::any_of(node.operands, [](const Value* operand) {
           while (operand->producer->op == Op::kConvert || operand->producer->op == Op::kReshape)
             operand = operand->producer->operands[0];
           return operand->producer->op == Op::kMatMul;
         });
}

// None if it has another reader than these and residual sums.
std::vector<Node*> LayersBehind(const Value* y, const PassOptions& options) {
  std::vector<Node*> layers;
  const Walked readers = WalkUsers(y, kMostSteps, [&](const Node& node) {
    if (node.op == Op::kReshape || node.op == Op::kConvert) return Visit::kFollow;
    if (!IsLayerOf(node, y, options)) return IsResidualSum(node) ? Visit::kStop : Visit::kFound;
    layers.push_back(&*node.position);
    return Visit::kStop;
  });
  return readers.found_none() ? layers : std::vector<Node*>();
}

bool FeedsResidual(const Value* y) {
  return WalkUsers(y, kMostSteps, [](const Node& node) {
           return IsResidualSum(node)
                      ? Visit::kFound
                      : FollowIf(node.op == Op::kReshape || node.op == Op::kConvert);
         }).found != nullptr;
}

// The new weights are in a unit that puts the largest near the end of fp16's range. So none
// overflows, and a small gain makes none subnormal.
Expr UnitOfWeights(Expr weights, const NormMatch& match) {
  const Expr sizes = Apply(Op::kAbs, weights);
  const Expr finite = Where(Apply(Op::kLess, sizes, INFINITY), sizes, sizes.Literal(0));
  const Expr largest = Reduce(Op::kReduceMax, Reduce(Op::kReduceMax, finite, {1}), {0});
  return Apply(Op::kMax, Reshape(largest, {}) * (LargestMagnitude(match.gain) * 0x1p-14), 0x1p-100);
}

void FoldIntoLayer(Graph& graph, Node& layer, Value* rows, const NormMatch& match) {
  Builder builder(graph, layer, layer.origins);
  const attr::MatMul& attributes = layer.matmul();
  const Expr given = builder.Wrap(layer.operands[1]);
  const Expr weights = Convert(attributes.transpose_b ? given : SwapLastAxes(given), DType::kF32);
  const Expr unit = UnitOfWeights(Convert(given, DType::kF32), match);
  Expr folded = weights * RowOf(builder, match.gain) / unit;
  if (match.norm.centers) folded = folded - RowMean(folded);
  const Expr a = Reshape(builder.Wrap(rows), layer.operands[0]->shape());
  Expr sums = builder.Emit(Op::kMatMul, {a, Convert(folded, given.dtype())},
                           attr::MatMul{.transpose_b = true}, {DType::kF32}) *
              (unit * attributes.alpha);
  std::optional<Expr> bias;
  if (layer.operands.size() == 3) bias = Convert(builder.Wrap(layer.operands[2]), DType::kF32);
  if (LargestMagnitude(match.shift) > 0) {
    const Expr shifts = Reduce(Op::kReduceSum, weights * RowOf(builder, match.shift), {1});
    const Expr shift = Reshape(shifts, {weights.dim(0)}) * attributes.alpha;
    bias = bias ? *bias + shift : shift;
  }
  Graph::ReplaceUses(layer.result(), Convert(bias ? sums + *bias : sums, layer.result()->dtype()));
}

// The input that `x` is, or the anchor whose kernel can end with it. Without one, the norm's kernel
// is needed anyway, as for a sum of slices or of embeddings.
const Node* WhatStores(const Value* x) {
  constexpr int kMostEpilogueSteps = 16;
  return WalkProducers(x, kMostEpilogueSteps,
                       [&](const Node& node) {
                         const Value* result = node.result();
                         if (result->type.elements() != x->type.elements() ||
                             (result != x && result->users.size() > 1 && node.op != Op::kInput))
                           return Visit::kStop;
                         if (IsGemm(node.op) || node.op == Op::kMatMul || node.op == Op::kFusion ||
                             node.op == Op::kPackedMatMul || IsConv(node.op) ||
                             (node.op == Op::kInput && result == x))
                           return Visit::kFound;
                         return FollowIf(
                             IsElementwise(node.op) || node.op == Op::kReshape ||
                             (node.op == Op::kTranspose && IsConv(node.operands[0]->producer->op)));
                       })
      .found;
}

// Adding these up again costs less than their norm's kernel, however many there are.
bool HasShortRows(const Value* x) {
  constexpr int64_t kShortRow = 384;
  return x->shape().back().constant() <= kShortRow;
}

double NormKernelUs(const Value* x, const DeviceDescription& device) {
  return 2 * static_cast<double>(x->type.bytes()) / device.rates().gemm.l2_bytes_per_us;
}

// Each tile of a large matmul loads the sums of all runs again, so there must be few. The tiles
// that store `x` then hold whole runs, which may cost half of what the norm's kernel would.
std::optional<int64_t> LongRunOf(const Value* x, const Node& producer, const PassOptions& options) {
  constexpr int64_t kLeastElementsOfSm = 128 << 7;
  const DeviceDescription& device = options.device;
  const int64_t length = x->shape().back().constant();
  if (length <= kMostChainedColumns || producer.result()->shape().back() != length ||
      x->type.elements() < kLeastElementsOfSm * device.multiprocessors)
    return std::nullopt;
  GemmProblem problem = GemmProblem::Bare(GemmForm::k16Bit, 1, x->type.elements() / length, length,
                                          ReductionLength(producer));
  const auto time_us = [&] {
    return device.CyclesToUs(
        PredictCycles(problem, ChooseGemmTilings(problem, options)[0], device));
  };
  const double most_us = time_us() + NormKernelUs(x, device) / 2;
  for (const int64_t run : {192, 128}) {
    problem.column_grain = run;
    if (length % run == 0 && time_us() <= most_us) return run;
  }
  return std::nullopt;
}

// Long rows need the sums that the matmul in front leaves. That saves a launch, and slows both
// matmuls by a share of their time. So the choice depends on the sizes, and plans that share their
// weights cannot make it. Small matmuls lose more to a mean than the norm's kernel takes, and large
// ones to a residual that needs the norm's result.
bool PaysToFold(const NormMatch& match, const std::vector<Node*>& layers, bool has_residual,
                const PassOptions& options) {
  if (HasShortRows(match.x)) return true;
  const int64_t length = match.x->shape().back().constant();
  const Node* producer = WhatStores(match.x);
  if (options.shares_weights || length % kShortRun != 0 || producer == nullptr ||
      !WantsGemm(*producer, options) || producer->result()->shape().back() != length)
    return false;
  if (ChooseGemm(*producer, producer->operands[0], options).split_k.slices > 1) return false;
  double time_us = 0;
  for (const Node* layer : layers) {
    if (!WantsGemm(*layer, options)) return false;
    const SplitK split_k = ChooseGemm(*layer, layer->operands[0], options).split_k;
    time_us += split_k.slices == 1 ? split_k.time_us : INFINITY;
  }
  if (LongRunOf(match.x, *producer, options))
    return !has_residual && options.device.rates().gemm.long_runs_share * time_us <
                                NormKernelUs(match.x, options.device) / 2;
  return !match.norm.centers && time_us < options.device.rates().gemm.longest_with_norm_us;
}

void FoldNorm(Graph& graph, Value* y, PassContext& context) {
  constexpr double kLargestFactor = 65504;
  const std::optional<NormMatch> match = MatchNorm(y);
  if (!match || IsWeight(y) || y->shape().back().constant() % 8 != 0 ||
      std::max(LargestMagnitude(match->gain), LargestMagnitude(match->shift)) > kLargestFactor)
    return;
  const std::vector<Node*> layers = LayersBehind(y, context.options);
  Origins origins;
  for (const Node* node : WalkProducers(y, 4 * kMostSteps, [&](const Node& any) {
                            return FollowIf(any.result() != match->x);
                          }).followed)
    Merge(origins, node->op == Op::kConstant ? Origins() : node->origins);
  Origins involved = origins;
  for (const Node* layer : layers) Merge(involved, layer->origins);
  if (layers.empty() || !PaysToFold(*match, layers, FeedsResidual(y), context.options) ||
      !context.Decide(step::kNormIntoWeights, std::move(involved)))
    return;
  Builder builder(graph, *y->producer, std::move(origins));
  const Expr rows = Standardized(builder.Wrap(match->x), match->norm);
  rows->producer->role = Role::kStandardized;
  for (Node* layer : layers) FoldIntoLayer(graph, *layer, rows, *match);
  Expr residual = Convert(rows, DType::kF32) * RowOf(builder, match->gain);
  if (LargestMagnitude(match->shift) > 0) residual = residual + RowOf(builder, match->shift);
  Graph::ReplaceUses(y, Convert(residual, y->dtype()));
}

// Rows are innermost, so that a warp's stores and loads fill whole sectors.
Value* RunSumsOf(Graph& graph, const NormMatch& match, int64_t run, const Origins& origins) {
  Value* x = BeforeReshapes(match.x);
  Builder builder(graph, *std::next(x->producer->position), origins);
  const int64_t length = match.x->shape().back().constant();
  const Shape shape = {1, x->type.elements() / length, length / run, run};
  const Expr runs = Convert(Transpose(Reshape(builder.Wrap(x), shape), {0, 2, 1, 3}), DType::kF32);
  Expr factors = runs;
  if (match.norm.centers) {
    const Tensor squares = Tensor::Of(DType::kBool, {2, 1, 1, 1}, std::vector<double>{1, 0});
    factors = Where(builder.Constant(squares), runs, runs.Literal(1));
  }
  const Expr sums = Reduce(Op::kReduceSum, runs * factors, {3});
  sums->producer->role = Role::kRunSums;
  return sums;
}

// It is a kernel of its own, so that the weights are prepared alike in plans that do not need it.
Value* TotalsOf(Builder& builder, Node& gemm) {
  const Expr wide = Convert(builder.Wrap(gemm.operands[1]), DType::kF32);
  const Expr totals = Reduce(Op::kReduceSum, wide, {2});
  if (totals->constant() != nullptr) return totals;
  const Region region{.nodes = {wide->producer, totals->producer},
                      .inputs = {gemm.operands[1]},
                      .outputs = {totals}};
  return Outline(builder.graph(), region, gemm, EmitterKind::kRow).result();
}

// Gives the statistics.
Expr TakeIntoGemm(Builder& builder, Node& gemm, const NormMatch& match, Value* run_sums) {
  const Expr a = Reshape(builder.Wrap(match.x), gemm.operands[0]->shape());
  std::vector<Value*> known = {a};
  if (run_sums != nullptr) known.push_back(run_sums);
  const Expr statistics = builder.Emit(Op::kRowStatistics, std::move(known), match.norm);
  std::vector<Value*> operands = {a, gemm.operands[1], statistics};
  if (match.norm.centers) operands.push_back(TotalsOf(builder, gemm));
  Graph::ReplaceUses(gemm.result(), builder.Emit(Op::kNormedGemm, operands, gemm.attributes));
  return statistics;
}

using KnownRunSums = absl::flat_hash_map<const Value*, Value*>;

void StandardizeInGemm(Graph& graph, Node& gemm, PassContext& context, KnownRunSums& known) {
  Value* rows = BeforeReshapes(gemm.operands[0]);
  if (rows->producer->role != Role::kStandardized || gemm.operands[0]->shape()[0] != 1) return;
  const std::optional<NormMatch> match = MatchNorm(rows);
  Origins involved = rows->producer->origins;
  Merge(involved, gemm.origins);
  const Node* producer = match ? WhatStores(match->x) : nullptr;
  if (producer == nullptr || !context.Decide(step::kNormInGemm, involved)) return;
  Builder builder(graph, gemm, std::move(involved));
  const auto [sums, is_new] = known.try_emplace(rows);
  if (is_new) {
    const std::optional<int64_t> run =
        producer->op == Op::kGemm ? LongRunOf(match->x, *producer, context.options) : std::nullopt;
    if (run || !HasShortRows(match->x))
      sums->second = RunSumsOf(graph, *match, run.value_or(kShortRun), rows->producer->origins);
  }
  const Expr statistics = TakeIntoGemm(builder, gemm, *match, sums->second);
  const auto residual = std::ranges::find(rows->users, Op::kConvert, &Node::op);
  if (residual == rows->users.end()) return;
  builder.set_origins(rows->producer->origins);
  Shape column = rows->shape();
  column.back() = 1;
  const auto statistic = [&](int which) { return Reshape(Slice(statistics, 2, which, 1), column); };
  Graph::ReplaceUses((*residual)->result(),
                     (Convert(builder.Wrap(match->x), DType::kF32) - statistic(0)) * statistic(1));
}

bool FoldsNorms(const PassOptions& options) { return options.uses_wgmma() && !options.strict; }

}  // namespace

void FoldNormsIntoWeights(Graph& graph, PassContext& context) {
  if (!FoldsNorms(context.options)) return;
  std::vector<Value*> inputs;
  absl::flat_hash_set<const Value*> seen;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kMatMul && seen.insert(BeforeReshapes(node.operands[0])).second)
      inputs.push_back(BeforeReshapes(node.operands[0]));
  }
  for (Value* y : inputs) FoldNorm(graph, y, context);
  graph.EraseDeadNodes();
}

void StandardizeInGemms(Graph& graph, PassContext& context) {
  if (!FoldsNorms(context.options)) return;
  std::vector<Node*> gemms;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kGemm && node.operands.size() == 2) gemms.push_back(&node);
  }
  const int decisions = context.decisions;
  KnownRunSums known;
  for (Node* gemm : gemms) StandardizeInGemm(graph, *gemm, context, known);
  if (context.decisions == decisions) return;
  graph.Sort();
  graph.EraseDeadNodes();
}

}  // namespace opf
