#include "ir/eval/evaluator.h"

#include <algorithm>
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/eval/primitives.h"
#include "ir/graph/loop.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

std::vector<Tensor> EvaluateWidened(const Node& node, const std::vector<Tensor>& operands) {
  const bool rounds = node.op == Op::kCast || Info(node.op).kind == OpKind::kOther;
  std::vector<Tensor> results;
  if (rounds) {
    results = EvaluateNode(node, operands);
  } else {
    const Type& type = node.result()->type;
    results = {
        EvaluatePrimitive(node.op, node.attributes, operands, {Widened(type.dtype), type.shape})};
  }
  for (Tensor& result : results) result = result.As(Widened(result.dtype()));
  return results;
}

std::vector<Tensor> EvaluateLoop(const Node& node, std::vector<Tensor> inputs,
                                 const NodeObserver& after_node) {
  const attr::Loop& loop = node.loop();
  inputs.emplace(inputs.begin());
  // A body around the loop may have widened them.
  for (size_t i = 1; i < inputs.size(); ++i)
    inputs[i] = inputs[i].As(node.operands[i - 1]->dtype());
  std::vector<Tensor> stacks;
  for (const auto& result : std::span(node.results).subspan(loop.states)) {
    Tensor& stack = stacks.emplace_back(result->dtype(), result->type.sizes());
    std::fill_n(stack.mutable_data(), stack.bytes(), std::byte{0});
  }
  const int64_t trips = loop.trips.constant();
  for (int64_t i = 0; i < trips && (!loop.has_condition || inputs[1].At<int64_t>(0) != 0); ++i) {
    ExpectLoopToEnd(i);
    inputs[0] = Tensor::Vector({i}).Reshaped({});
    const std::vector<Tensor> outputs = Evaluate(*loop.body, inputs, after_node);
    std::copy_n(outputs.begin(), loop.states, inputs.begin() + 1);
    for (size_t j = 0; j < stacks.size(); ++j) {
      const Tensor& slice = outputs[loop.states + j];
      std::copy_n(slice.data(), slice.bytes(), stacks[j].mutable_data() + i * slice.bytes());
    }
  }
  stacks.insert(stacks.begin(), inputs.begin() + 1, inputs.begin() + 1 + loop.states);
  return stacks;
}

std::vector<Tensor> ResultsOf(const Node& node, const std::vector<Tensor>& operands, bool widen,
                              const NodeObserver& after_node, uint64_t seed) {
  if (node.op == Op::kLoop && !widen) return EvaluateLoop(node, operands, after_node);
  if (node.op == Op::kSeed) return {Tensor::Of<uint64_t>(DType::kU64, {}, {seed})};
  return widen ? EvaluateWidened(node, operands) : EvaluateNode(node, operands);
}

std::vector<Tensor> Walk(const Graph& graph, const std::vector<Tensor>& inputs, bool widen,
                         const NodeObserver& after_node = {}, uint64_t seed = 0) {
  struct Live {
    Tensor tensor;
    size_t uses_left;
  };
  absl::flat_hash_map<const Value*, Live> live;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value* input = graph.inputs()[i];
    live[input] = {widen ? inputs[i].As(Widened(input->dtype())) : inputs[i], input->users.size()};
  }
  std::vector<Tensor> operands;
  for (const Node& node : graph.nodes()) {
    ThrowIfInterrupted();
    operands.clear();
    for (const Value* operand : node.operands) {
      Live& entry = live.at(operand);
      operands.push_back(entry.tensor);
      if (--entry.uses_left == 0) live.erase(operand);
    }
    if (node.op == Op::kInput || node.op == Op::kReturn) continue;
    try {
      std::vector<Tensor> results = ResultsOf(node, operands, widen, after_node, seed);
      if (after_node) after_node(node, operands, results);
      for (size_t i = 0; i < results.size(); ++i) {
        live[node.results[i].get()] = {std::move(results[i]), node.results[i]->users.size()};
      }
    } catch (const Error& error) {
      if (node.body() != nullptr) throw;  // A node of the body has named itself.
      throw error.Within(Describe(node.origins));
    }
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = operands[i].As(graph.outputs()[i]->dtype());
  }
  return operands;
}

