#include "codegen/scalar/statement_writer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "codegen/scalar/byte_results.h"
#include "codegen/scalar/gate_match.h"

namespace opf {
namespace {

using Kind = Instruction::Kind;

std::string LiteralText(const Instruction& literal, SizeArguments& sizes) {
  if (literal.dtype == DType::kBool) return literal.number != 0 ? "true" : "false";
  if (!IsFloat(literal.dtype)) {
    if (std::abs(static_cast<double>(literal.number)) <= 1 << 30)
      return absl::StrCat(literal.dtype, "(", sizes.Offset(literal.number), ")");
    return absl::StrCat(literal.dtype, "(", static_cast<uint64_t>(literal.number), "ULL)");
  }
  const auto value = std::bit_cast<double>(literal.number);
  if (literal.dtype == DType::kF64) {
    if (std::isfinite(value)) return absl::StrFormat("%.16e", value);
    return absl::StrFormat("BitCast<f64>(%#xULL)", std::bit_cast<uint64_t>(value));
  }
  if (std::isfinite(value)) return absl::StrFormat("%#.9gf", value);
  return absl::StrFormat("BitCast<f32>(%#xU)", std::bit_cast<uint32_t>(static_cast<float>(value)));
}

// Whether the last bit of an operand can move the result by a whole step.
bool IsDiscontinuous(const ScalarProgram& program, const Instruction& instruction) {
  const Op op = instruction.op;
  if (instruction.kind != Kind::kCompute) return false;
  if (op == Op::kLess) {
    const Instruction& bound = program[instruction.operands[1]];
    if (bound.kind == Kind::kLiteral && IsFloat(bound.dtype) &&
        std::isinf(std::bit_cast<double>(bound.number)))
      return false;
  }
  return Info(op).predicate || op == Op::kFloor || op == Op::kCeil || op == Op::kRound ||
         op == Op::kFMod || op == Op::kToE4m3 || (op == Op::kCast && !IsFloat(instruction.dtype));
}

bool HasFastForm(Op op, Accuracy needed) {
  if (op == Op::kDiv || op == Op::kReciprocal || op == Op::kSqrt)
    return needed <= Accuracy::kFewUlps;
  return needed == Accuracy::kRounded &&
         (op == Op::kExp || op == Op::kLog || op == Op::kSigmoid || op == Op::kTanh ||
          op == Op::kTanhSoftplus || op == Op::kGeluTanh || op == Op::kErf);
}

class StatementWriter {
 public:
  StatementWriter(const ScalarProgram& program, const Region& region, const StatementStyle& style,
                  SizeArguments& sizes)
      : program_(program),
        region_(region),
        accuracy_(style.accuracy),
        checks_fp16_range_(style.checks_fp16_range),
        loads_first_(style.loads_first),
        returns_stores_(style.returns_stores),
        waits_in_program_(style.early_weights.has_value()),
        early_weights_(style.early_weights),
        sizes_(sizes),
        live_(program.Live()),
        texts_(program.size()),
        uses_(program.size()),
        needed_(program.size(), accuracy_ == Accuracy::kStrict ? accuracy_ : Accuracy::kRounded),
        vector_of_(program.size()),
        is_chosen_(program.size()),
        is_quantized_(program.size()) {
    result_.alignments.resize(region.inputs.size() + region.outputs.size(), 1);
    TraceUses();
    JoinAccesses();
    FindChosenLoads();
  }

