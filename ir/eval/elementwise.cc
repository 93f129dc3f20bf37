#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "ir/eval/evaluator.h"
#include "ir/eval/primitives.h"
#include "ir/tensor/narrow.h"
#include "support/error.h"

namespace opf {
namespace {

template <class Lane>
using Blocks = std::array<std::vector<Lane>, 3>;

// Each of these leaves its result in the first block.
template <class Lane, class Function>
void Unary(Blocks<Lane>& blocks, Function function) {
  for (Lane& x : blocks[0]) x = static_cast<Lane>(function(x));
}

template <class Lane, class Function>
void Binary(Blocks<Lane>& blocks, Function function) {
  const Lane* second = blocks[1].data();
  for (Lane& x : blocks[0]) x = static_cast<Lane>(function(x, *second++));
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double TanhSoftplus(double x) { return std::tanh(std::log1p(std::exp(x))); }

double GeluTanh(double x) {
  const double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Sigmoid(2 * scale * (x + 0.044715 * x * x * x));
}

double Binade(double x) { return std::exp2(std::logb(x)); }

using RealFunction = double (*)(double);

RealFunction FunctionOf(Op op) {
  switch (op) {
    case Op::kSqrt: return std::sqrt;
    case Op::kExp: return std::exp;
    case Op::kExpm1: return std::expm1;
    case Op::kLog: return std::log;
    case Op::kLog1p: return std::log1p;
    case Op::kSin: return std::sin;
    case Op::kCos: return std::cos;
    case Op::kTan: return std::tan;
    case Op::kAsin: return std::asin;
    case Op::kAcos: return std::acos;
    case Op::kAtan: return std::atan;
    case Op::kSinh: return std::sinh;
    case Op::kCosh: return std::cosh;
    case Op::kTanh: return std::tanh;
    case Op::kAsinh: return std::asinh;
    case Op::kAcosh: return std::acosh;
    case Op::kAtanh: return std::atanh;
    case Op::kErf: return std::erf;
    case Op::kSigmoid: return Sigmoid;
    case Op::kGeluTanh: return GeluTanh;
    case Op::kTanhSoftplus: return TanhSoftplus;
    case Op::kFloor: return std::floor;
    case Op::kCeil: return std::ceil;
    case Op::kRound: return std::nearbyint;
    case Op::kBinade: return Binade;
    case Op::kToE4m3:
      return [](double x) -> double {
        return E4m3().Encode(std::isnan(x) ? x : std::clamp(x, E4m3().lowest(), E4m3().highest()));
      };
    case Op::kFromE4m3:
      return [](double code) { return E4m3().Decode(static_cast<unsigned>(code)); };
    case Op::kAbs: return std::fabs;
    default: throw InternalError(Info(op).name, " has no float form");
  }
}

void ApplyTyped(Op op, Blocks<double>& blocks, int /*bits*/) {
  switch (op) {
    case Op::kDiv: return Binary(blocks, std::divides<>());
    case Op::kPow: return Binary(blocks, [](double a, double b) { return std::pow(a, b); });
    case Op::kFMod: return Binary(blocks, [](double a, double b) { return std::fmod(a, b); });
    case Op::kReciprocal: return Unary(blocks, [](double x) { return 1 / x; });
    case Op::kIsNaN: return Unary(blocks, [](double x) { return std::isnan(x); });
    default: return Unary(blocks, FunctionOf(op));
  }
}

template <class Lane>
Lane Negated(Lane x) {
  return Times(x, static_cast<Lane>(-1));
}

template <class Lane>
Lane Sign(Lane x) {
  if (x == 0 || std::isnan(x)) return x;
  return x > 0 ? 1 : static_cast<Lane>(-1);
}

template <class Lane>
bool IsMinusOne(Lane x) {
  return std::is_signed_v<Lane> && x == static_cast<Lane>(-1);
}

// ONNX leaves a division by zero undefined. Here and in kernels it gives zero.
template <class Lane>
Lane Quotient(Lane a, Lane b) {
  if (b == 0) return 0;
  return IsMinusOne(b) ? Negated(a) : a / b;
}

template <class Lane>
Lane Remainder(Lane a, Lane b) {
  return b == 0 || IsMinusOne(b) ? 0 : a % b;
}

template <class Lane>
Lane Modulo(Lane a, Lane b) {
  const Lane rest = Remainder(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

template <class Lane>
Lane Power(Lane base, Lane exponent) {
  if (std::cmp_less(exponent, 0)) {
    if (IsMinusOne(base)) return exponent % 2 == 0 ? 1 : base;
    return base == 1 ? 1 : 0;
  }
  Lane result = 1;
  for (; exponent != 0; exponent /= 2, base = Times(base, base)) {
    if (exponent % 2 != 0) result = Times(result, base);
  }
  return result;
}

// The first two words of Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as
// 1, 2, 3".
uint64_t Philox(uint64_t counter, uint64_t key) {
  const auto low = [](uint64_t bits) { return static_cast<uint32_t>(bits); };
  std::array<uint32_t, 4> words = {low(counter), low(counter >> 32), 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words = {low(second >> 32) ^ words[1] ^ (low(key) + round * 0x9E3779B9), low(second),
             low(first >> 32) ^ words[3] ^ (low(key >> 32) + round * 0xBB67AE85), low(first)};
  }
  return uint64_t{words[1]} << 32 | words[0];
}

template <class Lane>
void ApplyTyped(Op op, Blocks<Lane>& blocks, int bits) {
  const auto shifts = [bits](Lane count) {
    return std::cmp_greater_equal(count, 0) && std::cmp_less(count, bits);
  };
  switch (op) {
    case Op::kDiv: return Binary(blocks, Quotient<Lane>);
    case Op::kFMod: return Binary(blocks, Remainder<Lane>);
    case Op::kMod: return Binary(blocks, Modulo<Lane>);
    case Op::kPow: return Binary(blocks, Power<Lane>);
    case Op::kAbs: return Unary(blocks, [](Lane x) { return x > 0 ? x : Negated(x); });
    case Op::kNot: return Unary(blocks, std::logical_not<>());
    case Op::kBitwiseNot: return Unary(blocks, std::bit_not<>());
    case Op::kAnd:
    case Op::kBitwiseAnd: return Binary(blocks, std::bit_and<>());
    case Op::kOr:
    case Op::kBitwiseOr: return Binary(blocks, std::bit_or<>());
    case Op::kXor:
    case Op::kBitwiseXor: return Binary(blocks, std::bit_xor<>());
    case Op::kPhilox: return Binary(blocks, Philox);
    case Op::kShiftLeft:
      return Binary(blocks, [&](Lane a, Lane b) { return shifts(b) ? a << b : 0; });
    case Op::kShiftRight:
      return Binary(blocks, [&](Lane a, Lane b) { return shifts(b) ? a >> b : 0; });
    default: throw InternalError(Info(op).name, " has no integer form");
  }
}

template <class Lane>
void Apply(Op op, Blocks<Lane>& blocks, int bits) {
  switch (op) {
    case Op::kAdd: return Binary(blocks, [](Lane a, Lane b) { return Sum(a, b); });
    case Op::kSub: return Binary(blocks, [](Lane a, Lane b) { return Sum(a, Negated(b)); });
    case Op::kMul: return Binary(blocks, [](Lane a, Lane b) { return Times(a, b); });
    case Op::kMax: return Binary(blocks, [](Lane a, Lane b) { return Larger(a, b); });
    case Op::kMin: return Binary(blocks, [](Lane a, Lane b) { return Smaller(a, b); });
    case Op::kNeg: return Unary(blocks, [](Lane x) { return Negated(x); });
    case Op::kRelu: return Unary(blocks, [](Lane x) { return Larger(x, Lane{0}); });
    case Op::kSign: return Unary(blocks, Sign<Lane>);
    case Op::kEqual: return Binary(blocks, std::equal_to<>());
    case Op::kLess: return Binary(blocks, std::less<>());
    case Op::kLessOrEqual: return Binary(blocks, std::less_equal<>());
    case Op::kGreater: return Binary(blocks, std::greater<>());
    case Op::kGreaterOrEqual: return Binary(blocks, std::greater_equal<>());
    case Op::kWhere:
      for (size_t i = 0; i < blocks[0].size(); ++i)
        blocks[0][i] = blocks[blocks[0][i] != 0 ? 1 : 2][i];
      return;
    default: return ApplyTyped(op, blocks, bits);
  }
}

}  // namespace

Tensor EvaluateElementwise(Op op, const std::vector<Tensor>& operands, const Type& type) {
  Tensor result(type.dtype, type.sizes());
  const int64_t count = result.elements();
  std::vector<Tensor> full;
  full.reserve(operands.size());
  for (const Tensor& operand : operands) {
    full.push_back(operand.elements() == 1 ? operand : BroadcastTo(operand, result.sizes()));
  }
  const DType dtype = op == Op::kFromE4m3 ? type.dtype : operands.back().dtype();
  WithLane(dtype, [&]<class Lane>(Lane) {
    Blocks<Lane> blocks;
    for (int64_t first = 0; first < count; first += kLaneBlock) {
      for (size_t i = 0; i < full.size(); ++i) {
        blocks[i].resize(std::min(kLaneBlock, count - first));
        if (full[i].elements() == 1) {
          std::ranges::fill(blocks[i], full[i].At<Lane>(0));
        } else {
          full[i].Read<Lane>(first, blocks[i]);
        }
      }
      Apply(op, blocks, BitWidth(dtype));
      result.Write<Lane>(first, blocks[0]);
    }
  });
  return result;
}

}  // namespace opf
