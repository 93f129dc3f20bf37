// One function for each elementwise op, under the op's name.
#pragma once

#include "common/storage.cuh"
#include "scalar/bytes.cuh"

template <class T>
inline constexpr bool kIsSigned = T(-1) < T(0);

// Integers wrap, so their arithmetic is done unsigned.
template <class T>
inline auto Wrapping(T value) {
  if constexpr (kIsFloat<T>) {
    return value;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(value);
  } else {
    return static_cast<u32>(value);
  }
}

// ptxas merges two integer maxima or minima into VIMNMX3, and then drops the negation of an operand
// (pytorch/pytorch#190973). So it must not see one: integers are selected by a mask that is opaque.
template <class T>
inline T Extreme(bool is_first, T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (!kIsFloat<T>) {
    i32 mask = -i32{is_first};
    asm("" : "+r"(mask));
    return static_cast<T>(b ^ ((a ^ b) & i64{mask}));
  }
#endif
  return is_first ? a : b;
}

// clang-format off
template <class T> inline T Add(T a, T b) { return static_cast<T>(Wrapping(a) + Wrapping(b)); }
template <class T> inline T Sub(T a, T b) { return static_cast<T>(Wrapping(a) - Wrapping(b)); }
template <class T> inline T Mul(T a, T b) { return static_cast<T>(Wrapping(a) * Wrapping(b)); }
template <class T> inline T Neg(T x) { return static_cast<T>(-Wrapping(x)); }
template <class T> inline T MulAdd(T a, T b, T c) { return fma(a, b, c); }
template <class T> inline T Reciprocal(T x) { return 1 / x; }
template <class T> inline T Sqrt(T x) { return sqrt(x); }
template <class T> inline T Exp(T x) { return exp(x); }
template <class T> inline T Expm1(T x) { return expm1(x); }
template <class T> inline T Log(T x) { return log(x); }
template <class T> inline T Log1p(T x) { return log1p(x); }
template <class T> inline T Sin(T x) { return sin(x); }
template <class T> inline T Cos(T x) { return cos(x); }
template <class T> inline T Tan(T x) { return tan(x); }
template <class T> inline T Asin(T x) { return asin(x); }
template <class T> inline T Acos(T x) { return acos(x); }
template <class T> inline T Atan(T x) { return atan(x); }
template <class T> inline T Sinh(T x) { return sinh(x); }
template <class T> inline T Cosh(T x) { return cosh(x); }
template <class T> inline T Tanh(T x) { return tanh(x); }
template <class T> inline T Asinh(T x) { return asinh(x); }
template <class T> inline T Acosh(T x) { return acosh(x); }
template <class T> inline T Atanh(T x) { return atanh(x); }
template <class T> inline T Erf(T x) { return erf(x); }
template <class T> inline T Floor(T x) { return floor(x); }
template <class T> inline T Ceil(T x) { return ceil(x); }
template <class T> inline T Round(T x) { return rint(x); }
template <class T> inline T Sign(T x) { return x > 0 ? T(1) : x == 0 || x != x ? x : T(-1); }
template <class T> inline bool IsNaN(T x) { return x != x; }
template <class T> inline bool Equal(T a, T b) { return a == b; }
template <class T> inline bool Less(T a, T b) { return a < b; }
template <class T> inline bool LessOrEqual(T a, T b) { return a <= b; }
template <class T> inline bool Greater(T a, T b) { return a > b; }
template <class T> inline bool GreaterOrEqual(T a, T b) { return a >= b; }
inline bool Not(bool x) { return !x; }
inline bool And(bool a, bool b) { return a && b; }
inline bool Or(bool a, bool b) { return a || b; }
inline bool Xor(bool a, bool b) { return a != b; }
template <class T> inline T BitwiseNot(T x) { return static_cast<T>(~x); }
template <class T> inline T BitwiseAnd(T a, T b) { return a & b; }
template <class T> inline T BitwiseOr(T a, T b) { return a | b; }
template <class T> inline T BitwiseXor(T a, T b) { return a ^ b; }
template <class T> inline T ShiftLeft(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a << b) : T(0); }
template <class T> inline T ShiftRight(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(0); }
template <class T> inline T Where(bool condition, T a, T b) { return condition ? a : b; }

