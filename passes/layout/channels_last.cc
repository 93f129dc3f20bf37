#include "passes/layout/channels_last.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/graph/builder.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

Ints ToFirst(int64_t image_rank, int64_t rank) {
  Ints order = Range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + image_rank - 1, order.begin() + image_rank);
  return order;
}

template <class List>
List Reordered(const List& list, const Ints& order) {
  List reordered;
  for (const int64_t axis : order) reordered.push_back(list[axis]);
  return reordered;
}

Attributes WithChannelsLast(Attributes attributes, int64_t image_rank, int64_t rank) {
  const auto move = [&](int64_t& axis) { axis = ToFirst(image_rank, rank)[axis]; };
  const auto reorder = [&](auto& per_axis) {
    per_axis = Reordered(per_axis, ToLast(image_rank, rank));
  };
  if (auto* concat = std::get_if<attr::Concat>(&attributes)) move(concat->axis);
  if (auto* take = std::get_if<attr::Take>(&attributes)) move(take->axis);
  if (auto* window = std::get_if<attr::Window>(&attributes))
    std::ranges::for_each(window->axes, move);
  if (auto* pad = std::get_if<attr::Pad>(&attributes)) reorder(pad->before);
  if (auto* reduce = std::get_if<attr::Reduce>(&attributes)) {
    std::ranges::for_each(reduce->axes, move);
    std::ranges::sort(reduce->axes);
  }
  if (auto* slice = std::get_if<attr::Slice>(&attributes)) {
    reorder(slice->starts);
    reorder(slice->steps);
  }
  return attributes;
}

bool IsTranspose(const Node& node, Ints (*order)(int64_t, int64_t)) {
  if (node.op != Op::kTranspose) return false;
  const int64_t rank = std::ssize(node.transpose().order);
  return rank >= 3 && node.transpose().order == order(rank, rank);
}

// Such a convolution is a matmul from the start, and ends in a Transpose.
bool IsByteConvolution(const Node& node) {
  if (!IsTranspose(node, ToFirst)) return false;
  const Node& source = *BeforeReshapes(node.operands[0])->producer;
  return source.op == Op::kMatMul && HasByteOperands(source);
}

class LayoutChanger {
 public:
  LayoutChanger(Graph& graph, PassContext& context, const ChooseMatMul& choose_matmul)
      : graph_(graph), context_(context), choose_matmul_(choose_matmul) {
    for (const Node& node : graph.nodes()) {
      if (IsConv(node.op) || IsByteConvolution(node) ||
          (TakesAnyLayout(node) && std::ranges::any_of(node.operands, [&](const Value* operand) {
             return images_.contains(operand);
           })))
        images_.insert(node.result());
    }
    for (const Node& node : graph.nodes() | std::views::reverse) {
      const bool passes_on = TakesAnyLayout(node);
      if (IsConv(node.op) || MovesChannelsLast(node)) wanted_.insert(node.operands[0]);
      if (passes_on && wanted_.contains(node.result()))
        wanted_.insert(node.operands.begin(), node.operands.end());
      if (IsReduce(node.op) || (passes_on && indifferent_.contains(node.result())))
        indifferent_.insert(node.operands.begin(), node.operands.end());
    }
  }

  bool Run() && {
    for (Node& node : graph_.nodes()) {
      if (node.results.size() != 1 || node.result()->type.elements() == 0) continue;
      Builder builder(graph_, node, node.origins);
      if (IsTranspose(node, ToFirst) && !MovesChannelsLast(node) &&
          (wanted_.contains(node.result()) ||
           (IsByteConvolution(node) && indifferent_.contains(node.result())))) {
        twins_[node.result()] = {node.operands[0], node.result()->type.rank()};
      } else if (const std::optional<Twin> twin =
                     IsConv(node.op) ? Convolve(builder, node) : Follow(builder, node)) {
        Value* back = Transpose(builder.Wrap(twin->value),
                                ToFirst(twin->image_rank, twin->value->type.rank()));
        Graph::ReplaceUses(node.result(), back);
        twins_[back] = *twin;
        changed_ = true;
      }
    }
    graph_.EraseDeadNodes();
    return changed_;
  }

 private:
  // A value with its channels last.
  struct Twin {
    Value* value;
    int64_t image_rank;
  };

  // With three axes, the same Transpose moves them either way.
  bool MovesChannelsLast(const Node& node) const {
    return node.op == Op::kTranspose && node.transpose().order.size() >= 3 &&
           node.transpose().order.back() == 1 &&
           (node.result()->type.rank() > 3 || images_.contains(node.operands[0]) ||
            twins_.contains(node.operands[0]));
  }

