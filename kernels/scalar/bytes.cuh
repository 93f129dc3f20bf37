// Numbers of 8 bits. An SM has few units for the plain conversions, so these avoid them.
#pragma once

#include "common/storage.cuh"

// The byte becomes the last bits of 2^23.
template <class Byte>
inline f32 ByteToFloat(Byte byte) {
  constexpr u32 kOffset = kIsSame<Byte, i8> ? 128 : 0;
  u32 base = 0x4b000000 + kOffset;
#ifdef __CUDA_ARCH__
  base *= gridDim.y;  // It is 1. In a register, it lets one instruction also mask the byte.
#endif
  return BitCast<f32>(u8(byte) ^ base) - (0x1p23f + kOffset);
}

// Exact below 2^22. Larger numbers stay large, which is all that a quantizer needs.
inline f32 RoundSmall(f32 x) { return x + 0x1.8p23f - 0x1.8p23f; }

// Rounds to even and saturates, and NaN gives 0. On Hopper it is one instruction, ReLU included.
template <class Byte, bool kRelu>
inline Vector<Byte, 2> QuantizePair(f32 low, f32 high) {
  if constexpr (kIsSame<Byte, u8>) {
    // These need no ReLU. The assembler would merge any that it saw into an illegal instruction.
    low += 0.0f;
    high += 0.0f;
  } else if constexpr (kRelu) {
    low = fmaxf(low, 0.0f);
    high = fmaxf(high, 0.0f);
  }
#ifdef __CUDA_ARCH__
  i32 first, second;
  u32 pair;
  asm("cvt.rni.s32.f32 %0, %1;" : "=r"(first) : "f"(low));
  asm("cvt.rni.s32.f32 %0, %1;" : "=r"(second) : "f"(high));
  if constexpr (kIsSame<Byte, i8>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(second), "r"(first));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(second), "r"(first));
  }
  return BitCast<Vector<Byte, 2>>(u16(pair));
#else
  const f32 lowest = kIsSame<Byte, i8> ? -128 : 0;
  const auto one = [&](f32 x) { return x != x ? 0 : fminf(fmaxf(rintf(x), lowest), lowest + 255); };
  return {{Byte(one(low)), Byte(one(high))}};
#endif
}

// float8e4m3fn, with saturation.
inline Vector<u8, 2> ToE4m3Pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return BitCast<Vector<u8, 2>>(pair);
#else
  const auto one = [](f32 x) -> u8 {
    if (x != x) return 0x7f;
    const u32 sign = BitCast<u32>(x) >> 31 << 7;
    const f32 magnitude = fminf(fabsf(x), 448.0f);
    if (magnitude < 0x1p-6f) return sign | u32(rintf(magnitude * 0x1p9f));
    const u32 bits = BitCast<u32>(magnitude);
    return sign | ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  };
  return {{one(low), one(high)}};
#endif
}

inline f32 FromE4m3(u8 code) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16{code}));
  return Widen(f16{u16(halves)});
#else
  const f16 small{u16((code & 0x80) << 8 | (code & 0x7f) << 7)};
  return (code & 0x7f) == 0x7f ? BitCast<f32>(0x7fc00000U) : Widen(small) * 256;
#endif
}
