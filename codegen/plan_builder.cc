#include "codegen/plan_builder.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "codegen/emitters.h"
#include "codegen/recurrent/schedule.h"
#include "ir/graph/walk.h"
#include "ir/tensor/narrow.h"
#include "passes/fusion/slice_update.h"
#include "passes/layout/placed_concats.h"
#include "passes/layout/placed_slices.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

Launch EmitLaunch(const Region& region, const PassOptions& options) {
  const OrRefusal<Estimate> estimate = AskEmitters(region, AllEmitters(), options);
  if (!estimate) throw InternalError("no emitter takes a fusion: ", estimate.refusal().reason);
  const Node* anchor = FindAnchor(region.nodes, AllEmitters(), options).node;
  std::vector<Call> calls = estimate->emitter->Emit(region, anchor, options);
  // A range has many plans to compile.
  constexpr size_t kMostCandidatesOfRange = 3;
  if (options.takes_sizes) calls.resize(std::min(calls.size(), kMostCandidatesOfRange));
  return {.emitter = estimate->emitter->kind(),
          .cost = estimate->cost,
          .candidates = Candidates(std::move(calls))};
}

// For a cache of fixed size: the input of the graph that `fusion` alone reads, and only to give it
// out again as this result, with some elements replaced.
std::optional<int> UpdatedInput(const Node& fusion, const Region& region, size_t result) {
  const Graph& body = *fusion.body();
  const Node& choice = *body.outputs()[result]->producer;
  const EmitterKind emitter = fusion.fusion().emitter;
  const bool may_share_address = emitter == EmitterKind::kMatVec
                                     ? AsSliceUpdate(region, choice.result()).has_value()
                                     : emitter == EmitterKind::kLoop && fusion.results.size() == 1;
  if (!may_share_address || choice.op != Op::kWhere ||
      std::ranges::count(fusion.results[result]->users, Op::kReturn, &Node::op) != 1) {
    return std::nullopt;
  }
  for (int i = 0; i < std::ssize(fusion.operands); ++i) {
    const Value* inner = body.inputs()[i];
    const Value* outer = fusion.operands[i];
    if (outer->producer->op == Op::kInput && outer->users.size() == 1 && inner->users.size() == 1 &&
        inner->type == choice.result()->type && inner->type.elements() > 1 &&
        (inner == choice.operands[1] || inner == choice.operands[2])) {
      return i;
    }
  }
  return std::nullopt;
}

// The ONNX nodes for which `node` does more than round or rearrange a value.
void AddComputedBy(const Node& node, absl::flat_hash_set<const Origin*>& computed) {
  if (node.inner_graph() != nullptr) {
    for (const Node& inner : node.inner_graph()->nodes()) AddComputedBy(inner, computed);
  } else if (!node.operands.empty() && node.op != Op::kConvert && !IsView(node.op)) {
    for (const auto& origin : node.origins) computed.insert(origin.get());
  }
}

class PlanBuilder {
 public:
  PlanBuilder(const Graph& graph, const PassOptions& options, ByRegion<Launch>& emitted)
      : graph_(graph), options_(options), emitted_(emitted) {}

  Plan Build() && {
    for (const Node& node : graph_.nodes()) AddComputedBy(node, computed_);
    for (const Value* input : graph_.inputs()) {
      Define(input, Buffer::Kind::kInput).port = static_cast<int>(plan_.input_types.size());
      plan_.input_types.push_back(input->type);
    }
    AddNodes(graph_);
    for (const Value* output : graph_.outputs()) AddOutput(output);
    return std::move(plan_);
  }

