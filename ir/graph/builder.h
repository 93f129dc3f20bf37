// Builds graphs as algebra, inferring types and folding small constants and shape arithmetic:
//   Builder builder(graph);
//   Expr x = builder.Wrap(graph.AddInput({DType::kF32, {2, 3}}));
//   graph.AddOutput(x * Apply(Op::kSigmoid, x * 1.702));
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// The largest constant that a builder folds: enough for shape arithmetic and index tables. Weights
// are left to the rewriter, which knows whether folding them pays.
inline constexpr int64_t kMaxEagerElements = 1024;

class Builder;

// A value, with the builder that adds the operations on it.
class Expr {
 public:
  Expr(Builder& builder, Value* value) : builder_(&builder), value_(value) {}

  operator Value*() const { return value_; }  // NOLINT(google-explicit-constructor)
  Value* operator->() const { return value_; }
  Builder& builder() const { return *builder_; }

  DType dtype() const { return value_->dtype(); }
  const Shape& shape() const { return value_->shape(); }
  int rank() const { return value_->type.rank(); }
  // A negative axis counts from the end. One out of range is an error.
  int64_t Axis(int64_t axis) const;
  const Dim& dim(int64_t axis) const { return shape()[Axis(axis)]; }

  // A scalar of this value's type.
  Expr Literal(double value) const;

 private:
  Builder* builder_;
  Value* value_;
};

class Builder {
 public:
  // Adds nodes at the end of the graph, or before a node.
  explicit Builder(Graph& graph) : Builder(graph, graph.return_node(), {}) {}
  Builder(Graph& graph, Node& before, Origins origins)
      : graph_(graph), before_(before), origins_(std::move(origins)) {}

  Graph& graph() const { return graph_; }
  void set_origins(Origins origins) { origins_ = std::move(origins); }

  Expr Wrap(Value* value) { return {*this, value}; }

  // Adds a primitive. See InferType for `declared`.
  Expr Emit(Op op, std::vector<Value*> operands, Attributes attributes = {},
            const Type& declared = {});
  // Adds a node whose result types the caller knows, and folds nothing.
  Node& EmitNode(Op op, std::vector<Value*> operands, Attributes attributes,
                 const std::vector<Type>& types);
  // Adds the nodes of `body` on the given inputs, and returns its outputs.
  std::vector<Expr> Inline(const Graph& body, const std::vector<Value*>& inputs);

  Expr Constant(Tensor tensor);
  Expr Scalar(DType dtype, double value) { return Constant(Tensor::Scalar(dtype, value)); }
  // An i64 tensor of sizes, which may be symbolic.
  Expr Dims(const Shape& values, const Ints& sizes);
  Expr Size(const Dim& value) { return Dims({value}, {}); }
  Expr Iota(const Shape& shape);

 private:
  Graph& graph_;
  Node& before_;
  Origins origins_;
};

// The elements of an integer value, if they are known at least symbolically.
std::optional<Shape> KnownDims(const Value* value);

Expr Apply(Op op, Expr x);
Expr Apply(Op op, Expr a, Expr b);
inline Expr Apply(Op op, Expr a, double b) { return Apply(op, a, a.Literal(b)); }

inline Expr operator+(Expr a, Expr b) { return Apply(Op::kAdd, a, b); }
inline Expr operator-(Expr a, Expr b) { return Apply(Op::kSub, a, b); }
inline Expr operator*(Expr a, Expr b) { return Apply(Op::kMul, a, b); }
inline Expr operator/(Expr a, Expr b) { return Apply(Op::kDiv, a, b); }
inline Expr operator+(Expr a, double b) { return a + a.Literal(b); }
inline Expr operator-(Expr a, double b) { return a - a.Literal(b); }
inline Expr operator*(Expr a, double b) { return a * a.Literal(b); }
inline Expr operator/(Expr a, double b) { return a / a.Literal(b); }
inline Expr operator-(Expr x) { return Apply(Op::kNeg, x); }

Expr Where(Expr condition, Expr if_true, Expr if_false);

// Each of these returns `x` itself when it would change nothing.
Expr Cast(Expr x, DType dtype);
Expr Convert(Expr x, DType dtype);
Expr Reshape(Expr x, const Shape& shape);
Expr Transpose(Expr x, const Ints& order);
Expr SwapLastAxes(Expr x);
Expr MoveAxis(Expr x, int64_t from, int64_t to);
Expr Expand(Expr x, const Shape& shape);
Expr Slice(Expr x, int64_t axis, const Dim& first, const Dim& count, int64_t step = 1);
Expr Pad(Expr x, const Shape& before, const Shape& after, Expr fill);
Expr Reduce(Op op, Expr x, Ints axes);

// `type` has as many bytes.
Expr BitCast(Expr x, const Type& type);
Expr Concat(const std::vector<Expr>& parts, int64_t axis);
Expr Take(Expr data, const std::vector<Expr>& indices, int64_t axis = 0);
// The positions of the `k` best elements of the last axis.
Expr TopK(Expr x, const Dim& k, bool largest);
Expr MatMul(Expr a, Expr b);

struct WindowAxis {
  int64_t axis;
  Dim count;  // Of windows.
  int64_t size;
  int64_t step = 1;
  int64_t dilation = 1;
};
Expr Window(Expr x, const std::vector<WindowAxis>& axes);

}  // namespace opf
