// Runtimes find a quantized layer by the quantizers around it. So `optimize` keeps each of them,
// even one on constants, and one that repeats another.
#pragma once

#include <string_view>

namespace opf {

inline bool IsQuantizer(std::string_view op_type) {
  return op_type == "QuantizeLinear" || op_type == "DequantizeLinear" ||
         op_type == "DynamicQuantizeLinear";
}

}  // namespace opf
