#include "codegen/scalar/scalar_program.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace opf {
namespace {

using Kind = Instruction::Kind;

// index = divisor * first + second, where `second` keeps the terms that are no multiples.
std::pair<Index, Index> SplitMultiples(const Index& index, int64_t divisor) {
  const int64_t rest = FloorMod(index.constant, divisor);
  std::pair<Index, Index> parts{{(index.constant - rest) / divisor, {}}, {rest, {}}};
  for (const auto& [scalar, coefficient] : index.terms) {
    if (coefficient % divisor == 0) {
      parts.first.terms.emplace_back(scalar, coefficient / divisor);
    } else {
      parts.second.terms.emplace_back(scalar, coefficient);
    }
  }
  return parts;
}

}  // namespace

Index operator+(const Index& a, const Index& b) {
  Index sum{a.constant + b.constant, a.terms};
  for (const auto& [scalar, coefficient] : b.terms) {
    auto* term = std::ranges::lower_bound(sum.terms, scalar, {}, [](auto& t) { return t.first; });
    if (term == sum.terms.end() || term->first != scalar) {
      sum.terms.emplace(term, scalar, coefficient);
    } else if (term->second == -coefficient) {
      sum.terms.erase(term);
    } else {
      term->second += coefficient;
    }
  }
  return sum;
}

Index operator*(Index a, int64_t factor) {
  if (factor == 0) return {};
  a.constant *= factor;
  for (auto& term : a.terms) term.second *= factor;
  return a;
}

std::vector<Scalar> Instruction::dependencies() const {
  std::vector<Scalar> all(operands.begin(), operands.end());
  for (const auto& term : index.terms) all.push_back(term.first);
  if (mask != kAlways) all.push_back(mask);
  return all;
}

Scalar ScalarProgram::Add(Instruction instruction) {
  const auto [entry, is_new] = known_.emplace(instruction, size());
  if (!is_new) return entry->second;
  for (const Scalar used : instruction.dependencies()) {
    instruction.per_column |= instruction.kind != Kind::kRowReduce && (*this)[used].per_column;
    instruction.follows_extent |=
        instruction.kind == Kind::kQuotient && (*this)[used].follows_extent;
  }
  instructions_.push_back(std::move(instruction));
  return entry->second;
}

std::vector<bool> ScalarProgram::Live() const {
  std::vector<bool> live(instructions_.size());
  for (Scalar scalar = size(); scalar-- > 0;) {
    const Instruction& own = (*this)[scalar];
    if (!live[scalar] && !own.is_result() && own.kind != Kind::kCheckedIndex) continue;
    live[scalar] = true;
    for (const Scalar used : (*this)[scalar].dependencies()) live[used] = true;
  }
  return live;
}

Index ScalarProgram::Variable(std::string name, int64_t count, Varies varies) {
  if (count == 1 && varies != Varies::kWithExtent) return {};
  const Scalar variable = Add({.kind = Kind::kVariable,
                               .number = count,
                               .name = std::move(name),
                               .highest = count - 1,
                               .per_column = varies == Varies::kPerColumn,
                               .follows_extent = varies == Varies::kWithExtent});
  return {0, {{variable, 1}}};
}

Scalar ScalarProgram::MaskVariable(std::string name, Varies varies) {
  return Add({.kind = Kind::kVariable,
              .dtype = DType::kBool,
              .name = std::move(name),
              .per_column = varies == Varies::kPerColumn});
}

Scalar ScalarProgram::Held(std::string_view array, int64_t number, DType dtype) {
  return Add({.kind = Kind::kVariable,
              .dtype = Widened(dtype),
              .name = absl::StrCat(array, "[", number, "]")});
}

int64_t ScalarProgram::Lowest(const Index& index) const { return -Highest(index * -1); }

int64_t ScalarProgram::Highest(const Index& index) const {
  int64_t highest = index.constant;
  for (const auto& [scalar, coefficient] : index.terms) {
    highest += std::max<int64_t>(coefficient, 0) * (*this)[scalar].highest;
  }
  return highest;
}

bool ScalarProgram::IsWithin(const Index& index, int64_t bound) {
  if (Lowest(index) < 0 || Highest(index) >= bound) return false;
  for (const auto& term : index.terms) relies_on_extent_ |= (*this)[term.first].follows_extent;
  return true;
}

