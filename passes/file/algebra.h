// A normal form in which spellings of one formula compare equal: a sum of products of atoms. An
// atom is a value, or a function of another such form.
#pragma once

#include <map>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

class Algebra;

struct Formula {
  using Product = std::map<int, int>;  // Twice the exponent of each atom.

  Algebra* algebra;
  std::map<Product, double> terms;

  bool is_number() const { return terms.empty() || (terms.size() == 1 && number() != 0); }
  // The term that has no atoms.
  double number() const { return terms.contains({}) ? terms.at({}) : 0; }
};

class Algebra {
 public:
  struct Atom {
    Op op;  // Input for a value, Pow for the base of a power, and Min for a clamp to [0, 1].
    Formula operand;
    Value* value = nullptr;
    Ints axes;
  };

  // Coefficients are equal within this share.
  explicit Algebra(double tolerance) : tolerance_(tolerance) {}
  Algebra(const Algebra&) = delete;
  Algebra& operator=(const Algebra&) = delete;

  Formula Number(double number);
  Formula Of(Value* value);
  Formula Function(Op op, const Formula& operand, const Ints& axes = {});
  bool AreEqual(const Formula& a, const Formula& b) const;
  const std::vector<Atom>& atoms() const { return atoms_; }

  // After x - x or x / x, a form no longer says what happens at infinity or at zero.
  void GiveUp() { has_given_up_ = true; }
  bool has_given_up() const { return has_given_up_; }

 private:
  Formula Intern(Atom atom);

  double tolerance_;
  std::vector<Atom> atoms_;
  bool has_given_up_ = false;
};

Formula operator+(Formula a, const Formula& b);
Formula operator*(const Formula& a, const Formula& b);
inline Formula operator+(const Formula& a, double b) { return a + a.algebra->Number(b); }
inline Formula operator*(const Formula& a, double b) { return a * a.algebra->Number(b); }
inline Formula operator-(const Formula& a, const Formula& b) { return a + b * -1; }
Formula Power(const Formula& base, double exponent);
inline Formula Applied(Op op, const Formula& x, const Ints& axes = {}) {
  return x.algebra->Function(op, x, axes);
}
Formula Clamped(const Formula& x, double low, double high);

}  // namespace opf
