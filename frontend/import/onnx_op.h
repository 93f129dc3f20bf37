// An ONNX node as a lowering sees it: operands as expressions, attributes as plain values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/graph/builder.h"
#include "support/error.h"

namespace opfuse_onnx {
class AttributeProto;
}

namespace opf {

// A lowering needs the elements of an operand, which are not known.
class UnknownOperand : public Error {
 public:
  explicit UnknownOperand(int index, bool takes_sizes = false)
      : Error(Unsupported("its input ", index, " must be known before the model runs")),
        index_(index),
        takes_sizes_(takes_sizes) {}
  int index() const { return index_; }
  // Whether symbolic sizes would do.
  bool takes_sizes() const { return takes_sizes_; }

 private:
  int index_;
  bool takes_sizes_;
};

// The narrow types of a node's first input and first output, which a lowering sees in wide types.
struct NarrowTypes {
  std::optional<DType> data, result;
};

// What a lowering needs to know beside the node and its inputs.
struct NodeContext {
  NarrowTypes narrow;
  int64_t random_stream = 0;
  bool guesses_full_caches = false;  // See Bindings.
};

// The symbolic sizes that `value` is a cast of, to int32 or fp32, or null. No operator takes one
// that would wrap.
const Value* SizesBeforeCast(const Value* value);

class OnnxOp {
 public:
  // An omitted input is null.
  OnnxOp(const opfuse_onnx::NodeProto& proto, int opset, Builder& builder,
         std::vector<Value*> inputs, NodeContext context = {})
      : proto_(proto),
        opset_(opset),
        builder_(builder),
        inputs_(std::move(inputs)),
        context_(context) {}

  const opfuse_onnx::NodeProto& proto() const { return proto_; }
  int opset() const { return opset_; }
  Builder& builder() const { return builder_; }
  const NarrowTypes& narrow() const { return context_.narrow; }
  // How many nodes before it draw random numbers. Each iteration of a loop counts.
  int64_t random_stream() const { return context_.random_stream; }
  bool guesses_full_caches() const { return context_.guesses_full_caches; }

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has_input(int index) const { return index < input_count() && inputs_[index] != nullptr; }
  Expr input(int index = 0) const;
  // An input that must have this shape, as far as the sizes are known.
  Expr input(int index, const Shape& shape) const;
  // An input that must have this many axes.
  Expr InputOfRank(int index, int rank) const;
  std::vector<Expr> inputs() const;
  int output_count() const;
  bool has_output(int index) const;

  // These throw UnknownOperand, which keeps the node as it is.
  Tensor InputTensor(int index) const;
  Shape InputDims(int index) const;
  Ints InputInts(int index) const { return InputTensor(index).ToVector<int64_t>(); }
  std::vector<double> InputFloats(int index) const { return InputTensor(index).ToVector<double>(); }
  // For an input of one element.
  Dim InputDim(int index) const;

  // Goes on as if `size` were not negative. A plan has a guard for that, and a file keeps the node.
  void Assume(const Dim& size);
  const Shape& assumptions() const { return assumptions_; }

  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  int64_t Int(std::string_view name) const;
  int64_t Int(std::string_view name, int64_t fallback) const;
  // A size or a count, which must be 1 or more.
  int64_t Positive(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool Flag(std::string_view name, bool fallback = false) const;
  double Float(std::string_view name, float fallback) const;
  std::string String(std::string_view name, std::string_view fallback) const;
  // A string that must be one of `choices`. The first is the default.
  std::string Choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  std::vector<std::string> StringList(std::string_view name) const;
  Ints IntList(std::string_view name, Ints fallback = {}) const;
  std::vector<double> FloatList(std::string_view name) const;
  Tensor TensorAttribute(std::string_view name) const;

  // For what older opsets give as an attribute and newer ones as an input. Empty if absent.
  Ints IntListOrInput(std::string_view name, int index) const;

 private:
  const opfuse_onnx::AttributeProto* Find(std::string_view name) const;
  const opfuse_onnx::AttributeProto& Required(std::string_view name) const;

  const opfuse_onnx::NodeProto& proto_;
  int opset_;
  Builder& builder_;
  std::vector<Value*> inputs_;
  NodeContext context_;
  Shape assumptions_;
};

}  // namespace opf
