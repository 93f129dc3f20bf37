#include "ir/sizes/formula.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "support/error.h"

namespace opf {
namespace {

class FormulaReader {
 public:
  FormulaReader(std::string_view text, const std::function<Dim(const std::string&)>& size_of)
      : rest_(text), size_of_(size_of) {}

  std::optional<Dim> Read() && {
    const Dim size = ReadSum();
    return is_valid_ && rest_.empty() ? std::optional(size) : std::nullopt;
  }

 private:
  bool Skip(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  Dim ReadSum() {
    for (Dim sum = ReadMatMul();;) {
      if (Skip("+")) {
        sum = sum + ReadMatMul();
      } else if (Skip("-")) {
        sum = sum - ReadMatMul();
      } else {
        return sum;
      }
    }
  }

  Dim ReadMatMul() {
    for (Dim product = ReadOperand();;) {
      if (Skip("*")) {
        product = product * ReadOperand();
      } else if (Skip("//")) {
        product = FloorDiv(product, ReadOperand());
      } else {
        return product;
      }
    }
  }

  Dim ReadOperand() {
    if (Skip("(")) {
      Dim inner = ReadSum();
      is_valid_ &= Skip(")");
      return inner;
    }
    const std::string word(rest_.begin(), std::ranges::find_if_not(rest_, [](char letter) {
                             return absl::ascii_isalnum(letter) || letter == '_';
                           }));
    rest_.remove_prefix(word.size());
    if (!word.empty() && !absl::ascii_isdigit(word[0])) return size_of_(word);
    int64_t number = 0;
    if (absl::SimpleAtoi(word, &number)) return number;
    is_valid_ = false;
    return 1;
  }

  std::string_view rest_;
  const std::function<Dim(const std::string&)>& size_of_;
  bool is_valid_ = true;
};

}  // namespace

std::optional<Dim> EvaluateFormula(std::string_view text,
                                   const std::function<Dim(const std::string&)>& size_of) {
  constexpr size_t kMaxLength = 256;  // It bounds the depth of brackets too.
  if (text.size() > kMaxLength) return std::nullopt;
  try {
    return FormulaReader(text, size_of).Read();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace opf
