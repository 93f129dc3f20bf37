#include <algorithm>
#include <ranges>

#include "frontend/export/padding_mask.h"
#include "frontend/import/onnx_op.h"
#include "frontend/import/spell.h"
#include "passes/file/file_rules.h"

namespace opf {
namespace {

// A run of reshapes and transposes. It cuts the source's axes into pieces, and reorders those.
class ComposedView {
 public:
  explicit ComposedView(const Shape& source) {
    for (int64_t axis = 0; axis < std::ssize(source); ++axis) {
      axes_.emplace_back();
      if (source[axis] != 1) axes_.back().push_back({source[axis], {axis}});
    }
  }

  bool Then(const Node& view) {
    if (view.op == Op::kReshape) return Regroup(view.result()->shape());
    std::vector<Axis> moved;
    moved.reserve(axes_.size());
    for (const int64_t axis : view.transpose().order) moved.push_back(axes_[axis]);
    axes_ = std::move(moved);
    return true;
  }

  // A reshape to `shape`, a transpose by `order`, and a reshape to the result's shape.
  struct Steps {
    Shape shape;
    Ints order;
  };

  // Three ways, of which the first two may do without one of the reshapes.
  std::vector<Steps> Ways() const {
    const Axis pieces = Pieces();
    std::vector<Axis> by_source;
    for (const Piece& piece : pieces) {
      if (by_source.empty() || by_source.back().back().place[0] != piece.place[0])
        by_source.emplace_back();
      by_source.back().push_back(piece);
    }
    std::vector<Axis> apart;
    for (const Piece& piece : pieces) apart.push_back({piece});
    std::vector<Steps> ways;
    for (const std::vector<Axis>& axes : {axes_, by_source, apart}) {
      if (std::optional<Steps> steps = Moving(axes)) ways.push_back(*steps);
    }
    return ways;
  }

 private:
  struct Piece {
    Dim size;
    Ints place;  // The source's axis, and then which part of each cut. This sorts as memory does.
  };
  using Axis = std::vector<Piece>;

  Axis Pieces() const {
    Axis pieces;
    for (const Axis& axis : axes_) pieces.insert(pieces.end(), axis.begin(), axis.end());
    return pieces;
  }

  bool Regroup(const Shape& shape) {
    Axis pieces = Pieces();
    auto next = pieces.begin();
    axes_.clear();
    for (Dim rest : shape) {
      Axis& axis = axes_.emplace_back();
      while (rest != 1) {
        if (next == pieces.end()) return false;
        if (const std::optional<Dim> more = Quotient(rest, next->size)) {
          rest = *more;
          axis.push_back(*next++);
          continue;
        }
        const std::optional<Dim> inner = Quotient(next->size, rest);
        if (!inner) return false;
        axis.emplace_back(std::exchange(rest, 1), next->place).place.push_back(0);
        next->size = *inner;
        next->place.push_back(1);
      }
    }
    return next == pieces.end();
  }

  static std::optional<Dim> Quotient(const Dim& whole, const Dim& part) {
    const Dim quotient = FloorDiv(whole, part);
    return quotient * part == whole ? std::optional(quotient) : std::nullopt;
  }

  // None unless the pieces of each axis lie together in the source.
  static std::optional<Steps> Moving(const std::vector<Axis>& axes) {
    Ints sorted = Range(0, std::ssize(axes));
    // An axis of size 1 stays in front.
    std::ranges::stable_sort(sorted, {}, [&](int64_t axis) {
      return axes[axis].empty() ? Ints{} : axes[axis][0].place;
    });
    Steps steps{.order = Ints(axes.size())};
    Axis in_memory;
    for (const int64_t axis : sorted) {
      steps.order[axis] = std::ssize(steps.shape);
      Dim& size = steps.shape.emplace_back(1);
      for (const Piece& piece : axes[axis]) size = size * in_memory.emplace_back(piece).size;
    }
    if (!std::ranges::is_sorted(in_memory, {}, &Piece::place)) return std::nullopt;
    return steps;
  }

