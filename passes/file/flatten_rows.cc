#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "frontend/export/padding_mask.h"
#include "frontend/import/spell.h"
#include "passes/file/file_rules.h"

namespace opf {
namespace {

Shape AsMatrix(const Shape& shape) {
  return {Product(std::span(shape).first(shape.size() - 1)), shape.back()};
}

// The attributes that say so for a matrix, if the composite treats each row by itself.
std::optional<OnnxAttributes> AlongRows(const Node& node) {
  const int64_t last = node.result()->type.rank() - 1;
  if (IsOnnx(node, "Split")) {
    const std::optional<AxisPart> part = AsAxisPart(node.result());
    if (!part || part->axis != last) return std::nullopt;
    return OnnxAttributes{{"axis", int64_t{1}}};
  }
  const auto stays_in_row = [&](const Node& inner) {
    return IsElementwise(inner.op) || inner.op == Op::kConstant || inner.op == Op::kInput ||
           inner.op == Op::kReturn || (IsReduce(inner.op) && inner.reduce().axes == Ints{last});
  };
  const std::list<Node>& body = node.body()->nodes();
  if (node.results.size() > 1 || !std::ranges::all_of(body, stays_in_row)) return std::nullopt;
  for (const char* name : {"Gelu", "Pow", "Clip", "HardSigmoid", "HardSwish", "Mish", "Swish",
                           "LeakyRelu", "Elu", "Softplus", "Max", "Min"}) {
    if (IsOnnx(node, name)) return OnnxAttributes{};
  }
  if (std::ranges::none_of(body, IsReduce, &Node::op)) return std::nullopt;
  for (const char* name : {"LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"}) {
    if (IsOnnx(node, name)) return OnnxAttributes{{"axis", int64_t{-1}}};
  }
  if (!IsOnnx(node, "ReduceMean")) return std::nullopt;
  return node.operands.size() == 1 ? OnnxAttributes{{"axes", Ints{1}}} : OnnxAttributes{};
}

bool WorksOnRows(const Node& node) {
  if (node.results.empty() || node.result()->type.rank() < 3 || !IsFloat(node.result()->dtype()) ||
      IsSameForAllRows(node.result()))
    return false;
  if (node.op == Op::kMatMul) return node.operands[1]->type.rank() == 2;
  const Shape& shape = node.result()->shape();
  const auto has_rows = [&](const Value* operand) {
    return IsSameForAllRows(operand) ||
           (operand->type.rank() == std::ssize(shape) &&
            std::equal(shape.begin(), shape.end() - 1, operand->shape().begin()));
  };
  return (IsElementwise(node.op) || (node.op == Op::kComposite && AlongRows(node))) &&
         std::ranges::all_of(node.operands, has_rows);
}

bool IsRowOperand(const Node& node, size_t index) {
  return node.op == Op::kMatMul ? index == 0 : !IsSameForAllRows(node.operands[index]);
}

// A residual sum that is only normalized, by the operator or by its formula.
bool IsSkipBeforeNorm(const Node* node) {
  if (node->op != Op::kAdd || std::ranges::any_of(node->operands, IsSameForAllRows)) return false;
  const auto& users = node->result()->users;
  const auto reduces = [](const Node* user) {
    return IsOnnx(*user, "LayerNormalization") || IsOnnx(*user, "ReduceMean");
  };
  return std::ranges::any_of(users, reduces) && std::ranges::all_of(users, [&](const Node* user) {
           return reduces(user) || user->op == Op::kSub;
         });
}

// The operator, or the residual sum in front of it.
bool IsInSkipNorm(const Node& node) {
  if (IsOnnx(node, "LayerNormalization")) return IsSkipBeforeNorm(node.operands[0]->producer);
  return IsSkipBeforeNorm(&node) && IsOnnx(*node.result()->users[0], "LayerNormalization");
}

// Nodes that pass rows to each other, in the graph's order.
class RowGroup {
 public:
  void Add(Node& node) {
    nodes_.push_back(&node);
    members_.insert(&node);
  }

  int CountSavedNodes() const {
    int saved = 0;
    absl::flat_hash_set<const Value*> inputs;
    for (const Node* node : nodes_) {
      for (size_t i = 0; i < node->operands.size(); ++i) {
        const Value* operand = node->operands[i];
        if (IsRowOperand(*node, i) && !members_.contains(operand->producer) &&
            inputs.insert(operand).second)
          saved += SavedOnInput(operand);
      }
      for (const Value* result : node->result_values()) saved += SavedOnOutput(result);
      if (node->op == Op::kMatMul && IsGivenAddend(node->result())) ++saved;
    }
    // Reshaping a matrix back needs a vector of the free sizes, unless a -1 stands for the only
    // one.
    const bool needs_sizes =
        std::ranges::count(nodes_[0]->result()->shape(), false, &Dim::is_constant) > 1;
    return needs_sizes ? saved - kNodesForSizes : saved;
  }

  // ONNX Runtime on a GPU joins a bias to the GELU or the norm behind it, which beats its Gemm,
  // unless all sizes are fixed. It joins a residual to a norm, but not for matrices. Any
  // transformer ends with one such norm, and BERT's kind has them throughout.
  bool WouldSlowRuntimes() const {
    const auto takes_bias = [](const Node* node) {
      return node->op == Op::kMatMul && IsGivenAddend(node->result());
    };
    return (!nodes_[0]->result()->type.is_static() && std::ranges::any_of(nodes_, takes_bias)) ||
           std::ranges::count_if(nodes_, IsSkipBeforeNorm) > 1;
  }

  Origins origins() const {
    Origins all;
    for (const Node* node : nodes_) Merge(all, node->origins);
    return all;
  }

