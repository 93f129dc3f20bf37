#include "frontend/import/narrow_values.h"

#include <algorithm>
#include <set>

#include "frontend/model/proto.h"
#include "ir/tensor/narrow.h"

namespace opf {
namespace {

Expr CastOnHost(Expr x, DType dtype) {
  const auto step = [dtype](const std::vector<Tensor>& operands) {
    return std::vector{operands[0].As(dtype)};
  };
  return x.builder().Host("Cast", {x}, {{dtype, x.shape()}}, step)[0];
}

Tensor BytesOfTensor(const Tensor& tensor) {
  const std::shared_ptr<const void> data(std::make_shared<Tensor>(tensor), tensor.data());
  return {DType::kU8, {tensor.bytes()}, data};
}

Expr DecodeCodes(Expr codes, const NarrowFormat& format) {
  if (format.kind == NarrowFormat::Kind::kUnsigned) return codes;
  if (format.kind == NarrowFormat::Kind::kSigned) {
    const double sign = -format.lowest();
    return Cast(Apply(Op::kBitwiseXor, codes, sign), DType::kI8) - sign;
  }
  std::vector<double> values(size_t{1} << format.bits);
  for (unsigned code = 0; code < values.size(); ++code) values[code] = format.Decode(code);
  const Tensor table = Tensor::Of(format.wide_type(), {std::ssize(values)}, values);
  return Take(codes.builder().Constant(table), {codes});
}

}  // namespace

std::optional<NarrowTypes> FindNarrowTypes(const pb::NodeProto& proto,
                                           const std::vector<Value*>& inputs) {
  static const std::set<std::string_view> kReaders = {"DequantizeLinear", "GatherBlockQuantized",
                                                      "Shape", "Size"};
  static const std::set<std::string_view> kMovers = {"Flatten", "Identity",  "Reshape",
                                                     "Squeeze", "Transpose", "Unsqueeze"};
  const auto narrow = [](DType dtype) {
    return IsNarrow(dtype) ? std::optional(dtype) : std::nullopt;
  };
  const auto of_input = [&](size_t index) {
    const bool is_given = index < inputs.size() && inputs[index] != nullptr;
    return is_given ? narrow(inputs[index]->dtype()) : std::nullopt;
  };
  const auto of_attribute = [&](const std::string& name) {
    const pb::AttributeProto* attribute = FindAttribute(proto.attribute(), name);
    return attribute != nullptr ? narrow(static_cast<DType>(attribute->i())) : std::nullopt;
  };
  const std::string& name = proto.op_type();
  NarrowTypes types{.data = of_input(0)};
  if (name == "Cast") {
    types.result = of_attribute("to");
  } else if (name == "CastLike") {
    types.result = of_input(1);
  } else if (name == "QuantizeLinear") {
    types.result = of_input(2) ? of_input(2) : of_attribute("output_dtype");
  } else if (kMovers.contains(name)) {
    types.result = types.data;
  } else if (!kReaders.contains(name)) {
    return std::nullopt;
  }
  const bool has_narrow = types.result || std::ranges::any_of(inputs, [](const Value* input) {
                            return input != nullptr && IsNarrow(input->dtype());
                          });
  return has_narrow ? std::optional(types) : std::nullopt;
}

Expr WidenNarrow(Expr x) {
  const NarrowFormat* format = NarrowFormatOf(x.dtype());
  if (format == nullptr || !x->type.has_shape) return x;
  // No other host step gives a narrow type than the one that packs it.
  if (x->producer->op == Op::kHost) return x.builder().Wrap(x->producer->operands[0]);
  const Tensor* packed = x->constant();
  if (packed == nullptr) return CastOnHost(x, format->wide_type());
  const Expr codes = UnpackBits(x.builder().Constant(BytesOfTensor(*packed)), format->bits);
  return DecodeCodes(Reshape(Slice(codes, 0, 0, packed->elements()), x.shape()), *format);
}

Expr PackNarrow(Expr wide, DType dtype) { return CastOnHost(wide, dtype); }

Expr UnpackBits(Expr bytes, int64_t bits) {
  if (bits == 8) return bytes;
  const int64_t count = 8 / bits;
  Ints shifts = Range(0, count);
  for (int64_t& shift : shifts) shift *= bits;
  Shape split = bytes.shape();
  split.emplace_back(1);
  Shape joined = bytes.shape();
  joined[bytes.Axis(-1)] = bytes.dim(-1) * count;
  const Expr shifted = Apply(Op::kShiftRight, Reshape(bytes, split),
                             bytes.builder().Constant(Tensor::Of(DType::kU8, {count}, shifts)));
  return Reshape(Apply(Op::kBitwiseAnd, shifted, (1 << bits) - 1), joined);
}

}  // namespace opf
