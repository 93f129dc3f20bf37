// A dimension: an integer polynomial over named sizes, such as `12*batch` or `(seq+1)/2`.
// Equal polynomials compare equal, so `==` means "provably the same size". Names stand for
// sizes, which are never negative.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace opf {

class Dim {
 public:
  struct Factor;
  using Product = std::vector<Factor>;       // Sorted.
  using Terms = std::map<Product, int64_t>;  // Each product's coefficient.

  Dim(int64_t value = 0) : offset_(value) {}  // NOLINT(google-explicit-constructor)
  static Dim Symbol(const std::string& name) { return SymbolFrom(name, 0); }
  // A size that is known to be `least` or more. It equals any other of its name.
  static Dim SymbolFrom(const std::string& name, int64_t least);

  bool is_constant() const { return terms_ == nullptr; }
  // Throws an `Unsupported` error that names the dimension when it is symbolic.
  int64_t constant() const;
  // The name, if this is a bare symbol.
  const std::string* symbol() const;

  int64_t offset() const { return offset_; }
  const Terms& terms() const;

  // True only when that holds for all sizes.
  bool IsNonNegative() const;
  void CollectSymbols(std::set<std::string>& names) const;
  std::string ToString() const;

  friend bool operator==(const Dim& a, const Dim& b);
  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  friend Dim FloorDiv(const Dim& a, const Dim& b);
  friend Dim Min(const Dim& a, const Dim& b);

  template <class Sink>
  friend void AbslStringify(Sink& sink, const Dim& dim) {
    sink.Append(dim.ToString());
  }

 private:
  Dim(int64_t offset, Terms terms);
  static Dim Of(Factor factor);

  int64_t offset_;
  std::shared_ptr<const Terms> terms_;
};

struct Dim::Factor {
  enum class Kind { kSymbol, kFloorDiv, kMin };

  Kind kind;
  std::string text;  // The symbol's name, or the printed expression.
  std::vector<Dim> operands;
  int64_t least = 0;  // Of a symbol.

  bool operator==(const Factor& other) const { return kind == other.kind && text == other.text; }
  bool operator<(const Factor& other) const {
    return kind != other.kind ? kind < other.kind : text < other.text;
  }
};

Dim FloorDiv(const Dim& a, const Dim& b);
Dim Min(const Dim& a, const Dim& b);
Dim Max(const Dim& a, const Dim& b);

// Both throw when the result does not fit 64 bits.
int64_t CheckedAdd(int64_t a, int64_t b);
int64_t CheckedMul(int64_t a, int64_t b);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }
// Never negative, for a positive `b`.
inline int64_t FloorMod(int64_t a, int64_t b) { return (a % b + b) % b; }

}  // namespace opf
