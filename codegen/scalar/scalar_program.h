// What one GPU thread computes: straight-line code over scalars, in which equal instructions are
// shared. Index arithmetic is simplified as it is built, using the range of each variable, so a
// reshape and its inverse cost nothing and neighbouring elements show as neighbouring offsets.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "ir/sizes/index_map.h"
#include "passes/fusion/refusal.h"

namespace opf {

// The position of an instruction in its program.
using Scalar = int;
// As a mask: no condition.
inline constexpr Scalar kAlways = -1;

// constant + sum(coefficient * instruction), over index instructions, which are never negative.
struct Index {
  using Terms = absl::InlinedVector<std::pair<Scalar, int64_t>, 3>;

  int64_t constant = 0;
  Terms terms;  // Sorted.

  bool operator==(const Index&) const = default;
  friend Index operator+(const Index& a, const Index& b);
  friend Index operator*(Index a, int64_t factor);
  friend Index operator+(const Index& a, int64_t b) { return {a.constant + b, a.terms}; }

  template <class State>
  friend State AbslHashValue(State state, const Index& index) {
    return State::combine(std::move(state), index.constant, index.terms);
  }
};

struct Instruction {
  enum class Kind {
    // These give an index.
    kVariable,      // Defined by the emitter, under `name`. It may be a mask or a value.
    kQuotient,      // index / number
    kRemainder,     // index % number
    kCheckedIndex,  // operands[0], wrapped if negative; a fault if it is outside [0, number).
    // These give a value.
    kBelow,      // index < number
    kFromIndex,  // index, as an i64
    kLiteral,    // The bits of a double, or an integer, in `number`.
    kLoad,       // From input `number` at `index`.
    kCompute,    // op(operands)
    kCall,       // name(operands), which is a cheap function of the kernel's headers.
    kRowReduce,  // Combines operands[0] over the threads of the row with `op`.
    // These give nothing.
    kStore,     // operands[0] to output `number` at `index`.
    kHandOver,  // Calls the emitter's function `name` on the operands, which it keeps as `dtype`.
  };

  Kind kind;
  DType dtype = DType::kUnknown;  // Unknown for an index.
  Op op = Op::kInput;
  absl::InlinedVector<Scalar, 3> operands;
  Index index;
  int64_t number = 0;
  Scalar mask = kAlways;  // A load, a store or a check happens only where this holds.
  std::string name;

  // These follow from the above.
  int64_t highest = 0;          // Of an index.
  bool per_column = false;      // Differs between the threads of one row.
  bool follows_extent = false;  // `highest` grows with the kernel's extent.

  auto key() const { return std::tie(kind, dtype, op, operands, index, number, mask, name); }
  bool operator==(const Instruction& other) const { return key() == other.key(); }
  template <class State>
  friend State AbslHashValue(State state, const Instruction& instruction) {
    return State::combine(std::move(state), instruction.key());
  }

  std::vector<Scalar> dependencies() const;
  bool is_result() const { return kind == Kind::kStore || kind == Kind::kHandOver; }
};

enum class Varies { kWithExtent, kWithinBlock, kPerColumn };

class ScalarProgram {
 public:
  const Instruction& operator[](Scalar scalar) const { return instructions_[scalar]; }
  Scalar size() const { return static_cast<Scalar>(instructions_.size()); }
  Scalar Add(Instruction instruction);
  // For each instruction, whether a result or the check of an index needs it.
  std::vector<bool> Live() const;

  // A variable in [0, count).
  Index Variable(std::string name, int64_t count, Varies varies);
  Scalar MaskVariable(std::string name, Varies varies);
  // An element of the emitter's array.
  Scalar Held(std::string_view array, int64_t number, DType dtype = DType::kF32);

  // The dividend must not be negative wherever the result is used.
  Index Divide(const Index& index, int64_t divisor);
  Index Remainder(const Index& index, int64_t divisor);
  Index Apply(const IndexMap& map, const Index& position);
  Index ApplyInTurn(std::span<const IndexMap> maps, Index position);

  // Masks. `Below` gives a literal when the range decides it.
  Scalar Below(const Index& index, int64_t bound);
  Scalar Both(Scalar mask, Scalar condition);
  Scalar Not(Scalar condition);
  bool Is(Scalar condition, bool truth) const;

  Scalar Literal(const Tensor& tensor);
  Scalar FromIndex(const Index& index);
  Scalar Compute(Op op, DType dtype, absl::InlinedVector<Scalar, 3> operands);
  Scalar Select(Scalar condition, Scalar if_true, Scalar if_false);

  void Store(size_t output, DType dtype, Scalar value, const Index& to, Scalar mask = kAlways);
  void HandOver(std::string function, DType dtype, const std::vector<Scalar>& values);

  // Gives up on the program, for the first reason that it is given. The result only stands in for a
  // value, so that those who asked for it can finish.
  Scalar Refuse(Refusal::Kind kind, std::string reason, DType dtype = DType::kF32);
  const std::optional<Refusal>& refusal() const { return refusal_; }

  // Whether the ranges of its variables keep `index` in [0, bound).
  bool IsWithin(const Index& index, int64_t bound);
  bool IsPerColumn(const Index& index) const;
  // Whether a simplification holds only up to the extent that it was built for.
  bool relies_on_extent() const { return relies_on_extent_; }

 private:
  // index = step * coarse + fine, with 0 <= fine < step.
  struct Digits {
    int64_t step;
    Index coarse, fine;
  };

  int64_t Lowest(const Index& index) const;
  int64_t Highest(const Index& index) const;
  std::optional<Digits> SplitAtFactorOf(const Index& index, int64_t number);
  const Instruction* Lone(const Index& index, Instruction::Kind kind) const;
  Index AddIndex(Instruction::Kind kind, const Index& index, int64_t number, int64_t highest);
  Index Rejoined(const Index& index) const;
  Scalar Truth(bool truth);

  std::vector<Instruction> instructions_;
  absl::flat_hash_map<Instruction, Scalar> known_;
  bool relies_on_extent_ = false;
  std::optional<Refusal> refusal_;
};

}  // namespace opf