// Max and Min propagate NaN, which fmaxf and fminf do not.
template <class T> inline T Max(T a, T b) { return Extreme(a > b || a != a, a, b); }
template <class T> inline T Min(T a, T b) { return Extreme(a < b || a != a, a, b); }
// clang-format on

#if __CUDA_ARCH__ >= 800
inline f32 Max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
inline f32 Min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T>
inline T Relu(T x) {
  return Max(x, T(0));
}

template <class T>
inline T Abs(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x > 0 ? x : Neg(x);
  }
}

template <class T>
inline T Binade(T x) {
  return x == 0 || !isfinite(x) ? fabs(x) : ldexp(T(1), ilogb(x));
}

// ONNX leaves an integer division by zero undefined. Here and in the evaluator it gives zero.
template <class T>
inline T Div(T a, T b) {
  if constexpr (!kIsFloat<T>) {
    if (b == 0) return 0;
    if (kIsSigned<T> && b == T(-1)) return Neg(a);
  }
  return a / b;
}

template <class T>
inline T FMod(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (kIsSigned<T> && b == T(-1)) ? 0 : a % b;
  }
}

template <class T>
inline T Mod(T a, T b) {
  const T rest = FMod(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? Add(rest, b) : rest;
}

template <class T>
inline T Pow(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return pow(base, exponent);
  } else {
    if (exponent != 0 && !(exponent > 0)) {
      if (base == T(-1)) return exponent % 2 == 0 ? 1 : base;
      return base == 1 ? 1 : 0;
    }
    T result = 1;
    for (; exponent != 0; exponent /= 2, base = Mul(base, base)) {
      if (exponent % 2 != 0) result = Mul(result, base);
    }
    return result;
  }
}

// A 16-bit result is rounded, and held as f32. Floats saturate and NaN gives zero.
template <class To, class From>
inline auto Cast(From value) {
  if constexpr (kIsHalf<To>) {
    return Widen(Narrow<To>(static_cast<f32>(value)));
  } else if constexpr (!kIsFloat<From> || kIsFloat<To> || kIsSame<To, bool>) {
    return static_cast<To>(value);
  } else if constexpr (sizeof(To) < 4) {
    return static_cast<To>(Cast<i32>(value));
  } else {
    constexpr To kLowest = kIsSigned<To> ? To(u64{1} << (8 * sizeof(To) - 1)) : To(0);
    constexpr To kHighest = To(~kLowest);
    if (!(value > static_cast<From>(kLowest))) return value != value ? To(0) : kLowest;
    return value >= static_cast<From>(kHighest) ? kHighest : static_cast<To>(value);
  }
}

