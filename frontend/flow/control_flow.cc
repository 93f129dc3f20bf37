// What is not kept: an If becomes the branch that is taken, and a loop one copy of its body for
// each iteration.
#include <algorithm>

#include "frontend/flow/kept_loops.h"
#include "frontend/lowerings/families.h"
#include "ir/graph/subgraph.h"

namespace opf {
namespace {

// The state that a loop's body carries on, and the outputs that it collects.
class Iterations {
 public:
  // The body's first `skipped` outputs are neither.
  Iterations(const FlowNode& node, const pb::GraphProto& body, Items state, int skipped)
      : node_(node), body_(body), state_(std::move(state)), skipped_(skipped) {
    const int64_t collected = body.output_size() - skipped - std::ssize(state_);
    if (collected < 0) throw InvalidInput("its body has too few outputs");
    collected_.resize(collected);
  }

  size_t collected_count() const { return collected_.size(); }

  // Runs the body on `before`, the state and `after`, and returns the skipped outputs.
  Items Step(Items before, const Items& after) {
    node_.importer.CountIteration();
    const auto state_size = std::ssize(state_);
    std::ranges::move(state_, std::back_inserter(before));
    before.insert(before.end(), after.begin(), after.end());
    Items outputs = node_.Call(body_, std::move(before));
    auto next = outputs.begin() + skipped_;
    std::move(next, next + state_size, state_.begin());
    next += state_size;
    for (Items& collection : collected_) collection.push_back(std::move(*next++));
    outputs.resize(skipped_);
    return outputs;
  }

  // The final state, and then each collection stacked on its axis.
  Items Finish(const Ints& axes, const Ints& reversed) && {
    const int first = skipped_ + static_cast<int>(state_.size());
    for (int i = 0; i < std::ssize(collected_); ++i) {
      if (reversed[i] != 0) std::ranges::reverse(collected_[i]);
      state_.emplace_back(collected_[i].empty() ? Nothing(body_.output(first + i), axes[i])
                                                : node_.Stack(collected_[i], axes[i]));
    }
    return std::move(state_);
  }

 private:
  // With no iteration, only the body's declaration tells the type. Unknown sizes are 0.
  Value* Nothing(const pb::ValueInfoProto& output, int64_t axis) const {
    const auto& declared = output.type().tensor_type();
    const auto dtype = static_cast<DType>(declared.elem_type());
    if (!IsComputable(dtype)) {
      throw Unsupported("it never runs, and the type of ", Quoted(output.name()), " is not stated");
    }
    Ints sizes;
    for (const auto& dim : declared.shape().dim()) {
      sizes.push_back(std::max<int64_t>(dim.dim_value(), 0));
    }
    const int64_t rank = std::ssize(sizes);
    sizes.insert(sizes.begin() + std::clamp<int64_t>(axis < 0 ? axis + rank + 1 : axis, 0, rank),
                 0);
    return node_.builder().Constant(Tensor(dtype, sizes));
  }