bool IsBounded(const Node& node, int64_t most_elements) {
  const auto is_small = [&](const auto& value) {
    return value->type.is_static() && value->type.elements() <= most_elements;
  };
  const auto is_bounded = [&](const Node& inner) { return IsBounded(inner, most_elements); };
  return node.op != Op::kOpaque && node.op != Op::kSeed && node.op != Op::kLoop &&
         std::ranges::all_of(node.results, is_small) && !HasSymbols(node.attributes) &&
         (node.body() == nullptr || std::ranges::all_of(node.body()->nodes(), is_bounded));
}

}  // namespace

std::optional<Tensor> EvaluateIfConstant(const Value* value, size_t most_nodes,
                                         int64_t most_elements) {
  absl::flat_hash_set<const Node*> seen;
  std::vector<const Node*> order;
  const auto collect = [&](const auto& self, const Node& node) -> bool {
    if (!seen.insert(&node).second) return true;
    if (seen.size() > most_nodes || node.op == Op::kInput || !IsBounded(node, most_elements))
      return false;
    for (const Value* operand : node.operands) {
      if (!self(self, *operand->producer)) return false;
    }
    order.push_back(&node);
    return true;
  };
  if (!collect(collect, *value->producer)) return std::nullopt;
  Graph part;
  absl::flat_hash_map<const Value*, Value*> copies;
  for (const Node* node : order) {
    std::vector<Value*> operands = node->operands;
    for (Value*& operand : operands) operand = copies.at(operand);
    const Node& copy = part.InsertCopy(part.return_node(), *node, std::move(operands));
    for (size_t i = 0; i < copy.results.size(); ++i)
      copies[node->results[i].get()] = copy.results[i].get();
  }
  part.AddOutput(copies.at(value));
  return Evaluate(part, {})[0];
}

std::vector<Tensor> Evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const NodeObserver& after_node, uint64_t seed) {
  return Walk(graph, inputs, /*widen=*/false, after_node, seed);
}

std::vector<Tensor> EvaluateNode(const Node& node, const std::vector<Tensor>& operands) {
  if (node.body() != nullptr) return Walk(*node.body(), operands, /*widen=*/true);
  if (node.op == Op::kLoop) return EvaluateLoop(node, operands, {});
  if (node.op == Op::kBitCast) {
    const Type& type = node.result()->type;
    return {
        Tensor::CopyOf(type.dtype, type.sizes(), operands[0].As(node.operands[0]->dtype()).data())};
  }
  if (node.op == Op::kOpaque) throw Unsupported(node.opaque().reason);
  return {EvaluatePrimitive(node.op, node.attributes, operands, node.result()->type)};
}

