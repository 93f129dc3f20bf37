// What a server would see of a model at each size: latency, throughput, memory and start-up time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnostics/benchmark/peer.h"

namespace opf {

// One size of a sweep.
struct BenchCase {
  std::vector<std::pair<std::string, int64_t>> dims;
  PlanFile request;
  Options options;  // They fix the sizes of the inputs.
  // Inside a range, it is served by the engine for the typical size, as it would be in production.
  bool is_in_range = false;
};

// Throws for a size that the model, the options or the given inputs rule out.
std::vector<BenchCase> CasesOf(const PlanFile& request, const std::vector<TensorView>& given);

struct BenchResult {
  std::string device;
  int kernels = 0;
  double compile_s = 0, first_run_s = 0;
  std::optional<double> gpu_us;  // By events, from a cold L2, as `compare` and `profile` time it.
  // What the GPU's free memory fell by, with the most contexts and their buffers.
  std::optional<int64_t> peak_device_bytes;
  std::vector<RequestTimes> measurements;
};

// With an engine of its own, which is gone afterwards.
BenchResult MeasureCase(const BenchCase& bench, const std::vector<NamedTensor>& inputs);

}  // namespace opf
