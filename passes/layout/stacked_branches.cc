#include "passes/layout/stacked_branches.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/graph/builder.h"
#include "ir/graph/counterparts.h"
#include "ir/graph/walk.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

// Fewer run side by side as they are.
constexpr int64_t kLeastBranches = 4;
constexpr int kLongestBranch = 256;
// Weights exist twice while a plan loads, and the sums of all branches exist at once.
constexpr int64_t kMostStackedWeightBytes = int64_t{1} << 30;
constexpr int64_t kMostStackedSumBytes = int64_t{1} << 26;

using NodeSet = absl::flat_hash_set<const Node*>;

bool TakesAxisOfBranches(const Node& node) {
  // Quantized and packed weights have kernels that take one matrix.
  const auto is_plain = [](const Value* operand) {
    return IsFloat(operand->dtype()) &&
           (BeforeViews(operand)->constant() != nullptr || !IsWeight(operand));
  };
  if (node.role != Role::kNone) return false;
  if (node.op == Op::kMatMul) return std::ranges::all_of(node.operands, is_plain);
  if (node.op == Op::kTake) return node.take().axis == 0;
  return IsElementwise(node.op) || IsReduce(node.op) || (IsView(node.op) && node.op != Op::kWindow);
}

bool DoTheSame(const Node& a, const Node& b) {
  return a.op == b.op && TakesAxisOfBranches(a) && TakesAxisOfBranches(b) &&
         a.result()->type == b.result()->type && ToText(a.attributes) == ToText(b.attributes) &&
         std::ranges::equal(a.operands, b.operands, {}, &Value::type, &Value::type);
}

bool EndAlike(const Value* a, const Value* b) {
  constexpr int kComparedSteps = 4;
  for (int step = 0; step < kComparedSteps && a != b; ++step) {
    const auto starts_branch = [](const Value* value) {
      return value->producer->op == Op::kSlice || !TakesAxisOfBranches(*value->producer);
    };
    if (step > 0 && starts_branch(a) && starts_branch(b)) break;
    if (!DoTheSame(*a->producer, *b->producer)) return false;
    a = a->producer->operands[0];
    b = b->producer->operands[0];
  }
  return true;
}

// The axis along which each is the slice that follows the one before, if they are such.
std::optional<int64_t> AxisOfNeighbours(const Counterparts& values) {
  const Node& first = *values[0]->producer;
  for (int64_t axis = 0; first.op == Op::kSlice && axis < values[0]->type.rank(); ++axis) {
    attr::Slice next = first.slice();
    const auto is_next = [&](const Value* value) {
      const Node& own = *value->producer;
      const bool follows = own.op == Op::kSlice && own.operands[0] == first.operands[0] &&
                           own.slice().starts == next.starts && own.slice().steps == next.steps;
      next.starts[axis] = next.starts[axis] + value->shape()[axis] * next.steps[axis];
      return follows;
    };
    if (std::ranges::all_of(values, is_next)) return axis;
  }
  return std::nullopt;
}

