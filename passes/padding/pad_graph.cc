#include "passes/padding/pad_graph.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/convolution.h"
#include "ir/graph/loop.h"
#include "passes/padding/padded_indexing.h"
#include "passes/padding/padded_movement.h"
#include "passes/rewrite/pattern.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

// The Concat that appends to `input` and is an output, if there is one.
const Node* FindGrowth(const Value* input, const SizeBox& box) {
  const auto grows = [&](const Node* user) {
    return user->op == Op::kConcat && user->operands[0] == input &&
           !box.Simplify(input->shape()[user->concat().axis]).is_constant() &&
           std::ranges::count(user->result()->users, Op::kReturn, &Node::op) > 0;
  };
  const auto found = std::ranges::find_if(input->users, grows);
  return found == input->users.end() ? nullptr : *found;
}

Graph WithPaddedInputs(const Graph& source, const SizeBox& box) {
  Graph graph;
  for (const Value* input : source.inputs()) {
    Type type = input->type;
    if (const Node* growth = FindGrowth(input, box))
      type.shape[growth->concat().axis] = growth->result()->shape()[growth->concat().axis];
    for (Dim& dim : type.shape) dim = ValueAt(dim, box.high);
    graph.AddInput(std::move(type), input->name);
  }
  return graph;
}

// Whether `value` reduces `x` along just this axis.
bool IsRowReduction(Op op, const Value* value, const Value* x, int64_t axis) {
  const Node& node = *value->producer;
  return node.op == op && node.operands[0] == x && node.reduce().axes == Ints{axis};
}

// Whether `node` divides the exponentials of a row by their sum.
bool NormalizesRows(const Node& node, int64_t axis) {
  const Value* powers = node.operands[0];
  const Node& factor = *node.operands[1]->producer;
  if (powers->producer->op != Op::kExp || (node.op == Op::kMul && factor.op != Op::kReciprocal))
    return false;
  return IsRowReduction(Op::kReduceSum, node.op == Op::kMul ? factor.operands[0] : node.operands[1],
                        powers, axis);
}

class Padder {
 public:
  Padder(const Graph& source, const FinitePadding& finite, const SizeBox& box,
         std::span<const Count> counts)
      : source_(source),
        finite_(finite),
        counts_(counts),
        graph_(WithPaddedInputs(source, box)),
        builder_(graph_, box) {}

  PaddedGraph Run() && {
    for (size_t i = 0; i < source_.inputs().size(); ++i)
      AddInput(source_.inputs()[i], graph_.inputs()[i]);
    AddNodes(source_);
    PaddedGraph padded;
    for (const Value* output : source_.outputs()) {
      builder_.set_origins(output->producer->origins);
      const Padded x = Dense(values_.at(output));
      graph_.AddOutput(x.value);
      const auto is_zero = [](const AxisLayout& axis) { return HasFill(axis, {Fill::kZero}); };
      padded.outputs.push_back({ShapeOf(output), std::ranges::all_of(x.axes, is_zero),
                                grown_[output->producer] != nullptr});
    }
    padded.sizes = builder_.FinishSizes();
    for (const auto& [text, extent] : extents_) padded.extents.push_back(extent);
    graph_.EraseDeadNodes();
    padded.graph = std::move(graph_);
    return padded;
  }

 private:
  Shape ShapeOf(const Value* value) {
    Shape shape = value->shape();
    for (Dim& dim : shape) dim = builder_.Simplify(dim);
    return shape;
  }

  void AddInput(const Value* input, Value* stored) {
    Padded x{stored};
    for (const Dim& dim : ShapeOf(input)) {
      x.value = Slice(builder_.Wrap(x.value), x.rank(), 0, builder_.Capacity(dim));
      x.axes.push_back({{dim, Fill::kZero}});
    }
    if (const Node* growth = FindGrowth(input, builder_.box())) grown_[growth] = stored;
    Define(input, std::move(x));
  }

