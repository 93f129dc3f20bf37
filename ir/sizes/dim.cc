#include "ir/sizes/dim.h"

#include <algorithm>
#include <optional>

#include "support/error.h"

namespace opf {
namespace {

// Products of sums grow exponentially. The longest real sums have a count for each class of a
// detector.
constexpr size_t kMaxTerms = 256;
constexpr size_t kMaxFactorText = 8192;

int64_t Floor(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

// The terms with the offset among them, as the empty product.
Dim::Terms AllTerms(const Dim& dim) {
  Dim::Terms terms = dim.terms();
  if (dim.offset() != 0) terms[{}] = dim.offset();
  return terms;
}

std::optional<Dim::Terms> DivideExactly(const Dim& a, const Dim& b) {
  const Dim::Terms divisor = AllTerms(b);
  if (divisor.size() != 1) return std::nullopt;
  const auto& [factors, scale] = *divisor.begin();
  Dim::Terms quotient;
  for (const auto& [product, coefficient] : AllTerms(a)) {
    if (coefficient % scale != 0 || !std::ranges::includes(product, factors, std::less<>())) {
      return std::nullopt;
    }
    Dim::Product rest;
    std::ranges::set_difference(product, factors, std::back_inserter(rest), std::less<>());
    quotient[rest] = coefficient / scale;
  }
  return quotient;
}

std::optional<int64_t> LowerBound(const Dim& dim);

// Nothing if it may be negative.
std::optional<int64_t> LowerBound(const Dim::Factor& factor) {
  if (factor.kind == Dim::Factor::Kind::kSymbol) return factor.least;
  const int64_t a = LowerBound(factor.operands[0]).value_or(-1);
  const int64_t b = LowerBound(factor.operands[1]).value_or(-1);
  if (a < 0 || b < 0) return std::nullopt;
  if (factor.kind == Dim::Factor::Kind::kMin) return std::min(a, b);
  return factor.operands[1].is_constant() ? a / b : 0;
}

std::optional<int64_t> LowerBound(const Dim& dim) {
  int64_t sum = dim.offset();
  for (const auto& [product, coefficient] : dim.terms()) {
    if (coefficient < 0) return std::nullopt;
    int64_t term = coefficient;
    for (const Dim::Factor& factor : product) {
      const std::optional<int64_t> least = LowerBound(factor);
      if (!least || __builtin_mul_overflow(term, *least, &term)) return std::nullopt;
    }
    if (__builtin_add_overflow(sum, term, &sum)) return std::nullopt;
  }
  return sum;
}

}  // namespace

int64_t CheckedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw InvalidInput("size ", a, " + ", b, " is too large");
  return sum;
}

int64_t CheckedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    throw InvalidInput("size ", a, " x ", b, " is too large");
  }
  return product;
}

Dim::Dim(int64_t offset, Terms terms) : offset_(offset) {
  if (auto constant = terms.extract(Product{})) offset_ = CheckedAdd(offset_, constant.mapped());
  std::erase_if(terms, [](const auto& term) { return term.second == 0; });
  if (terms.size() > kMaxTerms) throw Unsupported("a symbolic size is too complex");
  if (!terms.empty()) terms_ = std::make_shared<const Terms>(std::move(terms));
}

Dim Dim::Of(Factor factor) {
  if (factor.text.size() > kMaxFactorText) throw Unsupported("a symbolic size is too complex");
  Terms terms;
  terms[{std::move(factor)}] = 1;
  return {0, std::move(terms)};
}

Dim Dim::SymbolFrom(const std::string& name, int64_t least) {
  return Of({Factor::Kind::kSymbol, name, {}, least});
}

int64_t Dim::constant() const {
  if (terms_) throw Unsupported("the size ", Quoted(ToString()), " is not known");
  return offset_;
}

const std::string* Dim::symbol() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const auto& [product, coefficient] = *terms_->begin();
  const bool bare =
      coefficient == 1 && product.size() == 1 && product[0].kind == Factor::Kind::kSymbol;
  return bare ? &product[0].text : nullptr;
}

const Dim::Terms& Dim::terms() const {
  static const Terms kNone;
  return terms_ ? *terms_ : kNone;
}

bool Dim::IsNonNegative() const { return LowerBound(*this).value_or(-1) >= 0; }

void Dim::CollectSymbols(std::set<std::string>& names) const {
  for (const auto& [product, coefficient] : terms()) {
    for (const Factor& factor : product) {
      if (factor.kind == Factor::Kind::kSymbol) names.insert(factor.text);
      for (const Dim& operand : factor.operands) operand.CollectSymbols(names);
    }
  }
}

std::string Dim::ToString() const {
  std::string text;
  for (const auto& [product, coefficient] : terms()) {
    if (!text.empty() && coefficient > 0) text += '+';
    if (coefficient != 1) absl::StrAppend(&text, coefficient, "*");
    for (const Factor& factor : product) absl::StrAppend(&text, factor.text, "*");
    text.pop_back();
  }
  if (text.empty() || offset_ < 0) return absl::StrCat(text, offset_);
  return offset_ == 0 ? text : absl::StrCat(text, "+", offset_);
}

bool operator==(const Dim& a, const Dim& b) {
  return a.offset_ == b.offset_ && (a.terms_ == b.terms_ || a.terms() == b.terms());
}

Dim operator+(const Dim& a, const Dim& b) {
  const int64_t offset = CheckedAdd(a.offset_, b.offset_);
  if (a.is_constant() && b.is_constant()) return offset;
  Dim::Terms terms = a.terms();
  for (const auto& [product, coefficient] : b.terms()) {
    terms[product] = CheckedAdd(terms[product], coefficient);
  }
  return {offset, std::move(terms)};
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return CheckedMul(a.offset_, b.offset_);
  Dim::Terms terms;
  for (const auto& [left, left_scale] : AllTerms(a)) {
    for (const auto& [right, right_scale] : AllTerms(b)) {
      Dim::Product product;
      std::ranges::merge(left, right, std::back_inserter(product), std::less<>());
      if (product.size() > kMaxTerms) throw Unsupported("a symbolic size is too complex");
      terms[product] = CheckedAdd(terms[product], CheckedMul(left_scale, right_scale));
    }
  }
  return {0, std::move(terms)};
}

Dim FloorDiv(const Dim& a, const Dim& b) {
  if (b == 0) throw InvalidInput("the size ", a, " is divided by zero");
  if (b == -1) return a * -1;
  if (a.is_constant() && b.is_constant()) return Floor(a.offset_, b.offset_);
  if (a == b) return 1;
  if (auto quotient = DivideExactly(a, b)) return {0, std::move(*quotient)};
  if (b.is_constant()) {
    if (auto quotient = DivideExactly(a - a.offset_, b)) {
      return {Floor(a.offset_, b.offset_), std::move(*quotient)};
    }
  }
  return Dim::Of({Dim::Factor::Kind::kFloorDiv, absl::StrCat("div(", a, ",", b, ")"), {a, b}});
}

Dim Min(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.offset_, b.offset_);
  if ((b - a).IsNonNegative()) return a;
  if ((a - b).IsNonNegative()) return b;
  if (b.ToString() < a.ToString()) return Min(b, a);
  return Dim::Of({Dim::Factor::Kind::kMin, absl::StrCat("min(", a, ",", b, ")"), {a, b}});
}

Dim Max(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::max(a.offset(), b.offset());
  return a + b - Min(a, b);
}

}  // namespace opf
