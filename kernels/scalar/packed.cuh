// Weights of a few bits, decoded with no conversion instruction, of which an SM has few.
#pragma once

#include "common/storage.cuh"

// The code becomes the last bits of a float, to which this is then added.
template <int kBits>
inline constexpr f32 kCodeBase = kBits == 4 ? 128 : 32768;

template <int kBits>
inline f32 BasedCode(u32 word, int lane) {
  u32 base = kBits == 4 ? 0x43000000 : 0x47000000;
#ifdef __CUDA_ARCH__
  base *= gridDim.y;  // It is 1. If the assembler knew, it would spend a move on each selector.
#endif
  if constexpr (kBits == 8) return BitCast<f32>(__byte_perm(word, base, 0x7404 + lane * 0x10));
  // From the low bits up, a word has the codes 0, 2, 4, 6, 1, 3, 5 and 7.
  const u32 bytes = (lane / 2 % 2 == 0 ? word : word >> 4) & 0x0f0f0f0f;
  return BitCast<f32>(__byte_perm(bytes, base, 0x7044 + (lane / 4 + lane % 2 * 2) * 0x100));
}

// With `kIsRounded`, it need be no better than a 16-bit number.
template <int kBits, bool kIsRounded>
inline f32 DecodeWeight(u32 word, int lane, f32 scale, f32 zero_point) {
  const f32 based = BasedCode<kBits>(word, lane);
  if constexpr (kIsRounded && kBits == 4)
    return fmaf(based, scale, -(kCodeBase<kBits> + zero_point) * scale);
  return (based - kCodeBase<kBits> - zero_point) * scale;
}