  const FlowNode& node_;
  const pb::GraphProto& body_;
  Items state_;
  int skipped_;
  std::vector<Items> collected_;
};

Items InputsFrom(const FlowNode& node, int64_t first, int64_t last) {
  Items items;
  for (int64_t i = first; i < last; ++i) items.push_back(node.input(i));
  return items;
}

Items If(FlowNode& node) {
  Value* condition = node.tensor(0);
  if (const auto kept = DependsOnData(condition) ? KeepBranches(node, condition) : std::nullopt)
    return *kept;
  const bool taken = node.Number(condition) != 0;
  return node.Call(node.Subgraph(taken ? "then_branch" : "else_branch"), {});
}

Items Loop(FlowNode& node) {
  Builder& builder = node.builder();
  const pb::GraphProto& body = node.Subgraph("body");
  const Items state = InputsFrom(node, 2, std::ssize(node.inputs));
  Value* const first_condition =
      node.has_input(1) ? node.tensor(1) : builder.Scalar(DType::kBool, 1);
  Value* trips = node.has_input(0) ? node.tensor(0) : builder.Size(INT64_MAX);
  const auto keep = [&] {
    return KeepLoop(node, Reshape(node.importer.Sized(trips), {}), first_condition, state);
  };
  if (const std::optional<Items> kept = DependsOnData(trips) ? keep() : std::nullopt) return *kept;
  const int64_t limit = node.Number(trips = node.importer.Know(trips));
  Value* condition = first_condition;
  Iterations iterations(node, body, state, /*skipped=*/1);
  bool has_tried = false;
  for (int64_t i = 0; i < limit; ++i) {
    // The copies so far are then dead. A huge limit says nothing about the length.
    const bool is_long = limit > attr::Loop::kMostTrips
                             ? !IsWorthUnrolling(node, body, i + 1)
                             : i == 0 && !IsWorthUnrolling(node, body, limit);
    if (!has_tried && (is_long || !NodeImporter::IsConstant(condition))) {
      has_tried = true;
      if (const std::optional<Items> kept = keep()) return *kept;
    }
    if (node.Number(condition) == 0) break;
    const Items next = iterations.Step(
        {Item(node.builder().Size(i)), Item(node.importer.Know(condition))}, /*after=*/{});
    // The standard has a loop with no condition input ignore its body's. But exporters write
    // `for ... break` so, and ONNX Runtime stops.
    condition = next[0].tensor();
  }
  const Ints zeros(iterations.collected_count(), 0);
  return std::move(iterations).Finish(zeros, zeros);
}

Ints OneForEach(const FlowNode& node, std::string_view name, size_t count) {
  Ints values = node.attributes.IntList(name, Ints(count, 0));
  if (values.size() != count) {
    throw InvalidInput("its attribute ", Quoted(name), " has ", values.size(), " values, expected ",
                       count);
  }
  return values;
}

int64_t CommonLength(const FlowNode& node, const Items& tensors, const Ints& axes) {
  const int64_t length = node.importer.Sized(tensors[0].tensor()).dim(axes[0]).constant();
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (node.importer.Sized(tensors[i].tensor()).dim(axes[i]).constant() != length) {
      throw InvalidInput("its scanned inputs differ in length");
    }
  }
  return length;
}

Items ScanOnce(const FlowNode& node, const Items& inputs) {
  const int64_t count = node.attributes.Int("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs))
    throw InvalidInput("it cannot scan ", count, " inputs");
  const Items scanned(inputs.end() - count, inputs.end());
  const Ints axes = OneForEach(node, "scan_input_axes", count);
  const Ints backward =
      OneForEach(node, node.importer.opset() < 9 ? "directions" : "scan_input_directions", count);
  const int64_t length = CommonLength(node, scanned, axes);
  const Items state(inputs.begin(), inputs.end() - count);
  Iterations iterations(node, node.Subgraph("body"), state, /*skipped=*/0);
  const size_t collected = iterations.collected_count();
  const Ints output_axes = OneForEach(node, "scan_output_axes", collected);
  const Ints reversed = OneForEach(node, "scan_output_directions", collected);
  const auto slices = [&](Expr step) {
    Items parts;
    for (int64_t i = 0; i < count; ++i) {
      const Expr index = backward[i] != 0 ? node.builder().Size(length - 1) - step : step;
      parts.emplace_back(node.Pick(scanned[i].tensor(), axes[i], index));
    }
    return parts;
  };
  std::optional<Items> kept;
  if (!IsWorthUnrolling(node, node.Subgraph("body"), length))
    kept = KeepScan(node, length, state, slices);
  for (size_t i = 0; kept && i < collected; ++i) {
    Value*& output = (*kept)[state.size() + i].value;
    const Expr stack = node.builder().Wrap(output);
    output = MoveAxis(reversed[i] != 0 ? Flip(stack, 0) : stack, 0, output_axes[i]);
  }
  if (kept) return *kept;
  for (int64_t step = 0; step < length; ++step)
    iterations.Step({}, slices(node.builder().Size(step)));
  return std::move(iterations).Finish(output_axes, reversed);
}

// In opset 8 every input and output has a batch axis in front.
Items ScanBatches(const FlowNode& node) {
  if (node.has_input(0)) throw Unsupported("sequence lengths are not supported");
  const Items inputs = InputsFrom(node, 1, std::max<int64_t>(std::ssize(node.inputs), 2));
  const int64_t batch = CommonLength(node, inputs, Ints(inputs.size(), 0));
  if (batch == 0) throw Unsupported("an empty batch is not supported");
  std::vector<Items> columns(node.Subgraph("body").output_size());
  for (int64_t sample = 0; sample < batch; ++sample) {
    node.importer.CountIteration();
    Items own;
    for (const Item& input : inputs)
      own.emplace_back(node.Pick(input.tensor(), 0, node.builder().Size(sample)));
    const Items results = ScanOnce(node, own);
    for (size_t i = 0; i < results.size(); ++i) columns[i].push_back(results[i]);
  }
  Items stacked;
  for (const Items& column : columns) stacked.emplace_back(node.Stack(column, 0));
  return stacked;
}

Items Scan(FlowNode& node) {
  if (node.importer.opset() < 9) return ScanBatches(node);
  return ScanOnce(node, InputsFrom(node, 0, std::ssize(node.inputs)));
}

}  // namespace

FlowRules ControlFlowRules() { return {{"If", If}, {"Loop", Loop}, {"Scan", Scan}}; }

}  // namespace opf
