// Element types, and vector loads and stores. NVRTC has no standard headers, so this uses none.
// Outside __CUDA_ARCH__ it is plain C++, which lets tests run generated code on the CPU.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// These two are only stored. Arithmetic on them is done in f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;
template <class T>
inline constexpr bool kIsHalf = kIsSame<T, f16> || kIsSame<T, bf16>;
template <class T>
inline constexpr bool kIsFloat = kIsSame<T, f32> || kIsSame<T, f64>;

template <class To, class From>
inline To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
inline T Widen(T value) {
  return value;
}

inline f32 Widen(bf16 value) { return BitCast<f32>(u32{value.bits} << 16); }

inline f32 Widen(f16 value) {
#ifdef __CUDA_ARCH__
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return BitCast<_Float16>(value.bits);
#endif
}

template <class Half>
inline Half Narrow(f32 value) {
  Half narrow;
#ifdef __CUDA_ARCH__
  if constexpr (kIsSame<Half, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
  }
#else
  if constexpr (kIsSame<Half, f16>) return BitCast<Half>(static_cast<_Float16>(value));
#endif
  const u32 bits = BitCast<u32>(value);
  narrow.bits = value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow;
}

template <class Half>
inline u32 NarrowPair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (kIsSame<Half, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return Narrow<Half>(low).bits | u32{Narrow<Half>(high).bits} << 16;
#endif
}

inline f32 RoundToTf32(f32 value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  bits = (BitCast<u32>(value) + (isfinite(value) ? 0x1000 : 0)) & ~0x1fff;
#endif
  return BitCast<f32>(bits);
}

inline f32 TruncateToTf32(f32 value) { return BitCast<f32>(BitCast<u32>(value) & ~0x1fff); }

// The type that moves this many bytes in one instruction.
template <int kBytes>
struct Word;
template <>
struct Word<1> {
  using Type = u8;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<8> {
  using Type = uint2;
};
template <>
struct Word<16> {
  using Type = uint4;
};

template <class T, int kLanes>
struct Vector {
  T lanes[kLanes];

  auto operator[](int lane) const {
    if constexpr (kIsSame<T, bool>) {
      return BitCast<u8>(lanes[lane]) != 0;
    } else {
      return Widen(lanes[lane]);
    }
  }
};

// `from` is aligned to the whole vector. Where `mask` fails, it is not read.
template <int kLanes, class T>
inline Vector<T, kLanes> Load(const T* from, bool mask = true) {
  using Bits = typename Word<sizeof(T) * kLanes>::Type;
  return BitCast<Vector<T, kLanes>>(mask ? *reinterpret_cast<const Bits*>(from) : Bits{});
}

// The assembler would move a plain load down to its use.
template <int kLanes, class T>
inline Vector<T, kLanes> LoadNow(const T* from, bool mask = true) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) * kLanes == 16) {
    uint4 bits = {};
    if (mask) {
      asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                   : "l"(from));
    }
    return BitCast<Vector<T, kLanes>>(bits);
  }
#endif
  return Load<kLanes>(from, mask);
}

// The same through L1, as many blocks may read it.
template <int kLanes, class T>
inline Vector<T, kLanes> LoadCachedNow(const T* from, bool mask = true) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) * kLanes == 16) {
    uint4 bits = {};
    if (mask) {
      asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                   : "l"(from));
    }
    return BitCast<Vector<T, kLanes>>(bits);
  } else if constexpr (sizeof(T) * kLanes == 8) {
    u64 bits = 0;
    if (mask) asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(bits) : "l"(from));
    return BitCast<Vector<T, kLanes>>(bits);
  } else if constexpr (sizeof(T) * kLanes == 4) {
    u32 bits = 0;
    if (mask) asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(bits) : "l"(from));
    return BitCast<Vector<T, kLanes>>(bits);
  }
#endif
  return Load<kLanes>(from, mask);
}

template <class T, class... Values>
inline void Store(T* to, Values... values) {
  constexpr int kLanes = sizeof...(Values);
  using Bits = typename Word<sizeof(T) * kLanes>::Type;
  if constexpr (!kIsHalf<T>) {
    *reinterpret_cast<Bits*>(to) = BitCast<Bits>(Vector<T, kLanes>{{values...}});
  } else if constexpr (kLanes == 1) {
    *to = Narrow<T>(values...);
  } else {
    const f32 wide[] = {values...};
    Vector<u32, kLanes / 2> pairs;
    for (int i = 0; i < kLanes / 2; ++i)
      pairs.lanes[i] = NarrowPair<T>(wide[2 * i], wide[2 * i + 1]);
    *reinterpret_cast<Bits*>(to) = BitCast<Bits>(pairs);
  }
}

// Behind an `if`, the compiler would compute the values there too, one store's at a time.
template <class T, class... Values>
inline void StoreIf(bool mask, T* to, Values... values) {
#ifdef __CUDA_ARCH__
  const auto keep = [](auto& value) {
    if constexpr (kIsSame<decltype(+value), f32>) asm volatile("" : "+f"(value));
  };
  (keep(values), ...);
#endif
  if (mask) Store(to, values...);
}

// An index into an axis of `extent`, counted from the end if negative. One that is out of range
// sets the fault flag and reads element 0: a trap would cost the process its GPU.
template <class Index>
inline Index CheckedIndex(i64 index, i64 extent, bool mask, i64* fault) {
  if (index >= -extent && index < extent)
    return static_cast<Index>(index < 0 ? index + extent : index);
  if (mask) *fault = extent;
  return 0;
}

// Sets the fault flag to -1 if fp16 would make a finite value infinite.
template <class... Values>
inline void CheckFp16Range(i64* fault, Values... values) {
  f32 largest = 0;
  ((largest = fmaxf(largest, fabsf(values))), ...);
  if (largest >= 65520 && ((fabsf(values) >= 65520 && isfinite(values)) || ...)) *fault = -1;
}
