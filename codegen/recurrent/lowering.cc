#include "codegen/recurrent/lowering.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "codegen/recurrent/schedule.h"
#include "ir/graph/builder.h"
#include "passes/rewrite/lower.h"

namespace opf {
namespace {

using Copies = absl::flat_hash_map<const Value*, Value*>;

std::vector<Value*> OperandsOf(const Node& node, const Copies& copies) {
  std::vector<Value*> operands;
  operands.reserve(node.operands.size());
  for (const Value* operand : node.operands) operands.push_back(copies.at(operand));
  return operands;
}

// Each becomes state @ transpose(weights), with its scale and its addend behind it.
void TransposeWeights(Graph& body) {
  for (Node& node : body.nodes()) {
    if (node.op != Op::kMatMul) continue;
    Builder builder(body, node, node.origins);
    const attr::MatMul& matmul = node.matmul();
    const Expr left = builder.Wrap(node.operands[0]);
    const Expr right = builder.Wrap(node.operands[1]);
    Expr sums = builder.Emit(Op::kMatMul,
                             {matmul.transpose_a ? SwapLastAxes(left) : left,
                              matmul.transpose_b ? right : SwapLastAxes(right)},
                             attr::MatMul{.transpose_b = true}, {node.result()->dtype()});
    if (matmul.alpha != 1) sums = sums * matmul.alpha;
    if (node.operands.size() == 3) sums = sums + builder.Wrap(node.operands[2]);
    Graph::ReplaceUses(node.result(), sums);
  }
  body.EraseDeadNodes();
}

// A loop like `loop`, but with what is the same in every iteration of `body` computed before it.
Node& WithInvariantsOutside(Graph& graph, Node& loop, const Graph& body) {
  const int64_t changing = 1 + loop.loop().states;
  Graph rest;
  Copies outside;
  Copies inside;
  for (int64_t i = 0; i < std::ssize(body.inputs()); ++i) {
    const Value* input = body.inputs()[i];
    if (i < changing) inside[input] = rest.AddInput(input->type);
    if (i >= changing) outside[input] = loop.operands[i - 1];
  }
  std::vector<Value*> operands(loop.operands.begin(), loop.operands.begin() + changing - 1);
  const auto bring_in = [&](const Value* value) {
    if (inside.contains(value)) return;
    if (IsLiteral(value)) {
      inside[value] = rest.InsertCopy(rest.return_node(), *value->producer, {}).result();
    } else {
      operands.push_back(outside.at(value));
      inside[value] = rest.AddInput(value->type);
    }
  };
  for (const Node& node : body.nodes()) {
    if (node.op == Op::kInput || node.op == Op::kReturn) continue;
    const bool is_invariant =
        std::ranges::all_of(node.operands, [&](const Value* x) { return outside.contains(x); });
    if (!is_invariant) std::ranges::for_each(node.operands, bring_in);
    Copies& copies = is_invariant ? outside : inside;
    const Node& copy = is_invariant
                           ? graph.InsertCopy(loop, node, OperandsOf(node, copies))
                           : rest.InsertCopy(rest.return_node(), node, OperandsOf(node, copies));
    for (size_t i = 0; i < node.results.size(); ++i)
      copies[node.results[i].get()] = copy.results[i].get();
  }
  for (const Value* output : body.outputs()) {
    bring_in(output);
    rest.AddOutput(inside.at(output));
  }
  attr::Loop attributes = loop.loop();
  attributes.body = std::make_shared<Graph>(std::move(rest));
  return graph.Insert(loop, Op::kLoop, std::move(operands), attributes, loop.result_types(),
                      loop.origins);
}

// A constant index gives a slice, which a step can read in place.
Value* CopyOf(Builder& builder, const Node& node, std::vector<Value*> operands) {
  builder.set_origins(node.origins);
  const Tensor* index =
      node.op == Op::kTake && operands.size() == 2 && operands[1]->type.rank() == 0
          ? operands[1]->constant()
          : nullptr;
  const Expr data = builder.Wrap(operands[0]);
  if (index != nullptr && index->At<int64_t>(0) >= 0 &&
      index->At<int64_t>(0) < data.dim(node.take().axis).constant()) {
    return Reshape(Slice(data, node.take().axis, index->At<int64_t>(0), 1), node.result()->shape());
  }
  return builder.Emit(node.op, std::move(operands), node.attributes, node.result()->type);
}

std::vector<Value*> Unroll(Graph& graph, Node& loop) {
  const Graph& body = *loop.loop().body;
  const int64_t states = loop.loop().states;
  Builder builder(graph, loop, loop.origins);
  Copies copies;
  for (const Node& node : body.nodes()) {
    if (node.op == Op::kConstant) copies[node.result()] = graph.InsertCopy(loop, node, {}).result();
  }
  std::vector<Value*> values = loop.operands;
  std::vector<std::vector<Expr>> stacks(loop.results.size() - states);
  for (int64_t step = 0; step < loop.loop().trips.constant(); ++step) {
    copies[body.inputs()[0]] = builder.Size(step);
    for (size_t i = 0; i < values.size(); ++i) copies[body.inputs()[i + 1]] = values[i];
    for (const Node& node : body.nodes()) {
      if (node.operands.empty() || node.op == Op::kReturn) continue;
      copies[node.result()] = CopyOf(builder, node, OperandsOf(node, copies));
    }
    builder.set_origins(loop.origins);
    for (int64_t i = 0; i < std::ssize(body.outputs()); ++i) {
      const Expr output = builder.Wrap(copies.at(body.outputs()[i]));
      if (i < states) values[i] = output;
      if (i < states) continue;
      Shape one = output.shape();
      one.insert(one.begin(), 1);
      stacks[i - states].push_back(Reshape(output, one));
    }
  }
  values.resize(states);
  for (const std::vector<Expr>& stack : stacks) values.push_back(Concat(stack, 0));
  return values;
}

// A step is then one GEMM with its cell, which starts while the step before it runs.
bool IsWorthUnrolling(const attr::Loop& loop) {
  constexpr int64_t kMostSteps = 512;
  // A step of a recurrence has some thirty.
  constexpr int64_t kMostNodes = 64 * kMostSteps;
  const int64_t trips = loop.trips.constant();
  const std::list<Node>& nodes = loop.body->nodes();
  return trips <= kMostSteps && trips * std::ssize(nodes) <= kMostNodes &&
         std::ranges::none_of(nodes, [](const Node& node) {
           return node.op == Op::kLoop || node.op == Op::kBitCast;
         });
}

bool TakesOneKernel(const Node& loop, PassContext& context) {
  const PassOptions& options = context.options;
  if (!options.fuse || options.strict || options.matmul_backend == MatMulBackend::kLibrary ||
      options.switches.disabled_emitters.contains("tile"))
    return false;
  const DeviceDescription& device = options.device;
  const OrRefusal<RecurrenceSchedule> schedule = ScheduleRecurrence(loop, device);
  std::string reason = schedule ? "" : schedule.refusal().reason;
  if (schedule) {
    const double flops = 2 * static_cast<double>(schedule->sums->type.elements() * schedule->units);
    const DType dtype = options.Narrowed(schedule->sums->producer->operands[1]->dtype());
    const double launches = IsWorthUnrolling(loop.loop()) ? 1.5 : 4;
    const double gemm_us =
        launches * device.rates().launch_us +
        (options.Splits(dtype) ? 3 : 1) * flops / device.matmul_flops_per_us(dtype, true);
    if (schedule->tilings[0].step_us > gemm_us) reason = "a GEMM for each step is faster";
  }
  if (reason.empty()) return context.Decide(step::kPersistentRecurrence, loop.origins);
  context.remarks.push_back(
      {Remark::Kind::kDeclined, std::string(step::kPersistentRecurrence), loop.origins, reason});
  return false;
}

void LowerRecurrences(Graph& graph, PassContext& context) {
  for (Node& node : graph.nodes()) {
    if (node.op != Op::kLoop || node.loop().has_condition || node.loop().trips == 0) continue;
    Graph body = node.loop().body->Copy();
    OpenComposites(body);
    if (std::ranges::count(body.nodes(), Op::kMatMul, &Node::op) == 0) continue;
    Graph transposed = body.Copy();
    TransposeWeights(transposed);
    Node& whole = WithInvariantsOutside(graph, node, transposed);
    std::vector<Value*> results = whole.result_values();
    if (TakesOneKernel(whole, context)) {
      whole.role = Role::kRecurrence;
    } else if (IsWorthUnrolling(whole.loop())) {
      results = Unroll(graph, WithInvariantsOutside(graph, node, body));
    } else {
      continue;
    }
    for (size_t i = 0; i < results.size(); ++i)
      Graph::ReplaceUses(node.results[i].get(), results[i]);
  }
  graph.EraseDeadNodes();
}

}  // namespace

Pass RecurrencesPass() { return {"recurrences", LowerRecurrences}; }

}  // namespace opf
