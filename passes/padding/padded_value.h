// A value with free sizes, stored at their capacities, and the ways to keep its padding out of
// results.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/graph/builder.h"
#include "ir/sizes/counts.h"
#include "ir/sizes/size_box.h"
#include "support/error.h"

namespace opf {

// What is known of the elements beyond a size, whatever their other indices are.
enum class Fill {
  kUnknown,
  kFinite,
  kZero,
  // The steps of a softmax along the axis.
  kMinusInfinity,
  kShifted,        // Minus infinity, less the row's largest element.
  kZeroUnlessNaN,  // Zero, unless a sum over the row is NaN anyway.
};

struct Extent {
  Dim size;
  Fill fill = Fill::kUnknown;

  bool is_free() const { return !size.is_constant(); }
};

// An axis as nested extents, each padded to its own capacity: [batch, seq] reshaped to one axis has
// padding behind each sequence. All but the first are free. With one extent, the axis is dense.
using AxisLayout = std::vector<Extent>;

Dim SizeOf(const AxisLayout& axis);
inline bool IsFree(const AxisLayout& axis) { return axis.back().is_free(); }
// Also true of an axis with no padding.
bool HasFill(const AxisLayout& axis, std::initializer_list<Fill> any_of);
AxisLayout WithFill(AxisLayout axis, Fill fill);

struct Padded {
  Value* value = nullptr;
  std::vector<AxisLayout> axes;

  int rank() const { return static_cast<int>(axes.size()); }
  // The fills of `kept` kinds stay, and the others are unknown.
  std::vector<AxisLayout> AxesKeeping(std::initializer_list<Fill> kept) const;
};

struct AxisOf {
  Padded* padded;
  int64_t axis;
};

class PaddingBuilder : public Builder {
 public:
  // `graph` has the model's inputs. One more is added, for the sizes of each run.
  PaddingBuilder(Graph& graph, const SizeBox& box);

  // Gives that input its final length, and says what it holds.
  Shape FinishSizes();

  Dim Simplify(const Dim& dim);
  int64_t Capacity(const Dim& dim) const { return ValueAt(dim, box_.high); }
  const SizeBox& box() const { return box_; }
  bool MayBeZero(const Dim& dim) const { return HasCounts(dim) && !box_.IsNonNegative(dim - 1); }
  // From now on, sizes take the count `name` from this i64 scalar.
  void DefineCount(const std::string& name, Value* value) { counts_[name] = value; }
  // An i64 scalar.
  Expr SizeInRun(const Dim& dim);
  // Whether it is one element of the sizes, whose type is not final yet.
  bool IsSliceOfSizes(const Value* value) const {
    return value->producer->op == Op::kSlice && value->producer->operands[0] == sizes_;
  }

  // 0, 1, 2, ... up to the capacity of `size`.
  Expr Positions(const Dim& size) { return Iota({Capacity(size)}); }
  // Whether each stored position of `x` along `axis` holds an element. It broadcasts to `x`.
  Expr IsValid(const Padded& x, int64_t axis);
  // x[..., indices, ...] for indices that are in range wherever the result holds an element.
  Expr TakeAlong(Expr x, int64_t axis, Expr indices);
  // Where the element with this index is stored.
  Expr StoredIndex(Expr index, const AxisLayout& axis);

  // With `fill` in the padding of `axes`, which is then of the given kind.
  Padded Masked(Padded x, const Ints& axes, Expr fill, Fill kind);
  Padded Zeroed(const Padded& x, Ints axes);
  Padded Densified(Padded x, int64_t axis);
  // Gives axes of one size the same layout, and returns that with no fill.
  AxisLayout Align(const std::vector<AxisOf>& axes, const Dim& size);
  Padded Reshaped(const Padded& x, const Shape& shape);

 private:
  bool IsOnDevice(const Dim& dim) const;
  Expr SizeFromHost(const Dim& dim);
  Expr ComputeSize(const Dim& dim);

  const SizeBox& box_;
  Value* sizes_;
  Shape sizes_in_run_;
  std::map<std::string, Dim> simplified_;
  std::map<std::string, Value*> scalars_, masks_, counts_;
};

inline Error NeedsExactSizes(const Node& node) {
  return Unsupported(Describe(node.origins), " needs exact sizes");
}

// A vector as an axis of a value of this rank.
Expr AsAxis(Expr vector, int64_t axis, int rank);
Expr Clamped(Expr index, Expr last);

}  // namespace opf
