#include "frontend/tensors/scalars.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "support/error.h"

namespace opf {
namespace {

std::optional<bool> TruthOf(std::string_view text) {
  if (absl::EqualsIgnoreCase(text, "true") || text == "1") return true;
  if (absl::EqualsIgnoreCase(text, "false") || text == "0") return false;
  return std::nullopt;
}

template <class Lane>
Tensor ParseWholeNumber(std::string_view text, DType dtype) {
  if (Lane number = 0; absl::SimpleAtoi(text, &number)) {
    Tensor tensor = Tensor::Of<Lane>(dtype, {}, {number});
    if (tensor.At<Lane>(0) == number) return tensor;
  }
  throw InvalidInput(Quoted(text), " is not a whole number that ", dtype, " holds");
}

Tensor ParseElement(std::string_view text, DType dtype) {
  if (IsSigned(dtype)) return ParseWholeNumber<int64_t>(text, dtype);
  if (IsUnsigned(dtype)) return ParseWholeNumber<uint64_t>(text, dtype);
  if (dtype == DType::kBool) {
    const std::optional<bool> truth = TruthOf(text);
    if (!truth) throw InvalidInput(Quoted(text), " is neither true nor false");
    return Tensor::Scalar(dtype, *truth ? 1 : 0);
  }
  if (!IsFloat(dtype)) throw Unsupported("the type ", dtype, " is not supported");
  double number = 0;
  if (!absl::SimpleAtod(text, &number) ||
      (std::isinf(RoundTo(dtype, number)) && !absl::StrContainsIgnoreCase(text, "inf"))) {
    throw InvalidInput(Quoted(text), " is not a number that ", dtype, " holds");
  }
  return Tensor::Scalar(dtype, number);
}

}  // namespace

bool IsScalarText(std::string_view text) {
  double number = 0;
  return TruthOf(absl::StripAsciiWhitespace(text)) || absl::SimpleAtod(text, &number);
}

Tensor ParseScalar(std::string_view text, const Type& type) {
  if (std::ranges::any_of(
          type.shape, [](const Dim& dim) { return dim.is_constant() && dim.constant() != 1; })) {
    throw InvalidInput("it is ", type, ", so it takes a file, not the one value ", Quoted(text));
  }
  return ParseElement(absl::StripAsciiWhitespace(text), type.dtype)
      .Reshaped(Ints(type.shape.size(), 1));
}

}  // namespace opf
