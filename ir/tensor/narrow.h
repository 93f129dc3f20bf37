// The narrow types: floats of 8 or 4 bits, and integers of 4 or 2. Tensors store them, packed from
// the low bits of a byte up, but no primitive computes in them.
#pragma once

#include <cstdint>

#include "ir/tensor/dtype.h"

namespace opf {

struct NarrowFormat {
  enum class Kind {
    kUnsigned,
    kSigned,
    kFinite,        // Every code is a number.
    kWithNaN,       // The largest magnitude is NaN.
    kUnsignedZero,  // Negative zero is NaN.
    kIeee,          // The largest exponent holds infinity and NaN.
    kPowerOfTwo,    // No sign and no zero. The largest code is NaN.
  };

  Kind kind;
  int bits;
  int mantissa_bits = 0;
  int bias = 0;

  bool is_float() const { return kind != Kind::kUnsigned && kind != Kind::kSigned; }
  // A computable type that holds every value.
  DType wide_type() const;
  // These three are finite.
  double lowest() const;
  double highest() const;
  double smallest_normal() const;

  double Decode(unsigned code) const;
  // The code of the nearest value.
  unsigned Encode(double value) const;
};

// Null for any other type.
const NarrowFormat* NarrowFormatOf(DType type);
// Of float8e4m3fn, which tensor cores multiply.
inline const NarrowFormat& E4m3() { return *NarrowFormatOf(DType::kF8E4M3); }
inline bool IsNarrow(DType type) { return NarrowFormatOf(type) != nullptr; }

}  // namespace opf