Tensor EvaluatePrimitive(Op op, const Attributes& attributes, const std::vector<Tensor>& operands,
                         const Type& type) {
  if (op == Op::kConstant) return std::get<attr::Constant>(attributes).tensor;
  const Ints sizes = type.sizes();
  if (Product(sizes) == 0) return {type.dtype, sizes};
  if (op == Op::kCast || op == Op::kConvert) return operands[0].As(type.dtype);
  if (op == Op::kReshape) return operands[0].Reshaped(sizes);
  if (IsElementwise(op)) return EvaluateElementwise(op, operands, type);
  if (IsReduce(op))
    return EvaluateReduce(op, operands[0], std::get<attr::Reduce>(attributes).axes, sizes);
  if (IsView(op)) {
    return Pick(operands[0], ViewMap(op, attributes, operands[0].sizes(), sizes), sizes);
  }
  if (IsScatter(op)) return EvaluateScatter(op, operands[0], operands[1], operands[2]);
  if (IsConv(op)) {
    if (operands[1].elements() == 0) return BroadcastTo(Tensor::Scalar(type.dtype, 0), sizes);
    const ConvShape shape = ConvShape::Of(op, std::get<attr::Conv>(attributes), operands[0].sizes(),
                                          operands[1].sizes(), sizes);
    return EvaluateConv(shape, operands[0], operands[1], type);
  }
  switch (op) {
    case Op::kDims:
      return Tensor::Of(DType::kI64, sizes, ToInts(std::get<attr::Dims>(attributes).values));
    case Op::kIota: {
      Tensor iota(DType::kI64, sizes);
      iota.Write<int64_t>(0, Range(0, iota.elements()));
      return iota;
    }
    case Op::kConcat:
      return EvaluateConcat(operands, std::get<attr::Concat>(attributes).axis, sizes);
    case Op::kPad:
      return EvaluatePad(operands[0], operands[1], ToInts(std::get<attr::Pad>(attributes).before),
                         sizes);
    case Op::kTake: return EvaluateTake(operands, std::get<attr::Take>(attributes).axis, sizes);
    case Op::kTopK: return EvaluateTopK(operands, std::get<attr::TopK>(attributes), sizes);
    case Op::kNonZero:
      return EvaluateNonZero(operands[0], std::get<attr::NonZero>(attributes), sizes[1]);
    case Op::kSuppress:
      return EvaluateSuppress(operands[0], operands[1], std::get<attr::Suppress>(attributes),
                              sizes);
    case Op::kRoiAlign:
      return EvaluateRoiAlign(operands, std::get<attr::RoiAlign>(attributes), sizes).As(type.dtype);
    case Op::kMatMul: return EvaluateMatMul(operands, std::get<attr::MatMul>(attributes), type);
    case Op::kGemm:
      if (operands.size() == 3) {
        const Tensor b = EvaluateTake({operands[1], operands[2].As(DType::kI64)}, 0,
                                      {sizes[0], sizes[2], operands[1].sizes()[2]});
        return EvaluateMatMul({operands[0], b}, std::get<attr::MatMul>(attributes), type);
      }
      [[fallthrough]];
    case Op::kSplitFp16Gemm:
      return EvaluateMatMul({operands[0], operands[1]}, std::get<attr::MatMul>(attributes), type);
    case Op::kSplitTf32Gemm: {
      const Tensor unit = Tensor::Scalar(DType::kF32, operands[3].At<double>(0));
      const Tensor b = EvaluateElementwise(Op::kMul, {operands[1], unit}, operands[1].type());
      return EvaluateMatMul({operands[0], b}, std::get<attr::MatMul>(attributes), type);
    }
    case Op::kPartsGemm:
      return EvaluatePartsGemm(operands[0], operands[1], std::get<attr::Parts>(attributes));
    case Op::kRowStatistics:
      return EvaluateRowStatistics(operands[0], std::get<attr::Norm>(attributes), sizes);
    case Op::kNormedGemm:
      return EvaluateMatMul(
          {EvaluateStandardized(operands[0], operands[2]), operands[1].As(DType::kF32)},
          std::get<attr::MatMul>(attributes), type);
    case Op::kUnpack: return EvaluateUnpack(operands, type);
    case Op::kPackedMatMul: return EvaluatePackedMatMul(operands, type);
    case Op::kMagnitudeBound: {
      double bound = 0;
      for (const double value : operands[0].ToVector<double>())
        bound = std::isnan(value) ? value : std::max(bound, std::abs(value));
      return Tensor::Scalar(DType::kF32, bound);
    }
    case Op::kExtremes: {
      const Tensor flat = operands[0].Reshaped({operands[0].elements()});
      const auto extreme = [&](Op reduce) {
        return EvaluatePrimitive(reduce, attr::Reduce{{0}}, {flat}, {flat.dtype(), {1}});
      };
      return EvaluatePrimitive(Op::kConcat, attr::Concat{0},
                               {extreme(Op::kReduceMin), extreme(Op::kReduceMax)}, type);
    }
    default: throw InternalError(Info(op).name, " is not a primitive");
  }
}

}  // namespace opf
