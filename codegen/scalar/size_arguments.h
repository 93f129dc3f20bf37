// The numbers of a kernel that may follow from a size which the model leaves free. Where a plan is
// one of many they are arguments, so that other shapes can use the same kernel. Else they are
// literals.
#pragma once

#include <map>
#include <string>

#include "ir/tensor/tensor.h"

namespace opf {

// Each function gives an expression. Those with the same number and the same `use` share an
// argument, so that the compiler sees them as equal. Two sizes that only happen to be equal do not.
class SizeArguments {
 public:
  SizeArguments() = default;
  // `widths` are sizes that every shape has, such as those of weights.
  SizeArguments(bool are_arguments, Ints widths)
      : are_arguments_(are_arguments), widths_(std::move(widths)) {}

  std::string Size(int64_t size);
  std::string Size(int64_t size, std::string_view use);
  // An i64 that is an argument in any plan.
  std::string Argument(int64_t value, std::string_view use);
  // These two stay literals where the widths explain them, as addresses then fold.
  std::string Stride(int64_t stride, std::string_view use);
  std::string Offset(int64_t offset);
  // Of an `Index` that is taken as unsigned.
  std::string Quotient(const std::string& dividend, int64_t divisor);
  std::string Remainder(const std::string& dividend, int64_t divisor);

  const Ints& values() const { return values_; }

 private:
  bool HasRoom() const;
  std::string Division(std::string_view function, char sign, const std::string& dividend,
                       int64_t divisor);

  bool are_arguments_ = false;
  Ints widths_;
  Ints values_;
  std::map<std::pair<int64_t, std::string>, size_t> positions_;
};

}  // namespace opf