Shape WithFirst(const Dim& first, Shape rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

class BranchStack {
 public:
  BranchStack(const Node& concat, Counterparts ends, const NodeSet& varying)
      : concat_(concat), ends_(std::move(ends)), count_(std::ssize(ends_)), varying_(varying) {
    Follow(ends_, 0);
  }

  bool Pays() const {
    const auto stays_inside = [&](const Node* node) {
      return std::ranges::all_of(node->result()->users, [&](const Node* user) {
        return user == &concat_ || members_.contains(user);
      });
    };
    const auto is_member = [&](const Node* node) { return members_.contains(node); };
    // Elementwise branches are one kernel already.
    return has_kernels_ && !is_tangled_ && weight_bytes_ <= kMostStackedWeightBytes &&
           sum_bytes_ <= kMostStackedSumBytes && copied_bytes_ <= result_bytes_ &&
           std::ranges::all_of(members_, stays_inside) && std::ranges::none_of(sources_, is_member);
  }

  Origins origins() const {
    Origins all;
    for (int64_t branch = 0; branch < count_; ++branch) {
      for (const Counterparts& step : steps_) Merge(all, step[branch]->producer->origins);
    }
    return all;
  }

  // The ends, joined along the Concat's axis.
  Expr Join(Builder& builder) {
    const int64_t axis = concat_.concat().axis;
    const Expr all = Stacked(builder, ends_);
    Shape joined = ends_[0]->shape();
    joined[axis] = joined[axis] * count_;
    builder.set_origins(concat_.origins);
    return Reshape(MoveAxis(all, 0, axis), joined);
  }

 private:
  void Follow(const Counterparts& values, int depth) {
    if (!is_step_.emplace(values, false).second) return;
    const Node& first = *values[0]->producer;
    if (AreOneValue(values) || AxisOfNeighbours(values)) {
      sources_.push_back(AreOneValue(values) ? &first : first.operands[0]->producer);
      return;
    }
    const auto is_alike = [&](const Value* value) { return DoTheSame(first, *value->producer); };
    if (depth == kLongestBranch || !std::ranges::all_of(values, is_alike)) return AddCopies(values);
    for (const Value* value : values) is_tangled_ |= !members_.insert(value->producer).second;
    is_tangled_ |= first.operands == values[1]->producer->operands;
    if (is_tangled_) return;
    const int64_t bytes = count_ * values[0]->type.bytes();
    if (first.op == Op::kMatMul) sum_bytes_ = std::max(sum_bytes_, bytes);
    if (first.op == Op::kMatMul || first.op == Op::kTake || depth == 0)
      result_bytes_ = std::max(result_bytes_, bytes);
    has_kernels_ |= !IsElementwise(first.op) && !IsView(first.op) && varying_.contains(&first);
    is_step_[values] = true;
    steps_.push_back(values);
    for (size_t i = 0; i < first.operands.size(); ++i) Follow(OperandsAt(values, i), depth + 1);
  }

  void AddCopies(const Counterparts& values) {
    for (const Value* value : values) {
      const Node* source = sources_.emplace_back(value->producer);
      (varying_.contains(source) ? copied_bytes_ : weight_bytes_) += value->type.bytes();
    }
  }

  // Its first axis has the branches, or 1 if they share the value.
  Expr Stacked(Builder& builder, const Counterparts& values) {
    if (const auto found = stacked_.find(values); found != stacked_.end())
      return builder.Wrap(found->second);
    const Expr result = is_step_.at(values) ? Step(builder, values) : Source(builder, values);
    stacked_[values] = result;
    return result;
  }

  Expr Source(Builder& builder, const Counterparts& values) const {
    const Shape& shape = values[0]->shape();
    builder.set_origins(concat_.origins);
    if (AreOneValue(values)) return Reshape(builder.Wrap(values[0]), WithFirst(1, shape));
    if (const std::optional<int64_t> axis = AxisOfNeighbours(values)) {
      builder.set_origins(OriginsOfEach(values));
      const Node& first = *values[0]->producer;
      Type all = values[0]->type;
      all.shape[*axis] = shape[*axis] * count_;
      Shape split = shape;
      split.insert(split.begin() + *axis, count_);
      return MoveAxis(
          Reshape(builder.Emit(Op::kSlice, first.operands, first.attributes, all), split), *axis,
          0);
    }
    std::vector<Expr> parts;
    parts.reserve(values.size());
    for (Value* value : values) parts.push_back(Reshape(builder.Wrap(value), WithFirst(1, shape)));
    return Concat(parts, 0);
  }

  Expr Step(Builder& builder, const Counterparts& values) {
    const Node& node = *values[0]->producer;
    std::vector<Expr> operands;
    operands.reserve(node.operands.size());
    for (size_t i = 0; i < node.operands.size(); ++i)
      operands.push_back(Stacked(builder, OperandsAt(values, i)));
    builder.set_origins(OriginsOfEach(values));
    const Expr x = operands[0];
    const Type type{values[0]->dtype(), WithFirst(x.dim(0), values[0]->shape())};
    const auto shifted = [](Ints axes) {
      for (int64_t& axis : axes) ++axis;
      return axes;
    };
    if (IsReduce(node.op)) return Reduce(node.op, x, shifted(node.reduce().axes));
    switch (node.op) {
      case Op::kReshape: return Reshape(x, type.shape);
      case Op::kExpand: return Expand(WithRank(x, type.rank()), type.shape);
      case Op::kTranspose: {
        Ints order = shifted(node.transpose().order);
        order.insert(order.begin(), 0);
        return Transpose(x, order);
      }
      case Op::kSlice: {
        attr::Slice slice{WithFirst(0, node.slice().starts), node.slice().steps};
        slice.steps.insert(slice.steps.begin(), 1);
        return builder.Emit(Op::kSlice, {x}, slice, type);
      }
      case Op::kTake: return StackedTake(node, operands);
      case Op::kMatMul:
        if (node.operands[1]->type.rank() == 2 && !node.matmul().transpose_a)
          return StackedLayer(node, operands);
        break;
      default: break;
    }
    std::vector<Value*> aligned;
    aligned.reserve(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      // Rules know a literal or a bias by its shape.
      aligned.push_back(operands[i].dim(0) == 1 ? node.operands[i]
                                                : WithRank(operands[i], type.rank()));
    }
    return builder.Emit(node.op, std::move(aligned), node.attributes, {type.dtype});
  }

  // Batch axes that only one side has would make a GEMM copy the other. So the samples become rows,
  // and the branches become rows or columns where they share an operand.
  Expr StackedLayer(const Node& layer, const std::vector<Expr>& operands) const {
    Builder& builder = operands[0].builder();
    const Type& own = layer.result()->type;
    const Dim k = operands[0].dim(-1);
    const Dim n = own.shape.back();
    const Dim m = Product(std::span(own.shape).first(own.rank() - 1));
    const DType dtype = operands.size() == 3 ? Widened(own.dtype) : own.dtype;
    const auto multiply = [&](Value* a, Value* b) {
      return builder.Emit(Op::kMatMul, {a, b}, layer.attributes, {dtype});
    };
    const Expr x = Reshape(operands[0], {operands[0].dim(0), m, k});
    const Expr weights = operands[1];
    // It would lie behind a transposition of the columns.
    const bool has_epilogue = operands.size() == 3 ||
                              std::ranges::any_of(layer.result()->users, IsElementwise, &Node::op);
    const auto products = [&] {
      if (weights.dim(0) == 1) return multiply(Reshape(x, {x.dim(0) * m, k}), layer.operands[1]);
      if (x.dim(0) != 1 || (has_epilogue && m != 1)) return multiply(x, weights);
      const Expr all = layer.matmul().transpose_b
                           ? Reshape(weights, {n * count_, k})
                           : Reshape(MoveAxis(weights, 0, 1), {k, n * count_});
      return MoveAxis(Reshape(multiply(Reshape(x, {m, k}), all), {m, count_, n}), 1, 0);
    };
    const Expr sums =
        Reshape(products(), WithFirst(x.dim(0) == 1 ? weights.dim(0) : x.dim(0), own.shape));
    if (operands.size() == 2) return sums;
    return Convert(sums + Convert(WithRank(operands[2], sums.rank()), dtype), own.dtype);
  }

  Expr StackedTake(const Node& take, const std::vector<Expr>& operands) const {
    Builder& builder = operands[0].builder();
    const int rank = take.result()->type.rank() - take.operands[0]->type.rank() +
                     static_cast<int>(operands.size());
    std::vector<Expr> indices;
    const bool has_one_table = operands[0].dim(0) == 1;
    if (!has_one_table) indices.push_back(WithRank(builder.Iota({count_}), rank));
    for (const Expr index : std::span(operands).subspan(1))
      indices.push_back(WithRank(index, rank));
    return Take(has_one_table ? builder.Wrap(take.operands[0]) : operands[0], indices);
  }

  // Broadcasting would add the missing axes in front of the branches.
  static Expr WithRank(Expr x, int rank) {
    Shape shape = x.shape();
    shape.insert(shape.begin() + 1, rank - x.rank(), 1);
    return Reshape(x, shape);
  }

  static Origins OriginsOfEach(const Counterparts& values) {
    Origins origins;
    for (const Value* value : values) Merge(origins, value->producer->origins);
    return origins;
  }

  const Node& concat_;
  Counterparts ends_;
  int64_t count_;
  const NodeSet& varying_;
  std::vector<Counterparts> steps_;
  absl::flat_hash_map<Counterparts, bool> is_step_;
  absl::flat_hash_map<Counterparts, Value*> stacked_;
  NodeSet members_;
  std::vector<const Node*> sources_;
  int64_t weight_bytes_ = 0, sum_bytes_ = 0, copied_bytes_ = 0;
  int64_t result_bytes_ = 0;  // What its kernels move anyway, beside which a copy is cheap.
  bool has_kernels_ = false;
  bool is_tangled_ = false;  // Branches share a node, or would if duplicates were merged.
};

// Returns whether it replaced the Concat.
bool StackParts(Graph& graph, Node& concat, NodeSet& varying, PassContext& context) {
  const int first_new = graph.next_id();
  Builder builder(graph, concat, concat.origins);
  std::vector<Expr> parts;
  for (auto first = concat.operands.begin(); first != concat.operands.end();) {
    const auto last = std::find_if(first + 1, concat.operands.end(),
                                   [&](const Value* part) { return !EndAlike(*first, part); });
    const Counterparts run(std::exchange(first, last), last);
    if (std::ssize(run) >= kLeastBranches && run[0]->type.elements() > 0) {
      BranchStack stack(concat, run, varying);
      if (stack.Pays() && context.Decide(step::kStackBranches, stack.origins())) {
        parts.push_back(stack.Join(builder));
        continue;
      }
    }
    for (Value* part : run) parts.push_back(builder.Wrap(part));
  }
  if (parts.size() == concat.operands.size()) return false;
  Graph::ReplaceUses(concat.result(), Concat(parts, concat.concat().axis));
  const auto varies = [&](const Value* value) { return varying.contains(value->producer); };
  auto added = concat.position;
  while (std::prev(added)->id >= first_new) --added;
  for (; added != concat.position; ++added) {
    if (std::ranges::any_of(added->operands, varies)) varying.insert(&*added);
  }
  return true;
}

void StackBranches(Graph& graph, PassContext& context) {
  NodeSet varying = FindVaryingNodes(graph);
  bool has_stacked = false;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kConcat && varying.contains(&node))
      has_stacked |= StackParts(graph, node, varying, context);
  }
  if (has_stacked) Simplify(graph, context);
}

}  // namespace

Pass StackBranchesPass() { return {"stack-branches", StackBranches}; }

}  // namespace opf
