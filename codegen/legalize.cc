#include "codegen/legalize.h"

#include <algorithm>

#include "codegen/attention/lowering.h"
#include "codegen/attention/odd_heads.h"
#include "codegen/conv/lowering.h"
#include "codegen/conv/plane_reductions.h"
#include "codegen/emitters.h"
#include "codegen/indexing/lowering.h"
#include "codegen/library/lowering.h"
#include "codegen/loop/lowering.h"
#include "codegen/matmul/conv_parts.h"
#include "codegen/matmul/gathered_weights.h"
#include "codegen/matmul/lowering.h"
#include "codegen/matmul/norms.h"
#include "codegen/matmul/sections.h"
#include "codegen/matmul/siblings.h"
#include "codegen/matmul/summed_products.h"
#include "codegen/matmul/swapped_rows.h"
#include "codegen/matvec/lowering.h"
#include "codegen/quantized/quantized.h"
#include "codegen/row/chunks.h"
#include "codegen/row/lowering.h"
#include "codegen/scalar/integer_ranges.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "passes/fusion/early_fusion.h"
#include "passes/fusion/slice_update.h"
#include "passes/layout/channel_groups.h"
#include "passes/layout/channels_last.h"
#include "passes/layout/nested_concats.h"
#include "passes/layout/wide_concats.h"
#include "passes/rewrite/lower.h"
#include "passes/rewrite/merge_duplicates.h"
#include "passes/rewrite/simplify.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// After this no kernel has an empty result, and only Concat and Take an empty operand.
Replacement RemoveEmpty(Rewriter& r) {
  const Node& node = r.node();
  if (node.op == Op::kConstant || node.op == Op::kBitCast || node.op == Op::kLoop) return {};
  const Type& type = r.root()->type;
  if (type.elements() == 0) return r.Constant(Tensor(type.dtype, type.sizes()));
  if (IsConv(node.op) &&
      std::min(r.operand(0)->type.elements(), r.operand(1)->type.elements()) == 0) {
    return Expand(r.root().Literal(0), type.shape);
  }
  if (node.operands.empty() || r.operand(0)->type.elements() != 0) return {};
  if (IsReduce(node.op)) return Expand(r.Constant(ReduceIdentity(node.op, type.dtype)), type.shape);
  if (node.op == Op::kPad) return Expand(r.operand(1), type.shape);
  if (node.op != Op::kMatMul) return {};
  return Expand(node.operands.size() == 3 ? r.operand(2) : r.root().Literal(0), type.shape);
}

// The operands are rounded. Sums, and everything between matmuls, stay in fp32.
Replacement NarrowMatMul(Rewriter& r) {
  const DType narrow = r.options().Narrowed(r.operand(0).dtype());
  if (narrow == r.operand(0).dtype() || MeasureMatMul(r.node()).k == 1) return {};
  std::vector<Value*> operands = r.node().operands;
  for (const int side : {0, 1}) operands[side] = Convert(r.operand(side), narrow);
  return r.WithOperands(std::move(operands));
}

// A plan cannot do without these. The others only make it faster.
std::vector<Rule> Required(std::vector<Rule> rules) {
  for (Rule& rule : rules) rule.is_required = true;
  return rules;
}

std::vector<Rule> NarrowingRules() {
  return Required({{"narrow-product", {Op::kMatMul}, NarrowMatMul}});
}

void RewriteAndSimplify(Graph& graph, Rule rule, PassContext& context) {
  const int decisions = context.decisions;
  Rewrite(graph, {std::move(rule)}, context);
  if (context.decisions > decisions) Simplify(graph, context);
}

void TileConvolutions(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules = {FoldConstantsRule(), PackConvRule()};
  if (context.options.fuse) NestConcats(graph, context);
  // Before an epilogue can take one.
  SplitWideConcats(graph);
  // A library would need its images transposed back.
  const bool lays_out = context.options.fuse && context.options.PicksGenerated({});
  if (lays_out && context.options.uses_wgmma()) PutChannelGroupsLast(graph, context);
  if (lays_out && PutChannelsLast(graph, context, ChooseMatMulForConv)) {
    Simplify(graph, context);
    InterleavePhasesLast(graph);
  }
  Rewrite(graph, kRules, context);
  if (lays_out) RewriteAndSimplify(graph, PatchesAsMatMulRule(), context);
  if (std::ranges::none_of(graph.nodes(), IsPackedConv)) return;
  // An epilogue can then store what a matmul reads.
  Rewrite(graph, NarrowingRules(), context);
  if (context.options.fuse) HoistPlaneReductions(graph, context);
  FuseEarly(graph, context, TheConvEmitter());
  // The reductions that no convolution took become what they were.
  OpenComposites(graph);
  if (context.options.fuse) Simplify(graph, context);
}

void Legalize(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules =
      AfterFolding({Required({{"remove-empty", {}, RemoveEmpty}}),
                    {OuterProductRule()},
                    NarrowingRules(),
                    Required({ExpandBatchRule()}),
                    {MatVecRule(), PackedWeightsRule()},
                    GemmRules(),
                    Required({FitAddendRule()}),
                    Required(LongRowRules()),
                    {DepthwiseChannelsLastRule(), NarrowIndicesRule()},
                    Required(CudnnRules())});
  RewriteAndSimplify(graph, GatheredWeightsRule(), context);
  LowerIndexing(graph, context);
  MarkIndicesInRange(graph);
  if (context.options.fuse) {
    RewriteAndSimplify(graph, IntegerMatMulRule(), context);
    RewriteAndSimplify(graph, SwappedRowsRule(), context);
    RewriteAndSimplify(graph, SummedProductsRule(), context);
    JoinSiblings(graph, context);
    PadHeadsInWeights(graph, context);
    JoinSections(graph, context);
    // Attention can then store what a matmul reads.
    Rewrite(graph, NarrowingRules(), context);
    LowerAttention(graph, context);
    FuseEarly(graph, context, TheAttentionEmitter());
    FoldNormsIntoWeights(graph, context);
    Rewrite(graph, {SplitVarianceRule()}, context);
  }
  Rewrite(graph, kRules, context);
  if (!context.options.fuse) return;
  // GEMMs that share an operand split it once.
  MergeDuplicates(graph, context);
  StandardizeInGemms(graph, context);
  CopyDequantizers(graph);
  UnshareCenteredValues(graph);
  UnshareUpdatedPositions(graph);
  MarkAppends(graph, context);
}

}  // namespace

Pass TileConvolutionsPass() { return {"tile-convolutions", TileConvolutions}; }

Pass LegalizePass() { return {"legalize", Legalize}; }

}  // namespace opf