std::optional<ScalarProgram::Digits> ScalarProgram::SplitAtFactorOf(const Index& index,
                                                                    int64_t number) {
  Ints steps;
  for (const auto& term : index.terms) steps.push_back(std::gcd(term.second, number));
  std::ranges::sort(steps, std::greater<>());
  for (const int64_t step : steps) {
    if (step == 1) break;
    auto [coarse, fine] = SplitMultiples(index, step);
    if (IsWithin(fine, step)) return Digits{step, std::move(coarse), std::move(fine)};
  }
  return std::nullopt;
}

const Instruction* ScalarProgram::Lone(const Index& index, Kind kind) const {
  if (index.constant != 0 || index.terms.size() != 1 || index.terms[0].second != 1) return nullptr;
  const Instruction& instruction = (*this)[index.terms[0].first];
  return instruction.kind == kind ? &instruction : nullptr;
}

Index ScalarProgram::AddIndex(Kind kind, const Index& index, int64_t number, int64_t highest) {
  return {0, {{Add({.kind = kind, .index = index, .number = number, .highest = highest}), 1}}};
}

Index ScalarProgram::Divide(const Index& index, int64_t divisor) {
  auto [whole, rest] = SplitMultiples(index, divisor);
  if (IsWithin(rest, divisor)) return whole;
  if (Lowest(rest) < 0) {
    whole = {};
    rest = index;
  }
  if (const auto digits = SplitAtFactorOf(rest, divisor)) {
    return whole + Divide(digits->coarse, divisor / digits->step);
  }
  if (const Instruction* inner = Lone(rest, Kind::kQuotient)) {
    return whole + Divide(Index(inner->index), inner->number * divisor);
  }
  if (const Instruction* inner = Lone(rest, Kind::kRemainder);
      inner != nullptr && inner->number % divisor == 0) {
    const int64_t count = inner->number / divisor;
    return whole + Remainder(Divide(Index(inner->index), divisor), count);
  }
  return whole +
         AddIndex(Kind::kQuotient, rest, divisor, std::max<int64_t>(Highest(rest), 0) / divisor);
}

Index ScalarProgram::Remainder(const Index& index, int64_t divisor) {
  Index rest = SplitMultiples(index, divisor).second;
  if (IsWithin(rest, divisor)) return rest;
  if (Lowest(rest) < 0) rest = index;
  if (const auto digits = SplitAtFactorOf(rest, divisor)) {
    return Remainder(digits->coarse, divisor / digits->step) * digits->step + digits->fine;
  }
  if (const Instruction* inner = Lone(rest, Kind::kRemainder);
      inner != nullptr && inner->number % divisor == 0) {
    return Remainder(Index(inner->index), divisor);
  }
  return AddIndex(Kind::kRemainder, rest, divisor, divisor - 1);
}

// x / n * n + x % n = x
Index ScalarProgram::Rejoined(const Index& index) const {
  for (const auto& [low, step] : index.terms) {
    const Instruction& remainder = (*this)[low];
    if (remainder.kind != Kind::kRemainder) continue;
    for (const auto& [high, stride] : index.terms) {
      const Instruction& quotient = (*this)[high];
      if (quotient.kind == Kind::kQuotient && quotient.number == remainder.number &&
          stride == step * quotient.number && quotient.index == remainder.index) {
        return Rejoined(index + Index{0, {{low, -step}}} + Index{0, {{high, -stride}}} +
                        quotient.index * step);
      }
    }
  }
  return index;
}

Index ScalarProgram::Apply(const IndexMap& map, const Index& position) {
  Index result{map.offset, {}};
  int64_t inner = 1;
  for (size_t axis = map.axes.size(); axis-- > 0;) {
    const auto [extent, stride] = map.axes[axis];
    if (stride != 0) {
      const Index outer = Divide(position, inner);
      result = result + (axis == 0 ? outer : Remainder(outer, extent)) * stride;
    }
    inner *= extent;
  }
  return Rejoined(result);
}

Index ScalarProgram::ApplyInTurn(std::span<const IndexMap> maps, Index position) {
  for (const IndexMap& map : maps) position = Apply(map, position);
  return position;
}

