#include "passes/padding/size_guards.h"

#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "frontend/import/spell.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "ir/sizes/counts.h"

namespace opf {
namespace {

// The checks of InferType, for the sizes that it could not check.
class GuardFinder {
 public:
  std::vector<SizeGuard> Find(const Graph& graph) && {
    for (const Node& node : graph.nodes()) {
      for (const auto& result : node.results) {
        for (const Dim& dim : result->shape()) {
          if (!dim.is_constant()) AtLeast(dim, HasCounts(dim) ? 0 : 1);
        }
      }
      if (node.results.size() == 1 && !node.operands.empty()) Check(node);
    }
    std::vector<SizeGuard> guards;
    guards.reserve(guards_.size());
    for (auto& [text, guard] : guards_) guards.push_back(std::move(guard));
    return guards;
  }

 private:
  void Check(const Node& node) {
    const Shape& shape = node.result()->shape();
    const Shape& first = node.operands[0]->shape();
    if (IsElementwise(node.op) || node.op == Op::kExpand) {
      for (const Value* operand : node.operands) Broadcasts(operand->shape(), shape);
    }
    if (node.op == Op::kReshape) Equal(Product(first), Product(shape));
    if (node.op == Op::kSlice) SliceFits(node.slice(), first, shape);
    if (node.op == Op::kWindow) WindowsFit(node.window(), first, shape);
    if (node.op == Op::kPad) PadFits(node.pad(), first, shape);
    if (node.op == Op::kConcat) PartsFit(node);
    if (node.op == Op::kMatMul) MatricesFit(node);
    if (node.op == Op::kTopK) AtLeast(first.back(), shape.back());
    if (node.op == Op::kSuppress) {
      const Shape& scores = node.operands[1]->shape();
      Match(first, {scores[0], scores[2], 4});
    }
    if (node.op == Op::kRoiAlign) {
      Match(node.operands[1]->shape(), {shape[0], 4});
      Match(node.operands[2]->shape(), {shape[0]});
    }
    if (node.op == Op::kTake) {
      const int64_t axis = node.take().axis;
      const int64_t trailing = std::ssize(first) - axis - (std::ssize(node.operands) - 1);
      const Shape picks(shape.begin() + axis, shape.end() - trailing);
      for (const Value* index : std::span(node.operands).subspan(1))
        Broadcasts(index->shape(), picks);
    }
    if (IsConv(node.op)) {
      Equal(first[0], shape[0]);
      for (const Dim& pad : node.conv().pads) AtLeast(pad, 0);
    }
  }

  void Broadcasts(const Shape& from, const Shape& to) {
    for (auto dim = from.rbegin(), other = to.rbegin(); dim != from.rend(); ++dim, ++other) {
      if (*dim != 1) Equal(*dim, *other);
    }
  }

  void Match(const Shape& a, const Shape& b) {
    for (size_t axis = 0; axis < a.size(); ++axis) Equal(a[axis], b[axis]);
  }

  void SliceFits(const attr::Slice& slice, const Shape& whole, const Shape& part) {
    for (size_t axis = 0; axis < whole.size(); ++axis) {
      const Dim& start = slice.starts[axis];
      if (part[axis] == 0) continue;
      for (const Dim& index : {start, start + (part[axis] - 1) * slice.steps[axis]}) {
        AtLeast(index, 0, part[axis]);
        AtLeast(whole[axis], index + 1, part[axis]);
      }
    }
  }

  void WindowsFit(const attr::Window& window, const Shape& whole, const Shape& windows) {
    for (size_t i = 0; i < window.axes.size(); ++i) {
      const int64_t axis = window.axes[i];
      if (windows[axis] == 0) continue;
      AtLeast(whole[axis], (windows[axis] - 1) * window.steps[i] +
                               (windows[whole.size() + i] - 1) * window.dilations[i] + 1);
    }
  }

  void PadFits(const attr::Pad& pad, const Shape& inner, const Shape& padded) {
    for (size_t axis = 0; axis < inner.size(); ++axis) {
      AtLeast(pad.before[axis], 0);
      AtLeast(padded[axis], inner[axis] + pad.before[axis]);
    }
  }

  void PartsFit(const Node& concat) {
    const Shape& shape = concat.result()->shape();
    for (const Value* part : concat.operands) {
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        if (axis != concat.concat().axis) Equal(part->shape()[axis], shape[axis]);
      }
    }
  }

