// Which nodes compute in 16 bits, and why the others do not.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "frontend/precision/conversion.h"
#include "frontend/precision/dataflow.h"

namespace opf {

// Half of the type's range is left for inputs beyond the samples.
inline double MagnitudeLimit(DType half) { return half == DType::kF16 ? 0x1p15 : 0x1p126; }

// Low enough for the attention kernel to take it as hiding a key, and not to read it for each
// score. In fp16, its sum with a score above -496 is finite.
inline double LowestMask(DType half) { return half == DType::kF16 ? -65024 : -0x1p126; }

struct PrecisionPlan {
  // For each node that is converted, which of its inputs are. All its fp32 outputs are.
  absl::flat_hash_map<const pb::NodeProto*, std::vector<bool>> converted;
  std::vector<Fp32Node> kept;
};

PrecisionPlan PlanPrecision(const Dataflow& dataflow, const ConversionRequest& request);

}  // namespace opf
