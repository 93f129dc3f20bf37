#include "codegen/scalar/integer_ranges.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"

namespace opf {
namespace {

// Doubles cannot overflow, and are exact for any size of an axis.
struct Interval {
  double low, high;

  static Interval Of(DType dtype) {
    if (dtype == DType::kBool) return {0, 1};
    const double count = std::exp2(BitWidth(dtype));
    return IsSigned(dtype) ? Interval{-count / 2, count / 2 - 1} : Interval{0, count - 1};
  }
  static Interval Below(int64_t count) { return {0, static_cast<double>(count - 1)}; }

  bool IsWithin(const Interval& other) const { return low >= other.low && high <= other.high; }
  bool is_exact() const { return IsWithin({-0x1p52, 0x1p52}); }
};

class IntervalFinder {
 public:
  Interval Of(const Value* value, int depth = 0) {
    constexpr int kMostSteps = 32;
    const Interval any = Interval::Of(value->dtype());
    if (const auto found = known_.find(value); found != known_.end()) return found->second;
    if (depth == kMostSteps || value->type.elements() == 0) return any;
    const std::optional<Interval> derived = Derive(*value->producer, depth + 1);
    // What does not fit its type wraps.
    return known_[value] = derived && derived->IsWithin(any) ? *derived : any;
  }

 private:
  std::optional<Interval> Derive(const Node& node, int depth) {
    const auto operand = [&](size_t index) { return Of(node.operands[index], depth); };
    const auto hull = [&](size_t first) {
      Interval all = operand(first);
      for (size_t i = first + 1; i < node.operands.size(); ++i)
        all = {std::min(all.low, operand(i).low), std::max(all.high, operand(i).high)};
      return all;
    };
    if (IsView(node.op)) return operand(0);
    switch (node.op) {
      case Op::kConstant: {
        // Quantized weights fill their type, and are too many to read for each plan.
        constexpr int64_t kMostReadBytes = 1 << 16;
        const Type& type = node.result()->type;
        if (ByteWidth(type.dtype) == 1 && type.bytes() > kMostReadBytes) return std::nullopt;
        const auto [low, high] = std::ranges::minmax(node.result()->constant()->ToVector<double>());
        return Interval{low, high};
      }
      case Op::kIota: return Interval::Below(node.result()->type.elements());
      case Op::kTopK: return Interval::Below(node.operands[0]->type.sizes().back());
      case Op::kNonZero: return Interval::Below(std::ranges::max(node.operands[0]->type.sizes()));
      case Op::kTake:
      case Op::kReduceMax:
      case Op::kReduceMin: return operand(0);
      case Op::kConcat:
      case Op::kPad: return hull(0);
      case Op::kWhere: return hull(1);
      case Op::kCast:
        if (IsFloat(node.operands[0]->dtype()) || !operand(0).is_exact()) return std::nullopt;
        return operand(0);
      case Op::kBitwiseAnd:
        return operand(1).low >= 0 ? std::optional(Interval{0, operand(1).high}) : std::nullopt;
      case Op::kBitwiseXor: {
        const Interval both = hull(0);
        if (both.low < 0) return std::nullopt;
        return Interval{0, std::exp2(std::ceil(std::log2(both.high + 1))) - 1};
      }
      case Op::kMax:
      case Op::kMin:
      case Op::kAdd:
      case Op::kSub:
      case Op::kMul:
      case Op::kDiv:
      case Op::kMod: return Combine(node.op, operand(0), operand(1));
      default: return std::nullopt;
    }
  }

  static std::optional<Interval> Combine(Op op, const Interval& a, const Interval& b) {
    if (op == Op::kMax) return Interval{std::max(a.low, b.low), std::max(a.high, b.high)};
    if (op == Op::kMin) return Interval{std::min(a.low, b.low), std::min(a.high, b.high)};
    if (!b.is_exact() || ((op == Op::kDiv || op == Op::kMod) && b.low < 1)) return std::nullopt;
    if (op == Op::kMod) return Interval{0, b.high - 1};
    const auto apply = [op](double x, double y) {
      if (op == Op::kAdd) return x + y;
      if (op == Op::kSub) return x - y;
      return op == Op::kMul ? x * y : std::trunc(x / y);
    };
    const auto [low, high] = std::ranges::minmax(
        {apply(a.low, b.low), apply(a.low, b.high), apply(a.high, b.low), apply(a.high, b.high)});
    const Interval result{low, high};
    return a.is_exact() && result.is_exact() ? std::optional(result) : std::nullopt;
  }

  absl::flat_hash_map<const Value*, Interval> known_;
};

}  // namespace

std::pair<double, double> RangeOfIntegers(const Value* value) {
  const auto [low, high] = IntervalFinder().Of(value);
  return {low, high};
}

double LargestInteger(const Value* value) {
  const auto [low, high] = RangeOfIntegers(value);
  return std::max(-low, high);
}

bool FitsIn(const Value* value, DType dtype) {
  return IntervalFinder().Of(value).IsWithin(Interval::Of(dtype));
}

void MarkIndicesInRange(Graph& graph) {
  IntervalFinder finder;
  for (Node& node : graph.nodes()) {
    auto* take = std::get_if<attr::Take>(&node.attributes);
    if (take == nullptr) continue;
    const Ints sizes = node.operands[0]->type.sizes();
    take->in_range = true;
    for (size_t i = 1; i < node.operands.size(); ++i) {
      const auto extent = static_cast<double>(sizes[take->axis + i - 1]);
      take->in_range &= finder.Of(node.operands[i]).IsWithin({-extent, extent - 1});
    }
  }
}

}  // namespace opf
