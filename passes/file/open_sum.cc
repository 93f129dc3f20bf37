// Moves a sum through a matmul or a convolution in a file: opens the nodes between the two in a
// graph of their own, applies the plan's rule there, and keeps the result if ONNX can spell it and
// it is worth it.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "frontend/import/spell.h"
#include "ir/graph/convolution.h"
#include "passes/file/file_rules.h"
#include "passes/linear/pooled_layer.h"
#include "passes/rewrite/simplify.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

bool IsClosedSum(const Node& node) {
  return IsOnnx(node, "ReduceSum") || IsOnnx(node, "ReduceMean") || IsOnnx(node, "AveragePool") ||
         IsOnnx(node, "GlobalAveragePool");
}

// Appends the nodes from a matmul or a convolution to `node`, if there are linear ones that nothing
// else reads.
bool FindLinearRun(const Node& node, int steps, std::vector<const Node*>& run) {
  using enum Op;
  constexpr std::array kLinear = {kAdd, kSub, kMul, kDiv, kNeg, kCast, kReshape, kTranspose};
  const bool is_linear = std::ranges::count(kLinear, node.op) > 0 || IsClosedSum(node) ||
                         (IsOnnx(node, "BatchNormalization") && node.results.size() == 1);
  const auto leads_on = [&](const Value* operand) {
    return operand->users.size() == 1 && FindLinearRun(*operand->producer, steps - 1, run);
  };
  const bool found = node.op == kMatMul || IsOnnx(node, "Conv") || IsOnnx(node, "ConvTranspose") ||
                     (is_linear && steps > 0 && std::ranges::any_of(node.operands, leads_on));
  if (found) run.push_back(&node);
  return found;
}

Graph Opened(const std::vector<const Node*>& run, std::vector<Value*>& inputs) {
  Graph graph;
  Builder builder(graph);
  absl::flat_hash_map<const Value*, Value*> copies;
  for (const Node* node : run) {
    std::vector<Value*> operands;
    for (Value* operand : node->operands) {
      Value*& copy = copies[operand];
      if (copy == nullptr && operand->constant() != nullptr)
        copy = builder.Constant(*operand->constant());
      if (copy == nullptr) copy = graph.AddInput(inputs.emplace_back(operand)->type);
      operands.push_back(copy);
    }
    copies[node->result()] = node->op == Op::kComposite
                                 ? builder.Inline(*node->body(), operands)[0]
                                 : graph.InsertCopy(graph.return_node(), *node, operands).result();
  }
  graph.AddOutput(copies.at(run.back()->result()));
  return graph;
}

bool HasStaticResult(const Node& node, const PassOptions& /*options*/) {
  return node.result()->type.is_static();
}

std::optional<Expr> ClosedConv(Builder& builder, int opset, const Node& conv,
                               const std::vector<Value*>& operands) {
  const attr::Conv& given = conv.conv();
  const bool transposed = conv.op == Op::kConvTranspose;
  const Shape& wide = (transposed ? conv.result() : operands[0])->shape();
  const Shape& narrow = (transposed ? operands[0] : conv.result())->shape();
  const Shape& weights = operands[1]->shape();
  Ints pads = ToInts(given.pads);
  Ints extra;
  for (size_t i = 0; i < given.strides.size(); ++i) {
    const int64_t after = ((narrow[i + 2] - 1) * given.strides[i] +
                           (weights[i + 2] - 1) * given.dilations[i] + 1 - wide[i + 2] - pads[i])
                              .constant();
    if (-after >= given.strides[i]) return std::nullopt;
    pads.push_back(std::max<int64_t>(after, 0));
    extra.push_back(std::max<int64_t>(-after, 0));
  }
  OnnxAttributes attributes = {{"pads", pads},
                               {"strides", given.strides},
                               {"dilations", given.dilations},
                               {"group", wide[1].constant() / weights[1].constant()}};
  if (transposed) attributes["output_padding"] = extra;
  return Spell(builder, opset, Info(conv.op).name, operands, attributes);
}

