// The parts of attention that all its operators share, spelled as the attention kernel takes them.
#pragma once

#include "frontend/lowerings/families.h"

namespace opf {

// Each is [batch, heads, sequence, size].
struct Heads {
  Expr query, key, value;
};

// From [batch, sequence, features], and back.
Expr SplitHeads(Expr x, int64_t heads);
Expr MergeHeads(Expr x);

// [batch, heads, queries, keys] in fp32 or wider, times the `scale` of `op`.
Expr Scores(OnnxOp& op, const Heads& heads);
// Applies the `softcap` of `op`.
Expr CapScores(OnnxOp& op, Expr scores);
Expr AddBias(Expr scores, Expr bias);
// Hides the keys for which `keeps` is false.
Expr Keep(Expr keeps, Expr scores);
// How far each key lies after each query, when `offset` keys precede the first query.
Expr Lead(Expr scores, Expr offset);
Expr WeightedValues(Expr weights, const Heads& heads);

// Rotates the first features of each head. The tables are [batch or 1, sequence, rotated / 2].
Expr Rotate(Expr x, Expr cos, Expr sin, bool interleaved);

}  // namespace opf
