// The primitives that move elements, on padded operands. `shape` is the result's, simplified.
#pragma once

#include "passes/padding/padded_value.h"

namespace opf {

Padded PadIota(PaddingBuilder& builder, const Shape& shape);
Padded PadTranspose(PaddingBuilder& builder, const Node& node, const Padded& x);
Padded PadExpand(PaddingBuilder& builder, const Padded& x, const Shape& shape);
Padded PadSlice(PaddingBuilder& builder, const Node& node, Padded x, const Shape& shape);
Padded PadWindow(PaddingBuilder& builder, const Node& node, Padded x, const Shape& shape);
Padded PadPad(PaddingBuilder& builder, const Node& node, Padded x, Expr fill, const Shape& shape);
// `grown`, if not null, is the first part with the result's capacity and zero padding.
Padded PadConcat(PaddingBuilder& builder, const Node& node, std::vector<Padded> parts,
                 const Shape& shape, Value* grown);
Padded PadTake(PaddingBuilder& builder, const Node& node, std::vector<Padded> operands,
               const Shape& shape);

// The layouts of a result of `shape` to which the operands broadcast, less the last `unshared` axes
// of both.
std::vector<AxisLayout> AlignBroadcast(PaddingBuilder& builder, std::span<Padded> operands,
                                       const Shape& shape, int unshared = 0);
Shape Capacities(const PaddingBuilder& builder, const Shape& shape);

}  // namespace opf
