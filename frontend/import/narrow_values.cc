#include "frontend/import/narrow_values.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "frontend/model/proto.h"
#include "ir/tensor/narrow.h"

namespace opf {
namespace {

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
  if (&format == &E4m3()) return Apply(Op::kFromE4m3, codes);
  std::vector<double> values(size_t{1} << format.bits);
  for (unsigned code = 0; code < values.size(); ++code) values[code] = format.Decode(code);
  const Tensor table = Tensor::Of(format.wide_type(), {std::ssize(values)}, values);
  return Take(codes.builder().Constant(table), {codes});
}

Expr Log2(Expr power) { return Apply(Op::kRound, Apply(Op::kLog, power) * std::numbers::log2e); }

// `x` holds only values of the format.
Expr EncodeValues(Expr x, const NarrowFormat& format) {
  using enum NarrowFormat::Kind;
  const double top_bit = 1 << (format.bits - 1);
  if (!format.is_float()) return Apply(Op::kBitwiseAnd, Cast(x, DType::kU8), 2 * top_bit - 1);
  if (&format == &E4m3()) return Apply(Op::kToE4m3, x);
  const Expr magnitude = Apply(Op::kAbs, x);
  const Expr binade = Apply(Op::kMax, Apply(Op::kBinade, magnitude), format.smallest_normal());
  const Expr exponent = Log2(binade) - std::log2(format.smallest_normal());
  Expr code = format.kind == kPowerOfTwo
                  ? exponent
                  : (exponent + magnitude / binade) * std::exp2(format.mantissa_bits);
  code = Where(Apply(Op::kGreater, magnitude, format.highest()), x.Literal(format.Encode(HUGE_VAL)),
               code);
  if (format.kind != kPowerOfTwo) {
    const Expr sign = format.kind == kUnsignedZero
                          ? x
                          : Where(Apply(Op::kEqual, x, 0), Apply(Op::kReciprocal, x), x);
    code = Where(Apply(Op::kLess, sign, 0), code + top_bit, code);
  }
  return Cast(Where(Apply(Op::kIsNaN, x), x.Literal(format.Encode(NAN)), code), DType::kU8);
}

Dim BytesOf(const Shape& shape, const NarrowFormat& format) {
  return FloorDiv(Product(shape) * format.bits + 7, 8);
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
  const Expr bytes = x->constant() != nullptr
                         ? x.builder().Constant(BytesOfTensor(*x->constant()))
                         : BitCast(x, {DType::kU8, {BytesOf(x.shape(), *format)}});
  const Expr codes = Slice(UnpackBits(bytes, format->bits), 0, 0, Product(x.shape()));
  return DecodeCodes(Reshape(codes, x.shape()), *format);
}

Expr PackNarrow(Expr wide, DType dtype) {
  const NarrowFormat& format = *NarrowFormatOf(dtype);
  const int64_t per_byte = 8 / format.bits;
  const Dim count = Product(wide.shape());
  const Dim bytes = BytesOf(wide.shape(), format);
  Expr codes = Reshape(EncodeValues(Convert(wide, format.wide_type()), format), {count});
  codes = Reshape(Pad(codes, {0}, {bytes * per_byte - count}, codes.Literal(0)), {bytes, per_byte});
  Expr packed = Slice(codes, 1, 0, 1);
  for (int64_t i = 1; i < per_byte; ++i) {
    packed =
        Apply(Op::kBitwiseOr, packed,
              Apply(Op::kShiftLeft, Slice(codes, 1, i, 1), static_cast<double>(i * format.bits)));
  }
  return BitCast(packed, {dtype, wide.shape()});
}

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
