#include "frontend/import/onnx_op.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "frontend/model/proto.h"
#include "frontend/tensors/tensor_proto.h"

namespace opf {

Expr OnnxOp::input(int index) const {
  if (!has_input(index)) throw InvalidInput("its input ", index, " is missing");
  return builder_.Wrap(inputs_[index]);
}

Expr OnnxOp::input(int index, const Shape& shape) const {
  const Expr x = input(index);
  const auto may_match = [](const Dim& a, const Dim& b) {
    return a == b || !a.is_constant() || !b.is_constant();
  };
  if (!std::ranges::equal(x.shape(), shape, may_match)) {
    throw InvalidInput("its input ", index, " is ", x->type, ", expected ", ToString(shape));
  }
  return x;
}

Expr OnnxOp::InputOfRank(int index, int rank) const {
  const Expr x = input(index);
  if (x.rank() != rank) {
    throw InvalidInput("its input ", index, " is ", x->type, ", expected ", rank, " axes");
  }
  return x;
}

std::vector<Expr> OnnxOp::inputs() const {
  std::vector<Expr> all;
  all.reserve(inputs_.size());
  for (int i = 0; i < input_count(); ++i) all.push_back(input(i));
  return all;
}

int OnnxOp::output_count() const { return proto_.output_size(); }

bool OnnxOp::has_output(int index) const {
  return index < output_count() && !proto_.output(index).empty();
}

Tensor OnnxOp::InputTensor(int index) const {
  const Tensor* tensor = input(index)->constant();
  if (tensor == nullptr) throw UnknownOperand(index);
  return *tensor;
}

const Value* SizesBeforeCast(const Value* value) {
  const Node& cast = *value->producer;
  const bool narrows_sizes = (value->dtype() == DType::kI32 || value->dtype() == DType::kF32) &&
                             cast.op == Op::kCast && cast.operands[0]->producer->op == Op::kDims;
  return narrows_sizes ? cast.operands[0] : nullptr;
}

Shape OnnxOp::InputDims(int index) const {
  const Expr x = input(index);
  const Value* wide = IsInteger(x.dtype()) ? SizesBeforeCast(x) : nullptr;
  if (const std::optional<Shape> dims = KnownDims(wide != nullptr ? wide : x)) return *dims;
  const bool takes_sizes = (x.dtype() == DType::kI64 || x.dtype() == DType::kI32) &&
                           x->type.is_static() && x->type.elements() <= int64_t{2} * kMaxRank;
  if (x->constant() == nullptr) throw UnknownOperand(index, takes_sizes);
  return ToShape(InputInts(index));
}

Dim OnnxOp::InputDim(int index) const {
  const Shape dims = InputDims(index);
  if (dims.size() != 1) {
    throw InvalidInput("its input ", index, " is ", input(index)->type, ", expected one number");
  }
  return dims[0];
}

void OnnxOp::Assume(const Dim& size) {
  if ((-1 - size).IsNonNegative()) throw Unsupported("it needs exact sizes");
  assumptions_.push_back(size);
}

const pb::AttributeProto* OnnxOp::Find(std::string_view name) const {
  for (const pb::AttributeProto& attribute : proto_.attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

const pb::AttributeProto& OnnxOp::Required(std::string_view name) const {
  const pb::AttributeProto* attribute = Find(name);
  if (attribute == nullptr) throw InvalidInput("its attribute ", Quoted(name), " is missing");
  return *attribute;
}

int64_t OnnxOp::Int(std::string_view name) const { return Required(name).i(); }

int64_t OnnxOp::Int(std::string_view name, int64_t fallback) const {
  return Has(name) ? Int(name) : fallback;
}

int64_t OnnxOp::Positive(std::string_view name, std::optional<int64_t> fallback) const {
  const int64_t value = fallback ? Int(name, *fallback) : Int(name);
  if (value < 1) throw InvalidInput("its ", name, " is ", value, ", expected 1 or more");
  return value;
}

bool OnnxOp::Flag(std::string_view name, bool fallback) const {
  return Has(name) ? Int(name) != 0 : fallback;
}

double OnnxOp::Float(std::string_view name, float fallback) const {
  return Has(name) ? Required(name).f() : fallback;
}

std::string OnnxOp::String(std::string_view name, std::string_view fallback) const {
  return Has(name) ? Required(name).s() : std::string(fallback);
}

std::string OnnxOp::Choice(std::string_view name,
                           std::initializer_list<std::string_view> choices) const {
  std::string value = String(name, *choices.begin());
  if (std::ranges::find(choices, value) == choices.end()) {
    throw InvalidInput("its ", name, " is ", Quoted(value), ", expected one of ",
                       absl::StrJoin(choices, ", "));
  }
  return value;
}

std::vector<std::string> OnnxOp::StringList(std::string_view name) const {
  if (!Has(name)) return {};
  const auto& values = Required(name).strings();
  return {values.begin(), values.end()};
}

Ints OnnxOp::IntList(std::string_view name, Ints fallback) const {
  if (!Has(name)) return fallback;
  const auto& values = Required(name).ints();
  return {values.begin(), values.end()};
}

std::vector<double> OnnxOp::FloatList(std::string_view name) const {
  if (!Has(name)) return {};
  const auto& values = Required(name).floats();
  return {values.begin(), values.end()};
}

Tensor OnnxOp::TensorAttribute(std::string_view name) const {
  return ReadTensor(Required(name).t());
}

Ints OnnxOp::IntListOrInput(std::string_view name, int index) const {
  return has_input(index) ? InputInts(index) : IntList(name);
}

}  // namespace opf