std::optional<Expr> Closed(Builder& builder, int opset, const Node& node,
                           std::vector<Value*> operands) {
  const Shape& shape = node.result()->shape();
  const auto vector = [&](const Shape& sizes) { return builder.Dims(sizes, {std::ssize(sizes)}); };
  switch (node.op) {
    case Op::kConv:
    case Op::kConvTranspose: return ClosedConv(builder, opset, node, operands);
    case Op::kConcat:
      return Spell(builder, opset, "Concat", operands, {{"axis", node.concat().axis}});
    case Op::kConvert: return Cast(builder.Wrap(operands[0]), node.result()->dtype());
    case Op::kReduceSum:
      if (opset < 13)
        return Spell(builder, opset, "ReduceSum", operands, {{"axes", node.reduce().axes}});
      return Spell(builder, opset, "ReduceSum", {operands[0], vector(ToShape(node.reduce().axes))});
    case Op::kSlice: {
      const int64_t axis = std::ranges::mismatch(shape, operands[0]->shape()).in1 - shape.begin();
      if (opset < 10) return std::nullopt;
      return Spell(builder, opset, "Slice",
                   {operands[0], vector({node.slice().starts[axis]}),
                    vector({node.slice().starts[axis] + shape[axis]}), vector({axis})});
    }
    case Op::kConstant:
    case Op::kMatMul:
    case Op::kReshape:
    case Op::kTranspose: break;
    default:
      if (!Info(node.op).onnx) return std::nullopt;
  }
  return builder.Emit(node.op, std::move(operands), node.attributes, node.result()->type);
}

std::optional<Graph> Closed(const Graph& open, int opset) {
  Graph graph;
  Builder builder(graph);
  absl::flat_hash_map<const Value*, Value*> copies;
  for (const Value* input : open.inputs()) copies[input] = graph.AddInput(input->type);
  for (const Node& node : open.nodes()) {
    if (node.op == Op::kInput || node.op == Op::kReturn) continue;
    std::vector<Value*> operands;
    operands.reserve(node.operands.size());
    for (const Value* operand : node.operands) operands.push_back(copies.at(operand));
    const std::optional<Expr> result = Closed(builder, opset, node, operands);
    if (!result) return std::nullopt;
    copies[node.result()] = *result;
  }
  graph.AddOutput(copies.at(open.outputs()[0]));
  return graph;
}

double CountLayerFlops(const Graph& graph) {
  double flops = 0;
  for (const Node& node : graph.nodes()) {
    if (Info(node.op).kind != OpKind::kContraction) continue;
    const Value* x = node.operands[0];
    const Shape& weights = node.operands[1]->shape();
    const Value* narrow = node.op == Op::kConvTranspose ? x : node.result();
    flops += 2 * CountElements(narrow->shape()) *
             CountElements(IsConv(node.op)
                               ? Shape(weights.begin() + 1, weights.end())
                               : Shape{x->shape().end()[node.matmul().transpose_a ? -2 : -1]});
  }
  return flops;
}

Replacement OpenSum(Rewriter& r) {
  constexpr int kMostSteps = 12;
  static const std::vector<Rule> kMoving = {SumThroughLayerRule()};
  static const std::vector<Rule> kTidying = {FoldConstantsRule(HasStaticResult)};
  std::vector<const Node*> run;
  if (!IsClosedSum(r.node()) || !FindLinearRun(r.node(), kMostSteps, run) ||
      !HasInputSizes(r.graph(), run[0]->operands[0]->shape()))
    return {};
  std::vector<Value*> inputs;
  Graph open = Opened(run, inputs);
  const double flops = CountLayerFlops(open);
  PassContext context{{.portable = true, .opset = r.options().opset}};
  Rewrite(open, kMoving, context);
  if (std::ranges::count(context.remarks, Remark::Kind::kRewritten, &Remark::kind) == 0) return {};
  Rewrite(open, kTidying, context);
  std::optional<Graph> closed = Closed(open, r.options().opset);
  if (!closed) return {};
  Simplify(*closed, context);
  for (const Node* node : run) r.Absorb(node->result());
  const auto is_work = [](const Node& node) {
    return !node.operands.empty() && node.op != Op::kReturn;
  };
  const int64_t more = std::ranges::count_if(closed->nodes(), is_work) - std::ssize(run);
  if (static_cast<double>(more) * kFlopsOfANode > flops - CountLayerFlops(open))
    return r.Decline(std::string(kMoreNodes));
  return r.Inline(*closed, inputs)[0];
}

}  // namespace

Rule OpenSumRule() {
  return {"sum-through-product", {Op::kComposite}, OpenSum, Numerics::kReorders};
}

}  // namespace opf