  Statements Write() && {
    if (early_weights_) WriteForLatency();
    int64_t largest = 0;
    for (const Value* input : region_.inputs) largest = std::max(largest, input->type.elements());
    for (Scalar first = 0, last = 0; first < program_.size(); first = last) {
      while (last + 1 < program_.size() && program_[last].kind != Kind::kRowReduce) ++last;
      ++last;
      // Large loads go first between two reductions, so that they are in flight together.
      for (Scalar scalar = first; scalar < last; ++scalar) {
        if (!live_[scalar] || is_chosen_[scalar]) continue;
        const Instruction& load = program_[ChosenLoad(scalar).value_or(scalar)];
        if (load.kind == Kind::kLoad &&
            (loads_first_ || region_.inputs[load.number]->type.elements() * 4 > largest)) {
          Text(scalar);
        }
      }
      for (Scalar scalar = first; scalar < last; ++scalar) {
        if (live_[scalar]) WriteEffect(scalar);
      }
    }
    if (returns_stores_) {
      result_.lines.emplace_back("return [=] {");
      result_.lines.insert(result_.lines.end(), returned_.begin(), returned_.end());
      result_.lines.emplace_back("};");
    }
    return std::move(result_);
  }

 private:
  void WriteForLatency() {
    // For each instruction: whether it needs what a run writes, and how many reductions lead to it.
    std::vector<bool> waits(program_.size());
    std::vector<int> depths(program_.size());
    std::map<std::tuple<int, Op, DType>, std::vector<Scalar>> reductions;
    std::vector<Scalar> loads;
    for (Scalar scalar = 0; scalar < program_.size(); ++scalar) {
      const Instruction& own = program_[scalar];
      if (!live_[scalar]) continue;
      waits[scalar] = own.kind == Kind::kCheckedIndex ||
                      (own.kind == Kind::kLoad && !region_.IsWeight(static_cast<int>(own.number)));
      for (const Scalar used : own.dependencies()) {
        waits[scalar] = waits[scalar] || waits[used];
        depths[scalar] = std::max(depths[scalar], depths[used]);
      }
      if (own.kind == Kind::kRowReduce)
        reductions[{depths[scalar]++, IsNegatedMax(own) ? Op::kMax : own.op, own.dtype}].push_back(
            scalar);
      if (own.kind == Kind::kLoad && depths[scalar] == 0) loads.push_back(scalar);
    }
    for (const Scalar load : loads) {
      if (!waits[load]) Text(load);
    }
    early_weights_.reset();
    result_.lines.emplace_back("AwaitEarlierKernels();");
    for (const Scalar load : loads) Text(load);
    for (const auto& [key, together] : reductions) WriteReductions(std::get<Op>(key), together);
  }

  // As such it shares a barrier with a maximum.
  static bool IsNegatedMax(const Instruction& reduction) {
    return reduction.op == Op::kMin && IsFloat(reduction.dtype);
  }

