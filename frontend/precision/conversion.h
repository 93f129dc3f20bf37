// From an fp32 model to a standard one that computes in 16 bits, with the same inputs and outputs.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model/source_model.h"
#include "frontend/precision/measurements.h"

namespace opf {

enum class Fp32Cause {
  kAsked,
  kOperator,  // It has no 16-bit form.
  kOverflow,
  kUnderflow,
  kRounding,    // It magnifies the rounding errors of its operands, or feeds a node that does.
  kStatistics,  // Of a norm.
  kIntegers,    // It computes positions or masks from integers and sizes alone.
  kWidened,     // The model itself casts its operands up from 16 bits.
  kUnreached,   // By any sample.
};
std::string_view Name(Fp32Cause cause);

struct Fp32Node {
  std::string name, op_type;
  Fp32Cause cause;
  std::string reason;
};

struct ConversionSummary {
  DType dtype;
  int converted = 0;  // Nodes.
  std::vector<Fp32Node> kept;
  std::vector<std::string> clamped_masks;
};

struct ConversionRequest {
  DType dtype;
  std::optional<Measurements> measured;  // Without them, only the ranges of constants are known.
  std::function<bool(const std::string& node)> stays_fp32;
};

struct Conversion {
  std::shared_ptr<const SourceModel> model;
  ConversionSummary summary;
};

// A quantized model is refused.
void CheckConvertible(const SourceModel& model);

// No two values have one name, not even in different subgraphs. Measuring and converting need that.
std::shared_ptr<const SourceModel> WithDistinctNames(const SourceModel& model);

Conversion ConvertPrecision(const SourceModel& model, const ConversionRequest& request);

}  // namespace opf
