// TMA and the epilogue move 128 bytes of a row at once, which few 8-bit channels do not fill. So
// neighbouring pixels count as the channels of one. No image moves for that: the filters grow, with
// zeros wherever an output pixel does not read an input pixel.
#pragma once

#include "ir/graph/builder.h"
#include "ir/graph/convolution.h"

namespace opf {

// Along the width of a convolution over two axes.
struct PixelFolding {
  int64_t inputs = 1, outputs = 1;  // The pixels that become one.

  // It folds nothing where that would gain nothing.
  static PixelFolding For(const ConvShape& conv);

  ConvShape Apply(const ConvShape& conv) const;
  Expr Filters(Expr filters, const ConvShape& conv) const;
};

}  // namespace opf