  void WriteReductions(Op op, const std::vector<Scalar>& reductions) {
    const auto sign = [&](Scalar reduction) {
      return IsNegatedMax(program_[reduction]) ? "-" : "";
    };
    std::vector<std::string> values;
    values.reserve(reductions.size());
    for (const Scalar reduction : reductions)
      values.push_back(
          absl::StrCat(sign(reduction), "(", Text(program_[reduction].operands[0]), ")"));
    const std::string totals = Define(
        "auto",
        absl::StrFormat(
            "Rows::ReduceEach<%d>(Vector<%s, %d>{%s}, [](auto a, auto b) { return %s(a, b); })",
            reductions_, Name(program_[reductions[0]].dtype), values.size(),
            absl::StrJoin(values, ", "), Info(op).name));
    reductions_ += static_cast<int>(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      texts_[reductions[i]] = absl::StrCat(sign(reductions[i]), totals, "[", i, "]");
  }

  // Other instructions are written where they are first used.
  void WriteEffect(Scalar scalar) {
    const Kind kind = program_[scalar].kind;
    if (kind == Kind::kStore) WriteStore(scalar);
    if (kind == Kind::kHandOver) WriteHandOver(program_[scalar]);
    if (kind == Kind::kRowReduce || kind == Kind::kCheckedIndex) Text(scalar);
  }

  // What a 16-bit number lacks of its source, as in the halves of a split product. The two hold
  // nearly all bits, though each is stored in 16.
  bool IsRoundingError(const Instruction& difference) const {
    if (difference.kind != Kind::kCompute || difference.op != Op::kSub) return false;
    const Instruction& rounded = program_[difference.operands[1]];
    return rounded.kind == Kind::kCompute && rounded.op == Op::kCast && IsHalf(rounded.dtype) &&
           rounded.operands[0] == difference.operands[0];
  }

  // Behind a matmul, whose scales are rounded anyway, fast functions will do for 8 bits. Only the
  // quantizer's own division stays exact.
  bool IsQuantizerInput(Scalar scalar) const {
    return accuracy_ <= Accuracy::kFewUlps && is_quantized_[scalar];
  }

  void TraceUses() {
    for (Scalar scalar = 0; scalar < program_.size(); ++scalar) {
      if (const std::optional<ByteRounding> rounding = AsByteRounding(program_, scalar))
        is_quantized_[rounding->operand] = true;
    }
    for (Scalar scalar = program_.size(); scalar-- > 0;) {
      if (!live_[scalar]) continue;
      const Instruction& instruction = program_[scalar];
      Accuracy needed = needed_[scalar];
      if (IsDiscontinuous(program_, instruction)) needed = std::max(needed, Accuracy::kLastBit);
      if (instruction.is_result() && !IsHalf(instruction.dtype)) needed = accuracy_;
      if (IsQuantizerInput(scalar)) needed = Accuracy::kRounded;
      if (IsRoundingError(instruction)) needed = std::max(needed, accuracy_);
      for (const Scalar used : instruction.dependencies()) {
        ++uses_[used];
        needed_[used] = std::max(needed_[used], needed);
      }
    }
  }

  void JoinAccesses() {
    // Accesses that differ only in a constant offset, by that offset.
    using Stream = std::tuple<Kind, int64_t, Scalar, Index::Terms>;
    std::map<Stream, std::map<int64_t, Scalar>> streams;
    for (Scalar scalar = 0; scalar < program_.size(); ++scalar) {
      const Instruction& access = program_[scalar];
      if (!live_[scalar] || (access.kind != Kind::kLoad && access.kind != Kind::kStore)) continue;
      streams[{access.kind, access.number, access.mask, access.index.terms}]
             [access.index.constant] = scalar;
      vector_of_[scalar] = {scalar};
    }
    for (const auto& [stream, by_offset] : streams) {
      for (auto next = by_offset.begin(); next != by_offset.end();) {
        std::vector<Scalar> lanes(WidestVector(program_[next->second], by_offset));
        for (Scalar& lane : lanes) lane = next++->second;
        for (const Scalar lane : lanes) vector_of_[lane] = lanes;
      }
    }
  }

  static int64_t WidestVector(const Instruction& first,
                              const std::map<int64_t, Scalar>& by_offset) {
    int64_t lanes = 1;
    for (; lanes * ByteWidth(first.dtype) < kVectorBytes; lanes *= 2) {
      const auto is_aligned = [&](const auto& term) { return term.second % (2 * lanes) == 0; };
      const auto is_present = [&](int64_t lane) {
        return by_offset.contains(first.index.constant + lane);
      };
      if (first.index.constant % (2 * lanes) != 0 ||
          !std::ranges::all_of(first.index.terms, is_aligned) ||
          !std::ranges::all_of(Range(lanes, 2 * lanes), is_present)) {
        break;
      }
    }
    return lanes;
  }

  std::string IndexText(const Index& index) {
    std::vector<std::string> parts;
    for (const auto& [scalar, coefficient] : index.terms) {
      const std::string& term = Text(scalar);
      parts.push_back(
          coefficient == 1 ? term : absl::StrCat(term, " * ", sizes_.Stride(coefficient, term)));
    }
    if (index.constant != 0 || parts.empty()) parts.push_back(sizes_.Offset(index.constant));
    return parts.size() == 1 ? parts[0] : absl::StrCat("(", absl::StrJoin(parts, " + "), ")");
  }

  std::string Address(const std::vector<Scalar>& lanes) {
    const Instruction& first = program_[lanes[0]];
    const bool loads = first.kind == Kind::kLoad;
    int& alignment = result_.alignments[first.number + (loads ? 0 : region_.inputs.size())];
    alignment = std::max(alignment, static_cast<int>(lanes.size()) * ByteWidth(first.dtype));
    const std::string buffer = absl::StrCat(loads ? "in" : "out", first.number, " + ");
    if (first.index.terms.empty() || first.index.constant == 0)
      return buffer + IndexText(first.index);
    // Added to the pointer, the constant becomes part of the instruction.
    const std::string varying = IndexText({0, first.index.terms});
    return absl::StrCat(buffer, varying, " + ", sizes_.Offset(first.index.constant));
  }

  template <class Scalars>
  std::string List(const Scalars& scalars) {
    return absl::StrJoin(scalars, ", ",
                         [&](std::string* out, Scalar scalar) { *out += Text(scalar); });
  }

  void CheckRange(DType dtype, const std::string& condition, const std::vector<Scalar>& values) {
    if (!checks_fp16_range_ || dtype != DType::kF16) return;
    result_.checks_indices = true;
    const std::string list = List(values);
    result_.lines.push_back(absl::StrCat(condition, "CheckFp16Range(fault, ", list, ");"));
  }

  std::string OperandText(const ByteRounding& rounding) {
    const std::string x = Text(rounding.operand);
    return rounding.zero_point ? absl::StrCat("RoundSmall(", x, ") + ", Text(*rounding.zero_point))
                               : x;
  }

  void RoundInPairs(std::span<const Scalar> values) {
    for (size_t i = 0; i + 1 < values.size(); i += 2) {
      const std::optional<ByteRounding> low = AsByteRounding(program_, values[i]);
      const std::optional<ByteRounding> high = AsByteRounding(program_, values[i + 1]);
      if (!low || !high || low->function != high->function || !texts_[values[i]].empty()) continue;
      const std::string first = OperandText(*low);
      const std::string pair =
          Define("auto", absl::StrCat(low->function, "(", first, ", ", OperandText(*high), ")"));
      for (const size_t lane : {0, 1})
        texts_[values[i + lane]] = absl::StrCat(pair, "[", lane, "]");
    }
  }

  void WriteStore(Scalar scalar) {
    const std::vector<Scalar>& lanes = vector_of_[scalar];
    if (scalar != std::ranges::max(lanes)) return;
    std::vector<Scalar> values;
    values.reserve(lanes.size());
    for (const Scalar lane : lanes) values.push_back(program_[lane].operands[0]);
    RoundInPairs(values);
    const std::string list = List(values);
    const Scalar mask = program_[scalar].mask;
    const std::string condition = mask == kAlways ? "" : absl::StrCat("if (", Text(mask), ") ");
    const std::string address = Address(lanes);
    CheckRange(program_[scalar].dtype, condition, values);
    if (returns_stores_ && mask != kAlways) {
      // What is held may be gone by then.
      const auto copy = [&](std::string* out, Scalar value) {
        *out += program_[value].kind == Kind::kVariable ? Define("auto", Text(value)) : Text(value);
      };
      returned_.push_back(absl::StrCat("  StoreIf(", Text(mask), ", ", address, ", ",
                                       absl::StrJoin(values, ", ", copy), ");"));
    } else {
      result_.lines.push_back(absl::StrCat(condition, "Store(", address, ", ", list, ");"));
    }
  }

  // A value that was loaded in the type that is wanted keeps its bits.
  void WriteHandOver(const Instruction& call) {
    RoundInPairs(call.operands);
    CheckRange(call.dtype, "", {call.operands.begin(), call.operands.end()});
    const std::string list =
        absl::StrJoin(call.operands, ", ", [&](std::string* out, Scalar value) {
          std::string text = Text(value);
          const Instruction& load = program_[ChosenLoad(value).value_or(value)];
          if (load.kind == Kind::kLoad && load.dtype == call.dtype)
            text.insert(text.find('['), ".lanes");
          *out += text;
        });
    result_.lines.push_back(absl::StrCat(call.name, "(", list, ");"));
  }

  std::string Define(std::string_view type, const std::string& expression) {
    std::string name = absl::StrCat("v", definitions_++);
    result_.lines.push_back(absl::StrCat("const ", type, " ", name, " = ", expression, ";"));
    return name;
  }

  // An expression for `scalar`, which is defined on first use.
  const std::string& Text(Scalar scalar) {
    if (texts_[scalar].empty()) texts_[scalar] = Emit(scalar);
    return texts_[scalar];
  }

  std::string Emit(Scalar scalar) {
    const Instruction& instruction = program_[scalar];
    switch (instruction.kind) {
      case Kind::kVariable: return instruction.name;
      case Kind::kLiteral: return LiteralText(instruction, sizes_);
      case Kind::kLoad: return EmitLoad(scalar);
      case Kind::kCompute:
        if (const std::optional<Scalar> load = ChosenLoad(scalar))
          return EmitChosenLoad(scalar, *load);
        return Define(Name(Widened(instruction.dtype)), Call(scalar));
      case Kind::kCall:
        return Define(Name(instruction.dtype),
                      absl::StrCat(instruction.name, "(", List(instruction.operands), ")"));
      case Kind::kFromIndex: return Define("i64", IndexText(instruction.index));
      case Kind::kBelow: {
        const std::string index = IndexText(instruction.index);
        return Define("bool", absl::StrCat(index, " < ", sizes_.Size(instruction.number, index)));
      }
      case Kind::kCheckedIndex: return EmitCheckedIndex(instruction);
      case Kind::kRowReduce: return EmitRowReduce(instruction);
      case Kind::kQuotient:
        return Define("Index", sizes_.Quotient(IndexText(instruction.index), instruction.number));
      default:
        return Define("Index", sizes_.Remainder(IndexText(instruction.index), instruction.number));
    }
  }

  std::string EmitLoad(Scalar scalar) {
    const std::vector<Scalar>& lanes = vector_of_[scalar];
    const Scalar mask = program_[scalar].mask;
    std::string arguments = Address(lanes);
    if (mask != kAlways) absl::StrAppend(&arguments, ", ", Text(mask));
    const std::string vector = Define("auto", absl::StrCat(LoadFunction(program_[scalar]), "<",
                                                           lanes.size(), ">(", arguments, ")"));
    for (size_t i = 0; i < lanes.size(); ++i) texts_[lanes[i]] = absl::StrCat(vector, "[", i, "]");
    return texts_[scalar];
  }

  std::string_view LoadFunction(const Instruction& load) const {
    if (early_weights_ == kSharedWeights) return "LoadCachedNow";
    return load.number == early_weights_ ? "LoadNow" : "Load";
  }

  bool IsZero(Scalar scalar) const {
    return program_[scalar].kind == Kind::kLiteral && program_[scalar].number == 0;
  }

  bool FollowsFromPosition(Scalar condition) const {
    const Instruction& own = program_[condition];
    if (own.kind != Kind::kCompute) return own.kind == Kind::kBelow || own.kind == Kind::kVariable;
    return (own.op == Op::kAnd || own.op == Op::kNot) &&
           std::ranges::all_of(own.operands, [&](Scalar x) { return FollowsFromPosition(x); });
  }

  // A choice between masked loads, as a Concat makes, is one load from a chosen address. This gives
  // the first of them, if all are lanes of like vectors that nothing else reads.
  std::optional<Scalar> ChosenLoad(Scalar scalar) const {
    const Instruction& own = program_[scalar];
    if (own.kind == Kind::kLoad) return own.mask != kAlways ? std::optional(scalar) : std::nullopt;
    // Weights are loaded before the wait, and the rest behind it.
    if (waits_in_program_ || own.kind != Kind::kCompute || own.op != Op::kWhere ||
        uses_[own.operands[1]] > 1 || !FollowsFromPosition(own.operands[0]))
      return std::nullopt;
    const std::optional<Scalar> first = ChosenLoad(own.operands[1]);
    if (!first || IsZero(own.operands[2])) return first;
    const auto other = uses_[own.operands[2]] == 1 ? ChosenLoad(own.operands[2]) : std::nullopt;
    const auto form = [&](Scalar load) {
      return std::tuple(program_[load].dtype, vector_of_[load].size(), LaneOf(load));
    };
    return other && form(*first) == form(*other) ? first : std::nullopt;
  }

  // An outermost choice then stands for them among the loads that go first.
  void FindChosenLoads() {
    for (Scalar scalar = 0; scalar < program_.size(); ++scalar) {
      const Instruction& choice = program_[scalar];
      if (live_[scalar] && choice.kind == Kind::kCompute && ChosenLoad(scalar))
        is_chosen_[choice.operands[1]] = is_chosen_[choice.operands[2]] = true;
    }
  }

  int64_t LaneOf(Scalar load) const {
    return std::ranges::find(vector_of_[load], load) - vector_of_[load].begin();
  }

  struct Source {
    std::string address, mask;
  };

  Source SourceOf(Scalar scalar) {
    const Instruction& own = program_[scalar];
    if (own.kind == Kind::kLoad) return {Address(vector_of_[scalar]), Text(own.mask)};
    const std::string& condition = Text(own.operands[0]);
    const Source first = SourceOf(own.operands[1]);
    if (IsZero(own.operands[2]))
      return {first.address, absl::StrCat("(", condition, " && ", first.mask, ")")};
    const Source other = SourceOf(own.operands[2]);
    const auto choose = [&](const std::string& a, const std::string& b) {
      return absl::StrCat("(", condition, " ? ", a, " : ", b, ")");
    };
    return {choose(first.address, other.address), choose(first.mask, other.mask)};
  }

  std::string EmitChosenLoad(Scalar scalar, Scalar first) {
    const auto [address, mask] = SourceOf(scalar);
    const std::string load =
        absl::StrCat("Load<", vector_of_[first].size(), ">(", address, ", ", mask, ")");
    std::string& vector = chosen_loads_[load];
    if (vector.empty()) vector = Define("auto", load);
    return absl::StrCat(vector, "[", LaneOf(first), "]");
  }

  std::string EmitCheckedIndex(const Instruction& check) {
    const bool is_trusted = program_.Is(check.mask, false);
    result_.checks_indices |= !is_trusted;
    const std::string& index = Text(check.operands[0]);
    const std::string mask = check.mask == kAlways ? "true" : Text(check.mask);
    return Define("Index", absl::StrCat("CheckedIndex<Index>(", index, ", ",
                                        sizes_.Size(check.number, "axis"), ", ", mask,
                                        is_trusted ? ", nullptr)" : ", fault)"));
  }

  std::string EmitRowReduce(const Instruction& reduce) {
    const std::string& value = Text(reduce.operands[0]);
    return Define(Name(reduce.dtype),
                  absl::StrFormat("Rows::Reduce<%d>(%s, [](auto a, auto b) { return %s(a, b); })",
                                  reductions_++, value, Info(reduce.op).name));
  }

  // A product with another reader stays rounded. Otherwise x - max(x) could exceed zero.
  bool IsContractible(Scalar scalar) const {
    const Instruction& product = program_[scalar];
    return accuracy_ != Accuracy::kStrict && product.kind == Kind::kCompute &&
           product.op == Op::kMul && IsFloat(product.dtype) && uses_[scalar] == 1 &&
           !AsFastGelu(scalar) && !AsHardGate(program_, scalar);
  }

  bool IsLoneFastExp(Scalar scalar) const {
    const Instruction& own = program_[scalar];
    return own.kind == Kind::kCompute && own.op == Op::kExp && own.dtype == DType::kF32 &&
           uses_[scalar] == 1 && HasFastForm(own.op, needed_[scalar]);
  }

  std::optional<GeluMatch> AsFastGelu(Scalar scalar) const {
    return needed_[scalar] == Accuracy::kRounded ? AsGelu(program_, scalar) : std::nullopt;
  }

  // The sum in a GELU is cheaper than its erf or its tanh alone.
  bool IsGatePlusOne(Scalar scalar) const {
    const Instruction& sum = program_[scalar];
    if (sum.op != Op::kAdd || sum.dtype != DType::kF32 || needed_[scalar] != Accuracy::kRounded)
      return false;
    const Instruction& one = program_[sum.operands[1]];
    const Op gate = program_[sum.operands[0]].op;
    return (gate == Op::kErf || gate == Op::kTanh) && one.kind == Kind::kLiteral &&
           std::bit_cast<double>(one.number) == 1;
  }

  std::string Call(Scalar scalar) {
    const Instruction& call = program_[scalar];
    if (const std::optional<GeluMatch> gelu = AsFastGelu(scalar))
      return absl::StrFormat("FastGelu(%s, %#.9gf)", Text(gelu->x), gelu->scale);
    if (const std::optional<HardGateMatch> gate = AsHardGate(program_, scalar))
      return absl::StrCat("HardGate(", List(std::array{gate->x, gate->ramp}), ")");
    if (IsGatePlusOne(scalar)) {
      const Instruction& gate = program_[call.operands[0]];
      return absl::StrCat("Fast", Info(gate.op).name, "PlusOne(", List(gate.operands), ")");
    }
    if (const std::optional<ByteRounding> rounding = AsByteRounding(program_, scalar)) {
      const std::string x = Define("f32", OperandText(*rounding));
      return absl::StrCat(rounding->function, "(", x, ", ", x, ")[0]");
    }
    // Every float type holds every byte.
    if (call.op == Op::kCast && Widened(call.dtype) == DType::kF32 &&
        IsByte(program_[call.operands[0]].dtype))
      return absl::StrCat("ByteToFloat(", List(call.operands), ")");
    if (call.op == Op::kCast)
      return absl::StrCat("Cast<", call.dtype, ">(", List(call.operands), ")");
    if (call.op == Op::kAdd &&
        IsContractible(call.operands[0]) != IsContractible(call.operands[1])) {
      const int side = IsContractible(call.operands[0]) ? 0 : 1;
      auto operands = program_[call.operands[side]].operands;
      operands.push_back(call.operands[1 - side]);
      return absl::StrCat("MulAdd(", List(operands), ")");
    }
    for (const int side : {1, 0}) {
      if (call.op != Op::kAdd || !IsLoneFastExp(call.operands[side])) continue;
      const std::array operands = {program_[call.operands[side]].operands[0],
                                   call.operands[1 - side]};
      return absl::StrCat("FastExpAdd(", List(operands), ")");
    }
    const bool fast = call.dtype == DType::kF32 && HasFastForm(call.op, needed_[scalar]);
    return absl::StrCat(fast ? "Fast" : "", Info(call.op).name, "(", List(call.operands), ")");
  }

  const ScalarProgram& program_;
  const Region& region_;
  Accuracy accuracy_;
  bool checks_fp16_range_;
  bool loads_first_, returns_stores_, waits_in_program_;
  std::optional<int> early_weights_;  // Until the wait is written.
  SizeArguments& sizes_;
  std::vector<bool> live_;
  std::vector<std::string> texts_;
  std::vector<int> uses_;
  std::vector<Accuracy> needed_;
  std::vector<std::vector<Scalar>> vector_of_;
  std::vector<bool> is_chosen_;  // Of a load that is only one of a choice.
  std::vector<bool> is_quantized_;
  std::map<std::string, std::string> chosen_loads_;
  int definitions_ = 0;
  int reductions_ = 0;
  std::vector<std::string> returned_;
  Statements result_;
};

}  // namespace

Statements WriteStatements(const ScalarProgram& program, const Region& region,
                           const StatementStyle& style, SizeArguments& sizes) {
  return StatementWriter(program, region, style, sizes).Write();
}

}  // namespace opf
