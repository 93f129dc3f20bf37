#include "frontend/flow/kept_loops.h"

#include <algorithm>

#include "frontend/lowerings/families.h"
#include "ir/graph/loop.h"

namespace opf {
namespace {

// A loop that may end early still has room for all iterations.
constexpr int64_t kMostSpareBytes = int64_t{1} << 28;

std::vector<Value*> TensorsOf(const Items& items) {
  std::vector<Value*> values;
  for (const Item& item : items) {
    if (item.is_omitted() || item.is_container()) throw CannotTrace();
    values.push_back(item.value);
  }
  return values;
}

Items StateOf(const LoopTracer& tracer, size_t count, size_t first = 0) {
  Items items;
  for (size_t i = first; i < first + count; ++i) items.emplace_back(tracer.state(i));
  return items;
}

Items ItemsOf(std::span<const Expr> values) {
  Items items;
  for (const Expr value : values) items.emplace_back(value);
  return items;
}

bool HasRoomForStacks(std::span<Value* const> slices, int64_t trips) {
  return std::ranges::all_of(slices, [&](const Value* slice) {
    return slice->type.is_static() && trips <= attr::Loop::kMostTrips &&
           slice->type.bytes() <= kMostSpareBytes / trips;
  });
}

// A branch may read one in a way that is an error only if it is taken.
bool HasEmptyValue(const Graph& body) {
  return std::ranges::any_of(body.nodes(), [](const Node& node) {
    return node.op != Op::kConstant && std::ranges::any_of(node.results, [](const auto& x) {
             return Product(x->shape()) == 0;
           });
  });
}

}  // namespace

bool IsWorthUnrolling(const FlowNode& node, const pb::GraphProto& body, int64_t trips) {
  constexpr int64_t kFewTrips = 8;
  constexpr int64_t kMostNodes = 4096;
  int64_t nodes = 1;
  ForEachNode(body, [&](const pb::NodeProto& /*inner*/) { ++nodes; });
  return !node.importer.is_for_plan() || trips <= kFewTrips ||
         trips <= kMostNodes / nodes - node.importer.iterations();
}

// The loop's state is its condition, the count of iterations, and then the model's.
std::optional<Items> KeepLoop(const FlowNode& node, Value* limit, Value* condition,
                              const Items& state) try {
  if (!node.importer.is_for_plan()) return std::nullopt;
  Builder& builder = node.builder();
  const bool knows_limit = NodeImporter::IsConstant(limit);
  const int64_t trips = knows_limit ? node.Number(limit) : INT64_MAX;
  const auto goes_on = [&](Value* holds, Expr done) {
    const Expr scalar = Reshape(builder.Wrap(holds), {});
    return knows_limit ? scalar
                       : Apply(Op::kAnd, scalar, Apply(Op::kLess, done, builder.Wrap(limit)));
  };
  std::vector<Value*> first = TensorsOf(state);
  first.insert(first.begin(), {goes_on(condition, builder.Size(0)), builder.Size(0)});
  const LoopTracer tracer(builder, first);
  Items arguments = StateOf(tracer, state.size(), 2);
  arguments.insert(arguments.begin(),
                   {Item(tracer.iteration()),
                    Item(Expand(builder.Scalar(DType::kBool, 1), condition->shape()))});
  std::vector<Value*> outputs = TensorsOf(node.importer.TraceIteration(
      [&] { return node.Call(node.Subgraph("body"), std::move(arguments)); }));
  if (outputs.size() <= state.size() || trips <= 0) return std::nullopt;
  const auto is_true = [&](Value* value) {
    return NodeImporter::IsConstant(value) && node.Number(value) != 0;
  };
  const bool has_condition = !knows_limit || !is_true(condition) || !is_true(outputs[0]);
  const bool stacks = outputs.size() > state.size() + 1;
  if (has_condition ? !HasRoomForStacks(std::span(outputs).subspan(state.size() + 1), trips)
                    : trips > attr::Loop::kMostTrips) {
    return std::nullopt;
  }
  const Expr done = tracer.iteration() + 1;
  outputs[0] = goes_on(outputs[0], done);
  outputs.insert(outputs.begin() + 1, has_condition && stacks ? done : tracer.state(1));
  std::optional<std::vector<Expr>> results = tracer.Finish(outputs, trips, has_condition);
  if (!results) return std::nullopt;
  if (has_condition && stacks) {
    for (const Expr result : *results) node.importer.ReadLater(result);
    const Dim count = node.importer.AskForCount((*results)[1], trips);
    for (Expr& stack : std::span(*results).subspan(first.size())) stack = Slice(stack, 0, 0, count);
  }
  return ItemsOf(std::span(*results).subspan(2));
} catch (const CannotTrace&) {
  return std::nullopt;
}

std::optional<Items> KeepBranches(const FlowNode& node, Value* condition) try {
  if (!node.importer.is_for_plan() || !condition->type.is_static() ||
      condition->type.elements() != 1 || condition->dtype() != DType::kBool)
    return std::nullopt;
  const Expr holds = Reshape(node.builder().Wrap(condition), {});
  const auto keep = [&](std::string_view branch, Expr is_taken) {
    const LoopTracer tracer(node.builder(), {is_taken});
    std::vector<Value*> outputs = TensorsOf(
        node.importer.TraceIteration([&] { return node.Call(node.Subgraph(branch), {}); }));
    outputs.insert(outputs.begin(), tracer.state(0));
    const auto results = tracer.Finish(outputs, 1, /*has_condition=*/true);
    if (!results || HasEmptyValue(*results->front()->producer->loop().body)) throw CannotTrace();
    return std::vector(results->begin() + 1, results->end());
  };
  const std::vector<Expr> if_true = keep("then_branch", holds);
  const std::vector<Expr> if_false = keep("else_branch", Apply(Op::kNot, holds));
  if (!std::ranges::equal(if_true, if_false, [](Expr a, Expr b) { return a->type == b->type; }))
    return std::nullopt;
  Items items;
  for (size_t i = 0; i < if_true.size(); ++i)
    items.emplace_back(Select(Where(holds, if_true[i], if_false[i]), 0, 0));
  return items;
} catch (const CannotTrace&) {
  return std::nullopt;
}

std::optional<Items> KeepScan(const FlowNode& node, int64_t length, const Items& state,
                              const std::function<Items(Expr iteration)>& slices) try {
  if (length > attr::Loop::kMostTrips) return std::nullopt;
  const LoopTracer tracer(node.builder(), TensorsOf(state));
  const std::vector<Value*> outputs = TensorsOf(node.importer.TraceIteration([&] {
    Items arguments = StateOf(tracer, state.size());
    std::ranges::move(slices(tracer.iteration()), std::back_inserter(arguments));
    return node.Call(node.Subgraph("body"), std::move(arguments));
  }));
  const auto results = tracer.Finish(outputs, length, /*has_condition=*/false);
  return results ? std::optional(ItemsOf(*results)) : std::nullopt;
} catch (const CannotTrace&) {
  return std::nullopt;
}

}  // namespace opf