  std::vector<Axis> axes_;
};

bool IsReshapeOrTranspose(const Node& node) {
  return node.op == Op::kReshape || node.op == Op::kTranspose;
}

bool MovesElements(const ComposedView::Steps& steps) {
  Ints moved = steps.order;
  std::erase_if(moved, [&](int64_t axis) { return steps.shape[axis] == 1; });
  return !std::ranges::is_sorted(moved);
}

size_t CountNodes(const ComposedView::Steps& steps, const Shape& from, const Shape& to) {
  if (!MovesElements(steps)) return from == to ? 0 : 1;
  Shape moved;
  for (const int64_t axis : steps.order) moved.push_back(steps.shape[axis]);
  return 1 + (steps.shape == from ? 0 : 1) + (moved == to ? 0 : 1);
}

// The importer keeps one whose operand has sizes that the inputs do not tell.
Replacement DropIdentity(Rewriter& r) {
  return IsOnnx(r.node(), "Identity") ? r.operand(0) : Replacement();
}

Replacement MergeViews(Rewriter& r) {
  constexpr size_t kMostViews = 8;
  constexpr size_t kMostAxes = 6;  // Runtimes are slow beyond it.
  std::vector<const Node*> run = {&r.node()};
  for (const Value* x = r.operand(0);
       IsReshapeOrTranspose(*x->producer) && x->users.size() == 1 && run.size() < kMostViews;
       x = run.back()->operands[0])
    run.push_back(x->producer);
  // Attention takes repeated heads as they are, if it still sees them.
  const auto repeats = [](const Node* user) { return IsOnnx(*user, "Expand"); };
  if (Product(r.root().shape()) == 0 ||
      (r.options().opset >= kAttentionOpset && r.root().rank() == 5 &&
       std::ranges::any_of(r.root()->users, repeats)))
    return {};
  for (; run.size() > 1; run.pop_back()) {
    const Expr x = r.Wrap(run.back()->operands[0]);
    ComposedView view(x.shape());
    if (!std::ranges::all_of(run | std::views::reverse,
                             [&](const Node* node) { return view.Then(*node); }))
      continue;
    const auto cost = [&](const ComposedView::Steps& steps) {
      return steps.order.size() > kMostAxes ? run.size()
                                            : CountNodes(steps, x.shape(), r.root().shape());
    };
    const ComposedView::Steps best = std::ranges::min(view.Ways(), {}, cost);
    // Of two spellings, the one that ends in its transpose shows how heads are laid out.
    const bool is_clearer = run.size() == 2 && cost(best) == 2 && r.node().op == Op::kReshape &&
                            best.shape != x.shape() && best.order.size() <= kMostAxes;
    if (cost(best) >= run.size() && !is_clearer) continue;
    for (const Node* node : run) r.Absorb(node->result());
    const Expr moved = MovesElements(best) ? Transpose(Reshape(x, best.shape), best.order) : x;
    const int opset = r.options().opset;
    const auto takes_empty = [&](const Node* node) {
      return node->op != Op::kReshape ||
             ReshapesEmptyTensors(node->operands[0]->shape(), node->result()->shape(), opset);
    };
    if (std::ranges::all_of(run, takes_empty) &&
        ((MovesElements(best) && !ReshapesEmptyTensors(x.shape(), best.shape, opset)) ||
         !ReshapesEmptyTensors(moved.shape(), r.root().shape(), opset)))
      return r.Decline("the new Reshape would fail on an empty tensor before opset 14");
    return Reshape(moved, r.root().shape());
  }
  return {};
}

// The sizes of the parts that readers take of an axis, if together they take all of it once.
std::optional<Ints> SizesOfParts(const AxisPart& own) {
  std::map<int64_t, int64_t> counts = {{own.first, own.count}};
  for (const Node* user : own.whole->users) {
    const auto part = user->results.size() == 1 ? AsAxisPart(user->result()) : std::nullopt;
    if (!part || part->axis != own.axis) continue;
    // A Gather drops its axis, which is free only if a reshape follows anyway.
    const auto reshapes = [](const Node* reader) { return reader->op == Op::kReshape; };
    if (user->result()->type.rank() < own.whole->type.rank() &&
        !std::ranges::all_of(user->result()->users, reshapes))
      return std::nullopt;
    counts.emplace(part->first, part->count);
  }
  Ints sizes;
  int64_t end = 0;
  for (const auto& [first, count] : counts) {
    if (first != end || count == 0) return std::nullopt;
    end += sizes.emplace_back(count);
  }
  if (sizes.size() < 2 || own.whole->shape()[own.axis] != end) return std::nullopt;
  return sizes;
}

std::vector<Expr> SpellSplit(Rewriter& r, const AxisPart& part, const Ints& sizes) {
  std::vector<Value*> inputs = {part.whole};
  OnnxAttributes attributes = {{"axis", part.axis}};
  if (r.options().opset >= 13) {
    inputs.push_back(r.Constant(Tensor::Vector(sizes)));
  } else {
    attributes["split"] = sizes;
  }
  return SpellAll(r, r.options().opset, "Split", inputs, attributes,
                  static_cast<int>(sizes.size()));
}

// The first slice becomes the Split, and the others find it there.
Replacement SlicesAsSplit(Rewriter& r) {
  const auto own = r.node().results.size() == 1 ? AsAxisPart(r.root()) : std::nullopt;
  if (!own) return {};
  const auto own_result = [&](const auto& results) -> Replacement {
    for (Value* result : results) {
      if (AsAxisPart(result) == own) return Reshape(r.Wrap(result), r.root().shape());
    }
    return {};
  };
  for (const Node* user : own->whole->users) {
    const auto is_user = [&](const Node& node) { return &node == user; };
    if (user->results.size() > 1 && IsOnnx(*user, "Split") &&
        std::any_of(own->whole->producer->position, r.node().position, is_user))
      return own_result(user->result_values());
  }
  const std::optional<Ints> sizes = SizesOfParts(*own);
  return sizes ? own_result(SpellSplit(r, *own, *sizes)) : Replacement();
}

// A reduction over axes of size 1 is one, and so is a Gather of the only index.
Replacement OpenReshape(Rewriter& r) {
  const Graph& body = *r.node().body();
  const Value* x = body.outputs()[0];
  while (x->producer->op == Op::kReshape || x->producer->op == Op::kConvert)
    x = x->producer->operands[0];
  if (r.node().results.size() > 1 || r.node().operands.empty() || x != body.inputs()[0] ||
      x->dtype() != r.root().dtype() || !HasInputSizes(r.graph(), x->shape()))
    return {};
  return Reshape(r.operand(0), r.root().shape());
}

// squeeze(reduce(x, keepdims=1)) = reduce(x, keepdims=0)
Replacement DropKeptAxes(Rewriter& r) {
  const Node& reduce = *r.operand(0)->producer;
  if (reduce.op != Op::kComposite || !reduce.composite().name.starts_with("Reduce") ||
      !IsOnnx(reduce, reduce.composite().name) || r.operand(0)->users.size() > 1 ||
      r.root().rank() >= r.operand(0).rank())
    return {};
  r.Absorb(r.operand(0));
  const Expr dropped =
      Respell(r, r.options().opset, reduce, reduce.operands, {{"keepdims", int64_t{0}}});
  return dropped->type == r.root()->type ? dropped : Replacement();
}

// ONNX's converter flattens around a Softmax wherever it does not know the rank.
Replacement UnflattenSoftmax(Rewriter& r) {
  const Node& softmax = *r.operand(0)->producer;
  if ((!IsOnnx(softmax, "Softmax") && !IsOnnx(softmax, "LogSoftmax")) ||
      r.operand(0)->users.size() > 1 || r.operand(0).rank() != 2 || r.root().rank() == 0)
    return {};
  const Node& flatten = *softmax.operands[0]->producer;
  const OnnxOp op(*softmax.spelling()->proto, 0, r, {});
  if (flatten.op != Op::kReshape || flatten.operands[0]->type != r.root()->type ||
      r.root().dim(-1) != r.operand(0).dim(1) || r.operand(0).Axis(op.Int("axis", 1)) != 1)
    return {};
  r.Absorb(r.operand(0));
  return Respell(r, r.options().opset, softmax, {flatten.operands[0]},
                 {{"axis", int64_t{r.root().rank() - 1}}});
}

}  // namespace

bool HasInputSizes(const Graph& graph, const Shape& shape) {
  std::set<std::string> needed;
  std::set<std::string> given;
  for (const Dim& dim : shape) dim.CollectSymbols(needed);
  for (const Value* input : graph.inputs()) {
    for (const Dim& dim : input->shape()) dim.CollectSymbols(given);
  }
  return std::ranges::includes(given, needed);
}

// Before `allowzero`, a 0 copies a size, and a -1 needs all other sizes to be positive.
bool ReshapesEmptyTensors(const Shape& from, const Shape& to, int opset) {
  constexpr int kAllowZeroOpset = 14;
  if (opset >= kAllowZeroOpset || std::ranges::count(to, false, &Dim::is_constant) <= 1)
    return true;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (!to[axis].is_constant() && (axis >= from.size() || to[axis] != from[axis])) return false;
  }
  return true;
}

