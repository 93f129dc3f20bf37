// Attention in many spellings, and the products in front of it.
#pragma once

#include <string>
#include <vector>

#include "harness/oracle.h"

namespace opf {

struct AttentionForm {
  enum class Mask {
    kNone,
    kCausal,      // From positions, with the last query at the last key.
    kWindow,      // The 40 keys up to that one.
    kPadding,     // Each sample has a length, which may be 0.
    kLowest,      // The same, by adding the lowest fp32 number.
    kRandom,      // Of truth values.
    kBias,        // For each head.
    kCapped,      // Causal, after a tanh.
    kFp16Lowest,  // Causal, by adding the lowest fp16 number.
  };

  std::string dtype = "f16";
  int batch = 2, heads = 2, queries = 5, keys = 7, depth = 16, width = depth;
  int group = 1;  // The heads that share their keys and values.
  Mask mask = Mask::kNone;
  bool is_guarded = false;
  // What the last key holds, which a causal mask hides from all queries but the last.
  enum class LastKey { kOrdinary, kHugeScore, kNaNKey, kNaNValue };
  LastKey last_key = LastKey::kOrdinary;
  // Tiny ones are about 1e-37, and the result is enlarged again.
  enum class Values { kOrdinary, kSomeInfinite, kTiny };
  Values values = Values::kOrdinary;
  // Queries are multiplied by this, and keys by its reciprocal.
  double imbalance = 1;
  // Heads are split from [batch, sequence, features], and merged again.
  bool splits_heads = true;
  PassOptions options;

  Case ToCase() const;
};

// Each is one attention kernel, and at most a few others.
std::vector<Case> AttentionCases(bool large);
// The same for heads of over 256 elements, which only Hopper fuses.
std::vector<Case> LargeHeadCases();

// Three products of one input, of which two are rotated.
Case RotaryMatMuls(const std::string& dtype, int rows, int size, bool is_interleaved);
std::vector<Case> JoinedMatMuls(bool large);

}  // namespace opf