// The special function unit's forms. The first three are within two ulps. A kernel uses the others
// that are named Fast only where 16 bits, or tf32's 11, are all that a value has.
#ifdef __CUDA_ARCH__
inline f32 FastReciprocal(f32 x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
inline f32 FastDiv(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
inline f32 FastSqrt(f32 x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
inline f32 Log2(f32 x) { return __log2f(x); }
// These two are one instruction each, since they take subnormal numbers for zero.
inline f32 NormalExp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline f32 NormalReciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
inline f32 FastReciprocal(f32 x) { return 1 / x; }
inline f32 FastDiv(f32 a, f32 b) { return a / b; }
inline f32 FastSqrt(f32 x) { return sqrt(x); }
inline f32 Log2(f32 x) { return log2(x); }
inline f32 NormalExp2(f32 x) { return exp2(x); }
inline f32 NormalReciprocal(f32 x) { return 1 / x; }
#endif

inline constexpr f32 kLog2OfE = 1.44269504f;

// Its square may still be subnormal.
inline f32 RootOfExp(f32 x) { return NormalExp2(x * (kLog2OfE / 2)); }
inline f32 FastExp(f32 x) {
  const f32 root = RootOfExp(x);
  return root * root;
}
inline f32 FastExpAdd(f32 x, f32 addend) {
  const f32 root = RootOfExp(x);
  return fma(root, root, addend);
}

// Within 4e-5 of its value.
inline f32 FastLog(f32 x) {
  const f32 rest = x - 1;
  const f32 near_one = fma(rest * rest, -0.5f, rest);
  const f32 elsewhere = Log2(x) * (1 / kLog2OfE);
  return fabs(rest) < 0.01f ? near_one : elsewhere;
}

inline f32 FastSigmoid(f32 x) { return NormalReciprocal(1 + NormalExp2(x * -kLog2OfE)); }
inline f32 Sigmoid(f32 x) { return FastReciprocal(1 + exp(-x)); }
inline f64 Sigmoid(f64 x) { return 1 / (1 + exp(-x)); }

// Within 3e-7, and within 4e-5 of its value.
inline f32 FastTanh(f32 x) {
  const f32 elsewhere = fma(NormalReciprocal(1 + NormalExp2(x * (2 * kLog2OfE))), -2.0f, 1.0f);
  return fabs(x) < 0.01f ? x : elsewhere;
}

inline f32 FastTanhPlusOne(f32 x) {
  return NormalReciprocal(fma(NormalExp2(x * (-2 * kLog2OfE)), 0.5f, 0.5f));
}

// tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2). From x = 20 it is 1, even in fp64.
inline f32 GateOfExp(f32 e) {
  const f32 n = e * (e + 2);
  return n * NormalReciprocal(n + 2);
}
inline f32 FastTanhSoftplus(f32 x) { return GateOfExp(NormalExp2(Min(x, 20.0f) * kLog2OfE)); }
inline f32 TanhSoftplus(f32 x) { return GateOfExp(exp(Min(x, 20.0f))); }
inline f64 TanhSoftplus(f64 x) { return tanh(log1p(exp(x))); }

// A minimax fit of log2(erfc(t * scale)) / t, for t >= 0. A constant scale folds into it.
inline f32 ErfcSlope(f32 t, f32 scale = 1) {
  const f32 square = scale * scale;
  f32 fit = -0.00299614832f * square * square * scale;
  fit = fma(fit, t, 0.0297974097f * square * square);
  fit = fma(fit, t, -0.148937086f * square * scale);
  fit = fma(fit, t, -0.918376445f * square);
  return fma(fit, t, -1.62790821f * scale);
}

// Within 1e-6.
inline f32 FastErfc(f32 t) { return NormalExp2(ErfcSlope(t) * t); }

// x * (1 + erf(x * scale)) / 2. The limit keeps an infinity from meeting the tail's zero.
inline f32 FastGelu(f32 x, f32 scale) {
  const f32 t = fabs(Min(x, 64.0f));
  return fma(-t, NormalExp2(fma(ErfcSlope(t, scale), t, -1.0f)), Relu(x));
}

// Saturating costs nothing. It makes 0 of NaN, but then x is NaN too.
inline f32 HardGate(f32 x, f32 ramp) {
#ifdef __CUDA_ARCH__
  return x * __saturatef(ramp);
#else
  return x * fminf(fmaxf(ramp, 0), 1);
#endif
}

// Also within 4e-5 of its value. Both sides are computed first, or a choice becomes a branch.
inline f32 FastErf(f32 x) {
  const f32 near_zero = fabs(x) * 1.12837917f;
  const f32 elsewhere = 1 - FastErfc(fabs(x));
  return copysign(fabs(x) < 0.01f ? near_zero : elsewhere, x);
}

inline f32 FastErfPlusOne(f32 x) {
  const f32 tail = FastErfc(fabs(x));
  return x > 0 ? 2 - tail : tail;
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
template <class T>
inline T GeluTanhArgument(T x) {
  constexpr T kScale = 1.5957691216057308;
  return x * fma(x * x, T(kScale * 0.044715), kScale);
}
template <class T>
inline T GeluTanh(T x) {
  return x * Sigmoid(GeluTanhArgument(x));
}
inline f32 FastGeluTanh(f32 x) { return x * FastSigmoid(GeluTanhArgument(x)); }