  std::optional<Twin> Convolve(Builder& builder, const Node& conv) {
    const int64_t rank = conv.result()->type.rank();
    const PassOptions options = context_.options.For(conv.origins);
    const auto image = twins_.find(conv.operands[0]);
    const bool has_twin = image != twins_.end() && image->second.image_rank == rank;
    const ConvAsMatMul as_matmul = has_twin ? choose_matmul_(conv, options) : nullptr;
    if (!IsFloat(conv.result()->dtype()) ||
        !(wanted_.contains(conv.result()) || (as_matmul && indifferent_.contains(conv.result()))) ||
        !context_.Decide(step::kChannelsLast, conv.origins))
      return std::nullopt;
    if (as_matmul) return Twin{as_matmul(builder.Wrap(image->second.value)), rank};
    const Expr result = builder.Emit(conv.op, conv.operands, conv.attributes, conv.result()->type);
    return Twin{Transpose(result, ToLast(rank, rank)), rank};
  }

  std::optional<Twin> Follow(Builder& builder, const Node& node) {
    if (!TakesAnyLayout(node)) return std::nullopt;
    const Type& type = node.result()->type;
    const auto leads = [&](const Value* operand) {
      return twins_.contains(operand) &&
             (!IsElementwise(node.op) || operand->shape() == type.shape);
    };
    const auto leader = std::ranges::find_if(node.operands, leads);
    if (leader == node.operands.end()) return std::nullopt;
    int64_t image_rank = twins_.at(*leader).image_rank;
    const int64_t rank = (*leader)->type.rank();
    if (node.op == Op::kReshape && image_rank == rank) {
      image_rank = type.rank();
      return Twin{Reshape(Transpose(builder.Wrap(*leader), ToLast(rank, rank)),
                          Reordered(type.shape, ToLast(image_rank, image_rank))),
                  image_rank};
    }
    const bool drops_window =
        type.rank() >= image_rank && type.rank() <= rank &&
        std::equal(type.shape.begin(), type.shape.end(), (*leader)->shape().begin());
    if (node.op == Op::kReshape && !drops_window) return std::nullopt;
    std::vector<Value*> operands = node.operands;
    const bool has_one_image = node.op == Op::kPad || node.op == Op::kTake;
    for (Value*& operand : std::span(operands).first(has_one_image ? 1 : operands.size())) {
      if (operand->type.rank() == 0) continue;
      Shape shape = operand->shape();
      shape.insert(shape.begin(), rank - shape.size(), 1);
      operand = Transpose(Reshape(builder.Wrap(operand), shape), ToLast(image_rank, rank));
    }
    Value* twin = builder.Emit(
        node.op, std::move(operands), WithChannelsLast(node.attributes, image_rank, rank),
        {type.dtype, Reordered(type.shape, ToLast(image_rank, type.rank()))});
    if (node.role == Role::kGrows && twin->producer->op == node.op)
      twin->producer->role = node.role;
    return Twin{twin, image_rank};
  }

  Graph& graph_;
  PassContext& context_;
  const ChooseMatMul& choose_matmul_;
  absl::flat_hash_set<const Value*> images_;  // They follow from a convolution.
  // Values that reach, in any layout, what wants its channels last, or else what does not mind.
  absl::flat_hash_set<const Value*> wanted_, indifferent_;
  absl::flat_hash_map<const Value*, Twin> twins_;
  bool changed_ = false;
};

}  // namespace

Ints ToLast(int64_t image_rank, int64_t rank) {
  Ints order = Range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.begin() + image_rank);
  return order;
}

bool TakesAnyLayout(const Node& node) {
  if (node.op == Op::kReshape) {
    // It regroups the pixels, as between an image and tokens, or drops the axes of a pool's window.
    const Shape& shape = node.result()->shape();
    const Shape& before = node.operands[0]->shape();
    return shape.size() >= 3 && before.size() >= 3 && shape[0] == before[0] &&
           shape[1] == before[1];
  }
  if (node.op == Op::kTake) return node.operands.size() == 2 && node.operands[1]->type.rank() == 1;
  return IsElementwise(node.op) || IsReduce(node.op) || node.op == Op::kPad ||
         node.op == Op::kConcat || node.op == Op::kSlice || node.op == Op::kWindow;
}

bool PutChannelsLast(Graph& graph, PassContext& context, const ChooseMatMul& choose_matmul) {
  const auto convolves = [](const Node& node) {
    return IsConv(node.op) || IsByteConvolution(node);
  };
  return std::ranges::any_of(graph.nodes(), convolves) &&
         LayoutChanger(graph, context, choose_matmul).Run();
}

}  // namespace opf