  void Define(const Value* value, Padded x) {
    for (const AxisLayout& axis : x.axes) {
      for (const Extent& extent : axis) {
        if (extent.is_free()) extents_.emplace(extent.size.ToString(), extent.size);
      }
    }
    for (const Count& count : counts_) {
      if (count.value == value) builder_.DefineCount(count.name, x.value);
    }
    if (x.value->name.empty()) x.value->name = value->name;
    if (finite_.zeroed.contains(value)) x = builder_.Zeroed(x, Range(0, x.rank()));
    values_[value] = std::move(x);
  }

  void AddNodes(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      if (node.op == Op::kInput || node.op == Op::kReturn) continue;
      ThrowIfInterrupted();
      builder_.set_origins(node.origins);
      AddNode(node);
    }
  }

  void AddNode(const Node& node) {
    std::vector<Padded> operands;
    operands.reserve(node.operands.size());
    for (const Value* operand : node.operands) operands.push_back(values_.at(operand));
    if (!HasFixedSizes(node)) {
      return node.op == Op::kLoop ? AddLoop(node, std::move(operands))
                                  : Define(node.result(), Pad(node, std::move(operands)));
    }
    const Node& copy = graph_.InsertCopy(graph_.return_node(), node, ValuesOf(operands));
    for (size_t i = 0; i < node.results.size(); ++i)
      DefineDense(node.results[i].get(), copy.results[i].get());
  }

  Padded Dense(Padded x) {
    for (int axis = 0; axis < x.rank(); ++axis) x = builder_.Densified(x, axis);
    return x;
  }

  // `stored` stands for `value`, with one extent for each axis and anything in its padding.
  void DefineDense(const Value* value, Value* stored) {
    Padded x{stored};
    for (const Dim& dim : ShapeOf(value)) x.axes.push_back({{dim}});
    Define(value, std::move(x));
  }

  // A loop of a free number of iterations takes as many as its capacity, and the spare ones leave
  // the state as it is.
  void AddLoop(const Node& node, std::vector<Padded> operands) {
    const attr::Loop& loop = node.loop();
    const Graph& body = *loop.body;
    const Dim trips = builder_.Simplify(loop.trips);
    if (!trips.is_constant()) ExpectLoopToEnd(builder_.Capacity(trips) - 1);
    std::vector<Value*> first;
    for (const Padded& state : std::span(operands).first(loop.states))
      first.push_back(Dense(state).value);
    const LoopTracer tracer(builder_, first);
    iterations_.insert(body.inputs()[0]);
    DefineDense(body.inputs()[0], tracer.iteration());
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value* input = body.inputs()[i + 1];
      if (i < first.size()) {
        DefineDense(input, tracer.state(i));
      } else {
        Define(input, {operands[i].value, operands[i].AxesKeeping({Fill::kZero, Fill::kFinite})});
      }
    }
    AddNodes(body);
    builder_.set_origins(node.origins);
    std::vector<Value*> outputs;
    for (const Value* output : body.outputs()) outputs.push_back(Dense(values_.at(output)).value);
    for (size_t i = 0; i < first.size() && !trips.is_constant(); ++i) {
      outputs[i] = Where(Apply(Op::kLess, tracer.iteration(), builder_.SizeInRun(trips)),
                         builder_.Wrap(outputs[i]), tracer.state(i));
    }
    const auto results =
        tracer.Finish(outputs, builder_.Capacity(trips), loop.has_condition,
                      [&](const Value* value) { return builder_.IsSliceOfSizes(value); });
    if (!results) throw NeedsExactSizes(node);
    for (size_t i = 0; i < node.results.size(); ++i)
      DefineDense(node.results[i].get(), (*results)[i]);
  }

  Padded Take(const Node& node, std::vector<Padded> operands, const Shape& shape) {
    // An iteration's own slice lies at its number, whatever the size is.
    if (node.take().in_range && operands.size() == 2 && iterations_.contains(node.operands[1])) {
      const int64_t axis = node.take().axis;
      operands[0] = builder_.Densified(operands[0], axis);
      operands[0].axes = operands[0].AxesKeeping({});
      operands[0].axes[axis] = {{operands[0].value->shape()[axis]}};
    }
    return PadTake(builder_, node, std::move(operands), shape);
  }

  static std::vector<Value*> ValuesOf(const std::vector<Padded>& operands) {
    std::vector<Value*> values;
    values.reserve(operands.size());
    for (const Padded& operand : operands) values.push_back(operand.value);
    return values;
  }

  Padded Pad(const Node& node, std::vector<Padded> operands) {
    const Shape shape = ShapeOf(node.result());
    if (IsElementwise(node.op)) return Elementwise(node, std::move(operands), shape);
    if (IsReduce(node.op)) return Reduction(node);
    if (IsConv(node.op)) return Convolution(node, std::move(operands), shape);
    if (Info(node.op).kind == OpKind::kIndexing)
      return PadIndexing(builder_, node, std::move(operands), shape);
    switch (node.op) {
      case Op::kDims: return SizesInRun(node);
      case Op::kIota: return PadIota(builder_, shape);
      case Op::kReshape: return builder_.Reshaped(operands[0], shape);
      case Op::kTranspose: return PadTranspose(builder_, node, operands[0]);
      case Op::kExpand: return PadExpand(builder_, operands[0], shape);
      case Op::kSlice: return PadSlice(builder_, node, operands[0], shape);
      case Op::kWindow: return PadWindow(builder_, node, operands[0], shape);
      case Op::kPad:
        return PadPad(builder_, node, operands[0], builder_.Wrap(operands[1].value), shape);
      case Op::kConcat: return PadConcat(builder_, node, std::move(operands), shape, grown_[&node]);
      case Op::kTake: return Take(node, std::move(operands), shape);
      case Op::kMatMul: return MatMul(node, std::move(operands), shape);
      default: throw NeedsExactSizes(node);
    }
  }

  Padded SizesInRun(const Node& node) {
    std::vector<Expr> elements;
    for (const Dim& dim : node.dims().values)
      elements.push_back(Reshape(builder_.SizeInRun(builder_.Simplify(dim)), {1}));
    Padded sizes{Reshape(Concat(elements, 0), node.result()->shape())};
    for (const Dim& dim : node.result()->shape()) sizes.axes.push_back({{dim}});
    return sizes;
  }

  // Nothing cares what padding holds, so later readers take the masked value too, and it is the
  // only one that is stored.
  Padded ZeroedForAll(const Value* value, const Ints& axes) {
    return values_[value] = builder_.Zeroed(values_.at(value), axes);
  }

  Padded Elementwise(const Node& node, std::vector<Padded> operands, const Shape& shape) {
    Padded result{.axes = AlignBroadcast(builder_, operands, shape)};
    result.value =
        builder_.Emit(node.op, ValuesOf(operands), node.attributes, {node.result()->dtype()});
    const bool is_second =
        node.op == Op::kAdd && finite_.finite_constants.contains(node.operands[0]);
    const Padded& main = operands[node.op == Op::kWhere ? 2 : (is_second ? 1 : 0)];
    for (int axis = 0; main.rank() == result.rank() && axis < result.rank(); ++axis) {
      if (!IsFree(main.axes[axis])) continue;
      for (size_t i = 0; i < main.axes[axis].size(); ++i)
        result.axes[axis][i].fill = FillAfter(node, axis, main.axes[axis][i].fill);
    }
    return result;
  }

  Fill FillAfter(const Node& node, int64_t axis, Fill fill) const {
    using enum Fill;
    const std::vector<Value*>& operands = node.operands;
    const auto when = [&](Fill before, bool condition, Fill after) {
      return fill == before && condition ? after : kUnknown;
    };
    switch (node.op) {
      case Op::kCast:
      case Op::kConvert: {
        const DType from = operands[0]->dtype();
        const DType to = node.result()->dtype();
        const bool may_overflow = to != from && ByteWidth(to) <= ByteWidth(from);
        const bool keeps = IsFloat(from) && IsFloat(to) && (fill != kFinite || !may_overflow);
        return fill == kZero || keeps ? fill : kUnknown;
      }
      case Op::kAdd: return when(kZero, std::ranges::any_of(operands, IsFinite()), kFinite);
      case Op::kSub:
        return when(kMinusInfinity, IsRowReduction(Op::kReduceMax, operands[1], operands[0], axis),
                    kShifted);
      case Op::kExp: return when(kShifted, true, kZeroUnlessNaN);
      case Op::kMul:
      case Op::kDiv: return when(kZeroUnlessNaN, NormalizesRows(node, axis), kZeroUnlessNaN);
      case Op::kWhere: {
        const Node& condition = *operands[0]->producer;
        const int64_t own = axis - node.result()->type.rank() + operands[0]->type.rank();
        const bool takes_whole_rows = own < 0 || operands[0]->shape()[own] == 1;
        const bool finds_nan = condition.op == Op::kIsNaN && condition.operands[0] == operands[2];
        return when(kZeroUnlessNaN,
                    pattern::Exactly(0)(operands[1]) && (takes_whole_rows || finds_nan),
                    kZeroUnlessNaN);
      }
      default: return kUnknown;
    }
  }

  std::function<bool(const Value*)> IsFinite() const {
    return [this](const Value* value) { return finite_.finite_constants.contains(value); };
  }

  Padded Reduction(const Node& node) {
    const Value* operand = node.operands[0];
    const Ints& axes = node.reduce().axes;
    Padded x = values_.at(operand);
    if (node.op != Op::kReduceSum) {
      const auto shifts = [&](const Node* user) {
        return user->op == Op::kSub && user->operands[0] == operand;
      };
      // An empty row would give NaN in its padding.
      const bool starts_softmax = node.op == Op::kReduceMax && IsFloat(operand->dtype()) &&
                                  axes.size() == 1 && std::ranges::any_of(operand->users, shifts) &&
                                  !builder_.MayBeZero(SizeOf(x.axes[axes[0]]));
      if (!starts_softmax || !HasFill(x.axes[axes[0]], {Fill::kMinusInfinity})) {
        x = builder_.Masked(x, axes, builder_.Constant(ReduceIdentity(node.op, operand->dtype())),
                            starts_softmax ? Fill::kMinusInfinity : Fill::kUnknown);
        if (starts_softmax && x.value->producer->op == Op::kWhere)
          x.value->producer->role = Role::kHidesPadding;
      }
      if (starts_softmax) values_[operand] = x;
    } else if (axes.size() > 1 || !HasFill(x.axes[axes[0]], {Fill::kZeroUnlessNaN})) {
      x = ZeroedForAll(operand, axes);
    }
    Padded result{Reduce(node.op, builder_.Wrap(x.value), axes), x.AxesKeeping({})};
    for (const int64_t axis : axes) result.axes[axis] = {{1}};
    return result;
  }

  Padded MatMul(const Node& node, std::vector<Padded> operands, const Shape& shape) {
    Padded& a = operands[0];
    Padded& b = operands[1];
    const int64_t a_k = a.rank() - (node.matmul().transpose_a ? 2 : 1);
    const int64_t b_k = b.rank() - (node.matmul().transpose_b ? 1 : 2);
    const int64_t a_m = 2 * a.rank() - 3 - a_k;
    const int64_t b_n = 2 * b.rank() - 3 - b_k;
    if (IsFree(a.axes[a_k]) || IsFree(b.axes[b_k])) {
      builder_.Align({{&a, a_k}, {&b, b_k}}, SizeOf(a.axes[a_k]));
      if (!HasFill(a.axes[a_k], {Fill::kZeroUnlessNaN})) a = builder_.Zeroed(a, {a_k});
      if (!HasFill(b.axes[b_k], {Fill::kZero, Fill::kFinite})) b = builder_.Zeroed(b, {b_k});
    }
    Padded result{.axes = AlignBroadcast(builder_, operands, shape, 2)};
    for (const AxisOf side : {AxisOf{&a, a_m}, AxisOf{&b, b_n}}) {
      std::vector<AxisOf> sharing = {side};
      const int64_t own = operands.back().rank() + result.rank() - std::ssize(shape);
      if (operands.size() == 3 && own >= 0 && IsFree(operands[2].axes[own]))
        sharing.push_back({&operands[2], own});
      result.axes.push_back(builder_.Align(sharing, shape[result.rank()]));
    }
    result.value =
        builder_.Emit(Op::kMatMul, ValuesOf(operands), node.attributes, {node.result()->dtype()});
    if (std::isfinite(node.matmul().alpha) &&
        std::ranges::all_of(std::span(node.operands).subspan(1), IsFinite()))
      KeepZeroRows(a, a_m, operands.size() == 3 ? Fill::kFinite : Fill::kZero, result);
    return result;
  }

  // Rows of zeros, times finite weights, give `fill`.
  static void KeepZeroRows(const Padded& a, int64_t row_axis, Fill fill, Padded& result) {
    for (int axis = 0; a.rank() == result.rank() && axis < result.rank() - 1; ++axis) {
      const AxisLayout& rows = a.axes[axis == result.rank() - 2 ? row_axis : axis];
      if (IsFree(rows) && HasFill(rows, {Fill::kZero})) result.axes[axis] = WithFill(rows, fill);
    }
  }

  Padded Convolution(const Node& node, std::vector<Padded> operands, const Shape& shape) {
    Padded& x = values_.at(node.operands[0]);
    const Shape kernel = ToShape(operands[1].value->type.sizes());
    attr::Conv conv = node.conv();
    for (Dim& pad : conv.pads) pad = builder_.Simplify(pad);
    if (std::ranges::any_of(operands[1].axes, IsFree) || IsFree(x.axes[1]) || HasSymbols(conv))
      throw NeedsExactSizes(node);
    Ints overrun;
    Padded result{.axes = {WithFill(x.axes[0], Fill::kUnknown), {{shape[1]}}}};
    for (int axis = 2; axis < x.rank(); ++axis) {
      x = builder_.Densified(x, axis);
      const Dim last_read = (shape[axis] - 1) * conv.strides[axis - 2] - conv.pads[axis - 2] +
                            (kernel[axis] - 1) * conv.dilations[axis - 2];
      if (node.op == Op::kConvTranspose ||
          !builder_.box().IsNonNegative(SizeOf(x.axes[axis]) - 1 - last_read)) {
        overrun.push_back(axis);
      }
      result.axes.push_back({{shape[axis]}});
    }
    operands[0] = ZeroedForAll(node.operands[0], overrun);
    result.value = builder_.Emit(node.op, ValuesOf(operands), std::move(conv),
                                 {node.result()->dtype(), Capacities(builder_, shape)});
    return result;
  }

  const Graph& source_;
  const FinitePadding& finite_;
  std::span<const Count> counts_;
  Graph graph_;
  PaddingBuilder builder_;
  absl::flat_hash_map<const Value*, Padded> values_;
  absl::flat_hash_map<const Node*, Value*> grown_;  // By Concat.
  absl::flat_hash_set<const Value*> iterations_;    // Of the bodies of loops.
  std::map<std::string, Dim> extents_;
};

}  // namespace

PaddedGraph PadGraph(const Graph& graph, const FinitePadding& finite, const SizeBox& box,
                     std::span<const Count> counts) {
  return Padder(graph, finite, box, counts).Run();
}

}  // namespace opf