std::optional<AxisPart> AsAxisPart(const Value* value) {
  const Node& node = *value->producer;
  if (!IsOnnx(node, "Slice") && !IsOnnx(node, "Split") && !IsOnnx(node, "Gather"))
    return std::nullopt;
  const Graph& body = *node.body();
  const std::vector<Value*> results = node.result_values();
  const Value* part = body.outputs()[std::ranges::find(results, value) - results.begin()];
  if (part->producer->op == Op::kReshape) part = part->producer->operands[0];
  const Node& slice = *part->producer;
  if (slice.op != Op::kSlice || slice.operands[0] != body.inputs()[0]) return std::nullopt;
  const Shape& whole = node.operands[0]->shape();
  const int64_t axis = std::ranges::mismatch(whole, part->shape()).in1 - whole.begin();
  const auto is_one = [](int64_t step) { return step == 1; };
  if (axis == std::ssize(whole) || !std::ranges::all_of(slice.slice().steps, is_one) ||
      !std::equal(whole.begin() + axis + 1, whole.end(), part->shape().begin() + axis + 1) ||
      !slice.slice().starts[axis].is_constant() || !part->shape()[axis].is_constant())
    return std::nullopt;
  return AxisPart{node.operands[0], axis, slice.slice().starts[axis].constant(),
                  part->shape()[axis].constant()};
}

std::vector<Rule> ViewRules() {
  return {{"merge-views", {Op::kReshape, Op::kTranspose}, MergeViews},
          {"drop-kept-axes", {Op::kReshape}, DropKeptAxes},
          {"unflatten-softmax", {Op::kReshape}, UnflattenSoftmax},
          {"drop-identity", {Op::kComposite}, DropIdentity},
          {"open-reshape", {Op::kComposite}, OpenReshape},
          {"slices-as-split", {Op::kComposite}, SlicesAsSplit}};
}

}  // namespace opf