Scalar ScalarProgram::Truth(bool truth) {
  return Add({.kind = Kind::kLiteral, .dtype = DType::kBool, .number = truth ? 1 : 0});
}

Scalar ScalarProgram::Below(const Index& index, int64_t bound) {
  if (bound <= 0 || IsWithin(index, bound)) return Truth(bound > 0);
  if (index.terms.empty()) return Truth(index.constant < bound);
  const auto rises = [](const auto& term) { return term.second > 0; };
  if (index.constant >= bound && std::ranges::all_of(index.terms, rises)) return Truth(false);
  if (const auto digits = SplitAtFactorOf(index, bound)) {
    return Below(digits->coarse, bound / digits->step);
  }
  return Add({.kind = Kind::kBelow, .dtype = DType::kBool, .index = index, .number = bound});
}

bool ScalarProgram::Is(Scalar condition, bool truth) const {
  if (condition == kAlways) return truth;
  return (*this)[condition].kind == Kind::kLiteral && ((*this)[condition].number != 0) == truth;
}

Scalar ScalarProgram::Both(Scalar mask, Scalar condition) {
  if (Is(condition, true)) return Is(mask, true) ? kAlways : mask;
  if (Is(mask, true) || Is(condition, false)) return condition;
  return Is(mask, false) ? mask : Compute(Op::kAnd, DType::kBool, {mask, condition});
}

Scalar ScalarProgram::Not(Scalar condition) {
  if (Is(condition, true) || Is(condition, false)) return Truth(Is(condition, false));
  return Compute(Op::kNot, DType::kBool, {condition});
}

Scalar ScalarProgram::Literal(const Tensor& tensor) {
  const int64_t number = IsFloat(tensor.dtype()) ? std::bit_cast<int64_t>(tensor.At<double>(0))
                                                 : tensor.At<int64_t>(0);
  return Add({.kind = Kind::kLiteral, .dtype = Widened(tensor.dtype()), .number = number});
}

Scalar ScalarProgram::FromIndex(const Index& index) {
  return Add({.kind = Kind::kFromIndex, .dtype = DType::kI64, .index = index});
}

Scalar ScalarProgram::Compute(Op op, DType dtype, absl::InlinedVector<Scalar, 3> operands) {
  // A Cast keeps its 16-bit type, because it must round to it.
  const DType held = op == Op::kCast ? dtype : Widened(dtype);
  return Add({.kind = Kind::kCompute, .dtype = held, .op = op, .operands = std::move(operands)});
}

Scalar ScalarProgram::Select(Scalar condition, Scalar if_true, Scalar if_false) {
  if (Is(condition, true) || if_true == if_false) return if_true;
  if (Is(condition, false)) return if_false;
  // A load gives zero where its mask fails.
  const Instruction& load = (*this)[if_true];
  const bool is_zero = (*this)[if_false].kind == Kind::kLiteral && (*this)[if_false].number == 0;
  if (load.kind == Kind::kLoad && load.mask == condition && is_zero) return if_true;
  return Compute(Op::kWhere, (*this)[if_true].dtype, {condition, if_true, if_false});
}

void ScalarProgram::Store(size_t output, DType dtype, Scalar value, const Index& to, Scalar mask) {
  Add({.kind = Kind::kStore,
       .dtype = dtype,
       .operands = {value},
       .index = to,
       .number = static_cast<int64_t>(output),
       .mask = mask});
}

void ScalarProgram::HandOver(std::string function, DType dtype, const std::vector<Scalar>& values) {
  Add({.kind = Kind::kHandOver,
       .dtype = dtype,
       .operands = {values.begin(), values.end()},
       .name = std::move(function)});
}

bool ScalarProgram::IsPerColumn(const Index& index) const {
  return std::ranges::any_of(index.terms,
                             [&](auto& term) { return (*this)[term.first].per_column; });
}

Scalar ScalarProgram::Refuse(Refusal::Kind kind, std::string reason, DType dtype) {
  if (!refusal_) refusal_ = {kind, std::move(reason)};
  return Add({.kind = Instruction::Kind::kVariable, .dtype = Widened(dtype), .name = "refused"});
}

}  // namespace opf
