#include "passes/file/algebra.h"

#include <algorithm>
#include <cmath>

namespace opf {
namespace {

constexpr size_t kMostTerms = 32;

void AddTerm(Formula& sum, const Formula::Product& product, double coefficient) {
  double& total = sum.terms[product];
  if (!product.empty() && total * coefficient < 0) sum.algebra->GiveUp();
  total += coefficient;
  if (!std::isfinite(total) || sum.terms.size() > kMostTerms) sum.algebra->GiveUp();
  if (total == 0) sum.terms.erase(product);
}

}  // namespace

Formula Algebra::Number(double number) {
  Formula formula{this};
  AddTerm(formula, {}, number);
  return formula;
}

Formula Algebra::Intern(Atom atom) {
  const auto found = std::ranges::find_if(atoms_, [&](const Atom& other) {
    return other.op == atom.op && other.value == atom.value && other.axes == atom.axes &&
           AreEqual(other.operand, atom.operand);
  });
  const auto number = static_cast<int>(found - atoms_.begin());
  if (found == atoms_.end()) atoms_.push_back(std::move(atom));
  return {this, {{{{number, 2}}, 1.0}}};
}

Formula Algebra::Of(Value* value) { return Intern({Op::kInput, {this}, value}); }

Formula Algebra::Function(Op op, const Formula& operand, const Ints& axes) {
  if (op == Op::kSigmoid) return Function(Op::kTanh, operand * 0.5) * 0.5 + 0.5;
  return Intern({op, operand, nullptr, axes});
}

bool Algebra::AreEqual(const Formula& a, const Formula& b) const {
  return std::ranges::equal(a.terms, b.terms, [&](const auto& left, const auto& right) {
    return left.first == right.first &&
           std::abs(left.second - right.second) <= tolerance_ * std::abs(right.second);
  });
}

Formula operator+(Formula a, const Formula& b) {
  for (const auto& [product, coefficient] : b.terms) AddTerm(a, product, coefficient);
  return a;
}

Formula operator*(const Formula& a, const Formula& b) {
  Formula result{a.algebra};
  if (a.terms.empty() != b.terms.empty()) a.algebra->GiveUp();
  if (a.terms.size() > kMostTerms || b.terms.size() > kMostTerms) return result;
  for (const auto& [left, left_coefficient] : a.terms) {
    for (const auto& [right, right_coefficient] : b.terms) {
      Formula::Product product = left;
      for (const auto& [atom, halves] : right) {
        int& total = product[atom];
        if (total * halves < 0 || (total % 2 != 0 && halves % 2 != 0)) a.algebra->GiveUp();
        total += halves;
      }
      AddTerm(result, product, left_coefficient * right_coefficient);
    }
  }
  return result;
}

Formula Power(const Formula& base, double exponent) {
  Algebra& algebra = *base.algebra;
  if (base.is_number()) return algebra.Number(std::pow(base.number(), exponent));
  if (exponent == 1) return base;
  if (exponent == 2 || exponent == 3) return base * Power(base, exponent - 1);
  if (exponent != -1 && std::abs(exponent) != 0.5) {
    algebra.GiveUp();
    return base;
  }
  const Formula single = base.terms.size() == 1 && exponent == -1 ? base : Applied(Op::kPow, base);
  auto [product, coefficient] = std::pair<Formula::Product, double>(*single.terms.begin());
  for (auto& [atom, halves] : product) halves = static_cast<int>(halves * exponent);
  return {&algebra, {{product, std::pow(coefficient, exponent)}}};
}

Formula Clamped(const Formula& x, double low, double high) {
  if (low >= high) x.algebra->GiveUp();
  return Applied(Op::kMin, (x + -low) * (1 / (high - low))) * (high - low) + low;
}

}  // namespace opf