  void Flatten(Graph& graph, int opset) const {
    absl::flat_hash_map<const Value*, Value*> matrices;
    for (Node* node : nodes_) {
      Builder builder(graph, *node, node->origins);
      std::vector<Value*> operands = node->operands;
      for (size_t i = 0; i < operands.size(); ++i) {
        const Expr x = builder.Wrap(operands[i]);
        if (matrices.contains(x) && IsRowOperand(*node, i)) {
          operands[i] = matrices.at(x);
        } else if (IsRowOperand(*node, i)) {
          operands[i] = matrices[x] = Reshape(x, AsMatrix(x.shape()));
        } else if (x.rank() > 2) {
          operands[i] = Reshape(x, {x.dim(-1)});
        }
      }
      const std::vector<Expr> results = OnMatrices(builder, opset, *node, operands);
      for (size_t i = 0; i < results.size(); ++i) {
        const Expr shaped = Reshape(results[i], node->results[i]->shape());
        matrices[shaped] = results[i];
        Graph::ReplaceUses(node->results[i].get(), shaped);
      }
    }
  }

 private:
  static constexpr int kNodesForSizes = 3;

  static std::vector<Expr> OnMatrices(Builder& builder, int opset, const Node& node,
                                      std::vector<Value*> operands) {
    if (node.op != Op::kComposite)
      return {builder.Emit(node.op, operands, node.attributes, {node.result()->dtype()})};
    if (IsOnnx(node, "ReduceMean") && operands.size() == 2) operands[1] = builder.Dims({1}, {1});
    return RespellAll(builder, opset, node, operands, *AlongRows(node));
  }

  static bool IsGivenAddend(const Value* matmul) {
    if (matmul->users.size() != 1 || matmul->users[0]->op != Op::kAdd) return false;
    const Node& sum = *matmul->users[0];
    const Value* other = sum.operands[sum.operands[0] == matmul ? 1 : 0];
    return sum.result()->type == matmul->type && IsSameForAllRows(other);
  }

  int SavedOnInput(const Value* value) const {
    const Node& source = *value->producer;
    if (source.op == Op::kConstant) return 0;
    if (source.op != Op::kReshape) return -1;
    const bool is_ours =
        std::ranges::all_of(value->users, [&](Node* user) { return members_.contains(user); });
    return (is_ours ? 1 : 0) - (source.operands[0]->shape() == AsMatrix(value->shape()) ? 0 : 1);
  }

  int SavedOnOutput(const Value* value) const {
    int saved = 0;
    bool needs_shape = false;
    for (const Node* user : value->users) {
      if (members_.contains(user)) continue;
      needs_shape |= user->op != Op::kReshape;
      if (user->op == Op::kReshape && user->result()->shape() == AsMatrix(value->shape())) ++saved;
    }
    return needs_shape ? saved - 1 : saved;
  }

  std::vector<Node*> nodes_;
  absl::flat_hash_set<const Node*> members_;
};

std::vector<RowGroup> FindRowGroups(Graph& graph, int opset) {
  std::vector<Node*> nodes;
  std::vector<size_t> parents;
  absl::flat_hash_map<const Node*, size_t> numbers;
  const auto leader = [&](size_t number) {
    while (parents[number] != number) number = parents[number] = parents[parents[number]];
    return number;
  };
  absl::flat_hash_map<const Value*, size_t> first_readers;
  const auto is_skip = [](const Node& node) { return IsSkipBeforeNorm(&node); };
  const bool is_post_norm = std::ranges::count_if(graph.nodes(), is_skip) > 1;
  for (Node& node : graph.nodes()) {
    if (!WorksOnRows(node) || (is_post_norm && IsInSkipNorm(node))) continue;
    const Shape& shape = node.result()->shape();
    if (!HasInputSizes(graph, shape) || !ReshapesEmptyTensors(AsMatrix(shape), shape, opset))
      continue;
    const size_t own = numbers[&node] = parents.emplace_back(nodes.size());
    nodes.push_back(&node);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value* operand = node.operands[i];
      if (!IsRowOperand(node, i)) continue;
      const size_t other = numbers.contains(operand->producer)
                               ? numbers.at(operand->producer)
                               : first_readers.try_emplace(operand, own).first->second;
      parents[leader(own)] = leader(other);
    }
  }
  std::map<size_t, RowGroup> by_leader;
  for (size_t i = 0; i < nodes.size(); ++i) by_leader[leader(i)].Add(*nodes[i]);
  std::vector<RowGroup> groups;
  groups.reserve(by_leader.size());
  for (auto& [number, group] : by_leader) groups.push_back(std::move(group));
  return groups;
}

}  // namespace

bool IsSameForAllRows(const Value* value) {
  const Shape& shape = value->shape();
  return shape.empty() ||
         std::count(shape.begin(), shape.end() - 1, Dim(1)) == std::ssize(shape) - 1;
}

bool FlattenRows(Graph& graph, PassContext& context) {
  // Only a bias that joins its matmul makes up for the reshapes, and that reorders rounding.
  if (context.options.strict) return false;
  constexpr std::string_view kName = "flatten-rows";
  context.offered_rules.emplace(kName);
  const auto marks_encoder = [&](const Node& node) {
    return UnsqueezesPaddingMask(node, context.options.opset);
  };
  if (std::ranges::any_of(graph.nodes(), marks_encoder)) return false;
  std::vector<RowGroup> groups = FindRowGroups(graph, context.options.opset);
  std::erase_if(groups, [&](const RowGroup& group) {
    return group.WouldSlowRuntimes() || group.CountSavedNodes() <= 0 ||
           !context.Decide(kName, group.origins());
  });
  for (const RowGroup& group : groups) group.Flatten(graph, context.options.opset);
  graph.EraseDeadNodes();
  return !groups.empty();
}

}  // namespace opf
