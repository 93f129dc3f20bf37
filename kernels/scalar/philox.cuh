// The counter-based generator behind the random operators.
#pragma once

#include "common/storage.cuh"

// The first two words of Philox4x32-10.
template <class T>
inline T Philox(T counter, T key) {
  u32 a = counter, b = u64(counter) >> 32, c = 0, d = 0;
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64{0xD2511F53} * a;
    const u64 second = u64{0xCD9E8D57} * c;
    a = u32(second >> 32) ^ b ^ (u32(key) + round * 0x9E3779B9);
    c = u32(first >> 32) ^ d ^ (u32(u64(key) >> 32) + round * 0xBB67AE85);
    b = second;
    d = first;
  }
  return static_cast<T>(u64{b} << 32 | a);
}
