// How a product on tiles is best cut along K, and how fp32 is best split. The rates are an H100's.
#pragma once

#include <cstdint>

#include "ir/target/device_description.h"

namespace opf {

enum class ProductForm { k16Bit, kTf32, kHalves, kTf32Parts };

struct ProductProblem {
  int64_t m, n, k;
  bool has_row_kernel_behind = false;  // Which can add the parts.
  bool has_row_kernel_before = false;  // Which can split the input.
};

struct ProductTime {
  int64_t parts = 1;
  double us = 0;
};

// With constant weights. It includes splitting the input, and adding the parts.
ProductTime PredictProduct(const ProductProblem& problem, ProductForm form,
                           const DeviceDescription& device);
// In plain fp32, where the library's kernel suits the shape.
double PredictPlainUs(const ProductProblem& problem, const DeviceDescription& device);

}  // namespace opf