 private:
  void AddNodes(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      ThrowIfInterrupted();
      if (node.op == Op::kConstant)
        Define(node.result(), Buffer::Kind::kConstant).constant = *node.result()->constant();
      if (node.op == Op::kSeed) Define(node.result(), Buffer::Kind::kSeed);
      if (node.op == Op::kFusion) AddFusion(node);
      if (node.op == Op::kBitCast) {
        const int shared = BuffersOf(node.operands)[0];
        buffer_of_[node.result()] = shared;
      }
      if (node.op == Op::kLoop)
        node.role == Role::kRecurrence ? AddRecurrence(node) : AddLoop(node);
      if (node.op == Op::kConcat) AddPlacedConcat(node);
      if (node.op == Op::kSlice) AddPlacedSlice(node);
    }
  }

  Buffer& Define(const Value* value, Buffer::Kind kind) {
    buffer_of_[value] = static_cast<int>(plan_.buffers.size());
    return plan_.buffers.emplace_back(Buffer{.kind = kind,
                                             .dtype = value->dtype(),
                                             .bytes = value->type.bytes(),
                                             .origins = value->producer->origins});
  }

  std::vector<int> BuffersOf(const std::vector<Value*>& values) const {
    std::vector<int> buffers;
    buffers.reserve(values.size());
    for (const Value* value : values) buffers.push_back(buffer_of_.at(BeforeReshapes(value)));
    return buffers;
  }

  std::vector<int> DefineResults(const Node& node, Buffer::Kind kind) {
    for (const Value* result : node.result_values()) {
      Buffer& buffer = Define(result, kind);
      buffer.spacing = SpacingOfPart(result);
      if (buffer.spacing)
        buffer.bytes = buffer.spacing->Span(result->type.elements()) * ByteWidth(buffer.dtype);
    }
    return BuffersOf(node.result_values());
  }

  void AddToSegment(Launch launch) {
    if (plan_.steps.empty() || !std::holds_alternative<Segment>(plan_.steps.back())) {
      plan_.steps.emplace_back(Segment{});
    }
    launch.repeats = repeats_;
    std::get<Segment>(plan_.steps.back()).launches.push_back(std::move(launch));
  }

  Origins ServedBy(const Node& fusion) const {
    absl::flat_hash_set<const Origin*> here;
    AddComputedBy(fusion, here);
    Origins served = fusion.origins;
    std::erase_if(served, [&](const auto& origin) {
      return here.contains(origin.get()) || !computed_.contains(origin.get());
    });
    return served;
  }

  Launch Emit(const Region& region) {
    const auto emit = [&] {
      PassOptions options = OptionsFor(region, options_);
      const bool is_prepared = region.RunsOnce();
      options.tunes &= !is_prepared;
      // Plans know equal weights by the source that prepares them.
      options.takes_sizes &= !is_prepared;
      return EmitLaunch(region, options);
    };
    Launch launch = IsKeptInFp32(region, options_) ? emit() : emitted_.Find(region, emit);
    launch.origins = region.origins();
    return launch;
  }

  // Returns the copy's buffer, which is a temporary.
  int AddCopy(const Value* value, Origins origins) {
    const bool is_narrow = IsNarrow(value->dtype());
    if (!is_narrow && !IsComputable(value->dtype()))
      throw Unsupported("the type ", value->dtype(), " is not supported");
    Graph identity;
    identity.AddOutput(
        identity.AddInput(is_narrow ? Type{DType::kU8, {value->type.bytes()}} : value->type));
    Launch copy = Emit(Region::OfBody(identity));
    const int buffer = static_cast<int>(plan_.buffers.size());
    copy.origins = std::move(origins);
    copy.inputs = {buffer_of_.at(BeforeReshapes(value))};
    copy.outputs = {buffer};
    copy.kept_inputs = {0};
    copy.is_copy = true;
    plan_.buffers.push_back({.kind = Buffer::Kind::kTemporary,
                             .dtype = identity.outputs()[0]->dtype(),
                             .bytes = value->type.bytes(),
                             .origins = copy.origins});
    AddToSegment(std::move(copy));
    return buffer;
  }

  void AddPlacedConcat(const Node& concat) {
    Buffer::Place place{DefineResults(concat, Buffer::Kind::kTemporary)[0]};
    for (const Value* operand : concat.operands) {
      int part = buffer_of_.at(BeforeReshapes(operand));
      // The input of a loop's body is a temporary from outside.
      if (plan_.buffers[part].kind != Buffer::Kind::kTemporary ||
          BeforeReshapes(operand)->producer->op == Op::kInput)
        part = AddCopy(operand, concat.origins);
      plan_.buffers[part].kind = Buffer::Kind::kPart;
      Buffer& buffer = plan_.buffers[part];
      buffer.place = place;
      place.offset +=
          buffer.spacing ? buffer.spacing->width * ByteWidth(buffer.dtype) : operand->type.bytes();
    }
  }

  void AddPlacedSlice(const Node& slice) {
    const Buffer::Place place{BuffersOf(slice.operands)[0], PlaceOfSlice(slice).value()};
    Define(slice.result(), Buffer::Kind::kPart).place = place;
  }

  bool HoldsWeights(int buffer) const {
    const Buffer::Kind kind = plan_.buffers[buffer].kind;
    return kind == Buffer::Kind::kConstant || kind == Buffer::Kind::kPrepared;
  }

  void AddRecurrence(const Node& loop) {
    const std::vector<int> inputs = BuffersOf(loop.operands);
    std::vector<bool> is_weight;
    is_weight.reserve(inputs.size());
    for (const int input : inputs) is_weight.push_back(HoldsWeights(input));
    Launch launch = EmitRecurrence(loop, is_weight, options_);
    launch.fusion = fusions_++;
    launch.inputs = inputs;
    launch.outputs = DefineResults(loop, Buffer::Kind::kTemporary);
    AddToSegment(std::move(launch));
  }

  void AddFusion(const Node& node) {
    const std::vector<int> inputs = BuffersOf(node.operands);
    Region region = RegionWithGaps(node);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (HoldsWeights(inputs[i])) region.weights.push_back(region.inputs[i]);
    }
    const bool prepared = region.RunsOnce() && region.spacings.empty();
    std::vector<std::optional<int>> kept(node.results.size());
    // A run that overflows is repeated, from the same inputs.
    for (size_t i = 0; i < kept.size() && !options_.checks_fp16_range; ++i)
      kept[i] = UpdatedInput(node, region, i);
    if (node.fusion().emitter == EmitterKind::kLoop) region.updated_input = kept[0];
    Launch launch = Emit(region);
    launch.fusion = fusions_++;
    launch.served = ServedBy(node);
    launch.kept_inputs = std::move(kept);
    launch.inputs = inputs;
    launch.outputs =
        DefineResults(node, prepared ? Buffer::Kind::kPrepared : Buffer::Kind::kTemporary);
    if (prepared) {
      plan_.preparation.push_back(std::move(launch));
    } else {
      AddToSegment(std::move(launch));
    }
  }

  void AddEdge(LoopEdge edge) {
    edge.outputs.push_back(edge.iteration);
    if (edge.condition) edge.inputs.push_back(*edge.condition);
    for (const LoopEdge::Copy& copy : edge.copies) {
      edge.inputs.push_back(copy.from);
    }
    plan_.steps.emplace_back(std::move(edge));
  }

  // The state lies in the loop's results all along.
  void AddLoop(const Node& node) {
    const attr::Loop& loop = node.loop();
    const Graph& body = *loop.body;
    const std::vector<int> operands = BuffersOf(node.operands);
    const std::vector<int> results = DefineResults(node, Buffer::Kind::kTemporary);
    Define(body.inputs()[0], Buffer::Kind::kTemporary);
    LoopEdge edge{.origins = node.origins,
                  .trips = loop.trips.constant(),
                  .iteration = buffer_of_.at(body.inputs()[0]),
                  .condition = loop.has_condition ? std::optional(results[0]) : std::nullopt,
                  .outputs = results};
    for (int i = 0; i < std::ssize(operands); ++i) {
      buffer_of_[body.inputs()[i + 1]] = i < loop.states ? results[i] : operands[i];
      if (i < loop.states) edge.copies.push_back({operands[i], results[i]});
    }
    const int64_t start = std::ssize(plan_.steps);
    AddEdge(edge);
    const int64_t outer_repeats =
        std::exchange(repeats_, CheckedMul(repeats_, loop.known_trips().constant()));
    AddNodes(body);
    edge.copies.clear();
    for (int i = 0; i < std::ssize(results); ++i) {
      const Value* output = body.outputs()[i];
      int from = BuffersOf({body.outputs()[i]})[0];
      if (from == results[i] || output->type.elements() == 0) continue;
      // The copies run side by side, so none may read what the edge writes.
      const int whole = plan_.PlaceOf(from).whole;
      if (whole == edge.iteration || std::ranges::count(results, whole) > 0)
        from = AddCopy(output, node.origins);
      edge.copies.push_back({from, results[i], i >= loop.states});
    }
    repeats_ = outer_repeats;
    edge.to_other_edge = start - std::ssize(plan_.steps);
    std::get<LoopEdge>(plan_.steps[start]).to_other_edge = -edge.to_other_edge;
    AddEdge(std::move(edge));
  }

  // A value is written straight to the caller's buffer where it can be, and otherwise copied.
  void AddOutput(const Value* output) {
    int buffer = buffer_of_.at(BeforeReshapes(output));
    const int port = static_cast<int>(plan_.output_types.size());
    plan_.output_types.push_back(output->type);
    if (output->type.elements() == 0) return;
    if (plan_.buffers[buffer].kind != Buffer::Kind::kTemporary)
      buffer = AddCopy(output, output->producer->origins);
    plan_.buffers[buffer].kind = Buffer::Kind::kOutput;
    plan_.buffers[buffer].port = port;
  }

  const Graph& graph_;
  const PassOptions& options_;
  ByRegion<Launch>& emitted_;
  Plan plan_;
  int fusions_ = 0;
  int64_t repeats_ = 1;
  absl::flat_hash_set<const Origin*> computed_;
  absl::flat_hash_map<const Value*, int> buffer_of_;
};

}  // namespace

Plan BuildPlan(const Graph& fused, const PassOptions& options, ByRegion<Launch>& emitted) {
  return PlanBuilder(fused, options, emitted).Build();
}

}  // namespace opf
