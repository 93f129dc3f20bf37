#include "diagnostics/reports/engine_reports.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "ir/tensor/narrow.h"
#include "support/json.h"

namespace opf {
namespace {

Json Statistics(const Tensor& tensor) {
  double least = std::numeric_limits<double>::infinity();
  double most = -least;
  double sum = 0;
  int64_t finite = 0;
  std::vector<double> block;
  for (int64_t first = 0; first < tensor.elements(); first += kLaneBlock) {
    block.resize(std::min(kLaneBlock, tensor.elements() - first));
    tensor.Read<double>(first, block);
    for (const double value : block) {
      if (!std::isfinite(value)) continue;
      least = std::min(least, value);
      most = std::max(most, value);
      sum += value;
      ++finite;
    }
  }
  return {{"min", least},
          {"max", most},
          {"mean", sum / static_cast<double>(finite)},
          {"not_finite", tensor.elements() - finite}};
}

}  // namespace

std::string EngineReport(const LoadedEngine& engine) {
  const Gpu* gpu = engine.backend().gpu();
  Json json = {{"device", engine.backend().name()},
               {"ordinal", gpu == nullptr ? Json() : Json(gpu->ordinal())},
               {"kernels", engine.CountKernels()},
               {"loaded_kernels", engine.CountLoadedKernels()},
               {"plans", engine.CountPlans()},
               {"bucket", nullptr}};
  if (const std::optional<std::string> bucket = engine.LastBucket()) json["bucket"] = *bucket;
  if (const auto& differences = engine.differences()) {
    json["plan"] = {{"rebuilt", !differences->empty()},
                    {"reason", absl::StrJoin(*differences, "; ")},
                    {"stored_plans", engine.stored_plans()}};
  }
  return Dump(json);
}

std::string TensorsReport(const std::vector<NamedTensor>& tensors) {
  Json list = Json::array();
  for (const auto& [name, tensor] : tensors) {
    Json& entry = list.emplace_back(
        Json{{"name", name}, {"dtype", Name(tensor.dtype())}, {"shape", tensor.sizes()}});
    const bool has_numbers = IsComputable(tensor.dtype()) || IsNarrow(tensor.dtype());
    if (tensor.data() != nullptr && has_numbers) entry.update(Statistics(tensor));
  }
  return Dump({{"tensors", list}});
}

}  // namespace opf
