// Division by a size that is an argument, by Granlund and Montgomery's multiplication.
#pragma once

#include "common/storage.cuh"

inline u32 Quotient(u32 dividend, i64 /*divisor*/, i64 reciprocal) {
  return ((u64{dividend} * u32(reciprocal) >> 32) + dividend) >> u32(reciprocal >> 32);
}

inline u64 Quotient(u64 dividend, i64 divisor, i64 /*reciprocal*/) { return dividend / divisor; }

template <class Unsigned>
inline Unsigned Remainder(Unsigned dividend, i64 divisor, i64 reciprocal) {
  return dividend - Quotient(dividend, divisor, reciprocal) * Unsigned(divisor);
}