  void MatricesFit(const Node& matmul) {
    const MatMulShape shape = MeasureMatMul(matmul);
    const Shape& right = matmul.operands[1]->shape();
    Equal(shape.k, right.end()[matmul.matmul().transpose_b ? -1 : -2]);
    Broadcasts(BatchOf(matmul.operands[0]->shape()), shape.batch);
    Broadcasts(BatchOf(right), shape.batch);
    if (matmul.operands.size() == 3)
      Broadcasts(matmul.operands[2]->shape(), matmul.result()->shape());
  }

  void Equal(const Dim& a, const Dim& b) {
    if (a != b) Add({a, b, SizeGuard::Relation::kEqual});
  }
  void AtLeast(const Dim& a, const Dim& b, const Dim& unless_zero = 1) {
    if (!HasCounts(unless_zero)) {
      if (!(a - b).IsNonNegative()) Add({a, b});
    } else if (!(a - b - unless_zero + 1).IsNonNegative() && !(a - b).IsNonNegative()) {
      Add({.left = a, .right = b, .unless_zero = unless_zero});
    }
  }
  void Add(const SizeGuard& guard) { guards_.emplace(guard.ToString(), guard); }

  std::map<std::string, SizeGuard> guards_;
};

// Resize copies an axis whose size stays, so it takes sizes that are spelled apart to differ. Its
// modes have other formulas for a size of 1.
void AddResizeGuards(const Node& resize, std::vector<SizeGuard>& guards) {
  const Shape& from = resize.operands[0]->shape();
  const Shape& to = resize.result()->shape();
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (!(to[axis] - from[axis]).is_constant())
      guards.push_back({from[axis], to[axis], SizeGuard::Relation::kDifferent});
    for (const Dim& size : {from[axis], to[axis]}) {
      if (from[axis] != to[axis] && !size.is_constant()) guards.push_back({size, 2});
    }
  }
}

// Its body flattens the updates, and so would take any shape with as many elements.
void AddScatterGuards(const Node& scatter, std::vector<SizeGuard>& guards) {
  const Shape& indices = scatter.operands[1]->shape();
  const Shape& updates = scatter.operands[2]->shape();
  const Shape& result = scatter.result()->shape();
  const size_t shared = indices.size() - (IsOnnx(scatter, "ScatterND") ? 1 : 0);
  for (size_t axis = 0; axis < updates.size(); ++axis) {
    const Dim& expected =
        axis < shared ? indices[axis] : result[result.size() - updates.size() + axis];
    if (updates[axis] != expected)
      guards.push_back({updates[axis], expected, SizeGuard::Relation::kEqual});
  }
}

}  // namespace

bool SizeGuard::HoldsAt(const SizeValues& sizes) const {
  if (ValueAt(unless_zero, sizes) == 0) return true;
  const int64_t a = ValueAt(left, sizes);
  const int64_t b = ValueAt(right, sizes);
  return relation == Relation::kAtLeast ? a >= b : (a == b) == (relation == Relation::kEqual);
}

bool SizeGuard::HoldsThroughout(const SizeBox& box) const {
  const Dim lead = box.Simplify(left - right);
  if (relation == Relation::kDifferent)
    return box.IsNonNegative(lead - 1) || box.IsNonNegative(lead * -1 - 1);
  return box.IsNonNegative(lead) &&
         (relation == Relation::kAtLeast || box.IsNonNegative(lead * -1));
}

std::string SizeGuard::ToString() const {
  constexpr std::array kSigns = {" >= ", " == ", " != "};
  return absl::StrCat(left, kSigns.at(static_cast<size_t>(relation)), right,
                      unless_zero == 1 ? "" : absl::StrCat(" unless ", unless_zero, " == 0"));
}

std::vector<SizeGuard> FindSizeGuards(const Graph& graph) { return GuardFinder().Find(graph); }

std::vector<SizeGuard> FindCompositeGuards(const Graph& graph) {
  std::vector<SizeGuard> guards;
  for (const Node& node : graph.nodes()) {
    if (IsOnnx(node, "Resize") || IsOnnx(node, "Upsample")) AddResizeGuards(node, guards);
    if (IsOnnx(node, "ScatterND") || IsOnnx(node, "ScatterElements") || IsOnnx(node, "Scatter"))
      AddScatterGuards(node, guards);
    for (const Dim& size : node.op == Op::kComposite ? node.composite().assumptions : Shape())
      guards.push_back({size, 0});
  }
  return guards;
}

}  // namespace opf
