#include "passes/layout/channel_groups.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "ir/graph/builder.h"
#include "ir/graph/convolution.h"
#include "ir/graph/walk.h"
#include "passes/layout/channels_last.h"

namespace opf {
namespace {

constexpr int kMostSteps = 48;

// The image that the work in front of `closing` flattens to [images, groups, rest], if that work is
// elementwise or reduces whole groups, and nothing else reads it.
Value* FindImage(const Node& closing) {
  const Shape& groups = closing.operands[0]->shape();
  const Shape& shape = closing.result()->shape();
  if (groups.size() != 3 || shape.size() < 3 || groups[0] != shape[0] || groups[1] == shape[1] ||
      closing.result()->type.elements() == 0 || shape[1].constant() % groups[1].constant() != 0)
    return nullptr;
  std::vector<const Node*> openings;
  bool reduces = false;
  const Walked work = WalkProducers(closing.operands[0], kMostSteps, [&](const Node& node) {
    if (node.results.size() != 1) return Visit::kFound;
    const Shape& own = node.result()->shape();
    if (IsElementwise(node.op)) return Visit::kFollow;
    if (IsReduce(node.op) && node.operands[0]->shape() == groups) {
      reduces = true;
      return node.reduce().axes == Ints{2} ? Visit::kFollow : Visit::kFound;
    }
    if (own.empty() || own.back() == 1) return Visit::kStop;
    openings.push_back(&node);
    return node.op == Op::kReshape && own == groups ? Visit::kStop : Visit::kFound;
  });
  const auto is_inside = [&](const Node* user) {
    return user == &closing || std::ranges::count(work.followed, user) > 0;
  };
  const auto is_private = [&](const Node* node) {
    return node->result()->shape() != groups ||
           std::ranges::all_of(node->result()->users, is_inside);
  };
  return work.found_none() && reduces && openings.size() == 1 &&
                 std::ranges::all_of(work.followed, is_private)
             ? openings[0]->operands[0]
             : nullptr;
}

bool LiesBetweenConvolutions(const Value* image, const Value* result) {
  const auto is_image = [&](const Node& node) {
    return node.results.size() == 1 && node.result()->type.rank() >= 3;
  };
  const auto after = [&](const Node& node) {
    if (IsConv(node.op) || (node.op == Op::kTranspose && node.transpose().order.back() == 1))
      return Visit::kFound;
    return FollowIf(is_image(node) && TakesAnyLayout(node));
  };
  const auto before = [&](const Node& node) {
    if (IsConv(node.op)) return Visit::kFound;
    return FollowIf(is_image(node) && (TakesAnyLayout(node) || node.op == Op::kReshape));
  };
  return WalkUsers(result, kMostSteps, after).found != nullptr &&
         WalkProducers(image, kMostSteps, before).found != nullptr;
}

// Repeats the work on [images, groups, rest] as [images, pixels, groups, channels of a group].
class Regrouper {
 public:
  Regrouper(Builder& builder, Value* image, const Shape& groups)
      : builder_(builder), image_(image), groups_(groups) {}

  Expr TwinOf(Value* value) {
    if (const auto known = twins_.find(value); known != twins_.end())
      return builder_.Wrap(known->second);
    const Expr twin = Repeat(value);
    twins_[value] = twin;
    return twin;
  }

 private:
  Expr Repeat(Value* value) {
    const Node& node = *value->producer;
    if (value->type.rank() == 0) return builder_.Wrap(value);
    if (IsElementwise(node.op) && !IsWeight(value)) {
      std::vector<Value*> operands = node.operands;
      for (Value*& operand : operands) operand = TwinOf(operand);
      return builder_.Emit(node.op, std::move(operands), node.attributes, {value->dtype()});
    }
    if (IsReduce(node.op) && node.operands[0]->shape() == groups_)
      return Reduce(node.op, TwinOf(node.operands[0]), {1, 3});
    Shape shape = value->shape();
    if (shape.back() == 1) {
      shape.insert(shape.begin(), 3 - shape.size(), 1);
      return Reshape(builder_.Wrap(value), {shape[0], 1, shape[1], 1});
    }
    const Ints sizes = image_->type.sizes();
    const int64_t rank = std::ssize(sizes);
    return Reshape(Transpose(builder_.Wrap(image_), ToLast(rank, rank)),
                   {sizes[0], Product(sizes) / sizes[0] / sizes[1], groups_[1],
                    sizes[1] / groups_[1].constant()});
  }

  Builder& builder_;
  Value* image_;
  const Shape& groups_;
  absl::flat_hash_map<const Value*, Value*> twins_;
};

}  // namespace

void PutChannelGroupsLast(Graph& graph, PassContext& context) {
  // With fewer, the convolution's own kernel is as fast, and its epilogue starts the statistics.
  constexpr int64_t kLeastChannels = 64;
  std::vector<Node*> reshapes;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kReshape) reshapes.push_back(&node);
  }
  // A later norm then asks for the layout as a convolution does.
  for (Node* closing : reshapes | std::views::reverse) {
    Value* image = FindImage(*closing);
    Shape last = closing->result()->shape();
    if (image == nullptr || last[1].constant() < kLeastChannels ||
        !LiesBetweenConvolutions(image, closing->result()) ||
        !context.Decide(step::kChannelsLast, closing->origins))
      continue;
    Builder builder(graph, *closing, closing->origins);
    Value* groups = closing->operands[0];
    image = Reshape(builder.Wrap(image), last);
    std::rotate(last.begin() + 1, last.begin() + 2, last.end());
    const Expr twin = Reshape(Regrouper(builder, image, groups->shape()).TwinOf(groups), last);
    Graph::ReplaceUses(closing->result(), MoveAxis(twin, twin.rank() - 1, 1));
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
