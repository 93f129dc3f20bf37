#include "diagnostics/profile.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "diagnostics/compile_log.h"
#include "engine/program.h"
#include "engine/tuning/tuner.h"
#include "ir/eval/evaluator.h"
#include "runtime/cuda/timing.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

// A program keeps its executable to itself. A second one shares its weights, kernels and tuning.
void MeasureOnGpu(const std::vector<TensorView>& inputs, bool tune, Gpu& gpu, Profile& profile) {
  Executable executable(profile.plan, gpu);
  std::vector<DeviceMemory> memory;
  PortBuffers ports;
  for (const TensorView& input : inputs) {
    const int64_t bytes = input.is_given() ? input.type().bytes() : 0;
    ports.inputs.push_back(memory.emplace_back(Allocate(bytes, "an input")).get());
    Copy(ports.inputs.back(), input.data, bytes, gpu.stream());
  }
  for (const Type& type : profile.plan.output_types)
    ports.outputs.push_back(memory.emplace_back(Allocate(type.bytes(), "an output")).get());
  if (tune)
    Tune(executable, ports, gpu,
         {.shows_progress = gpu.shows_progress(), .times_whole_runs = true});

  Stopwatch stopwatch(gpu.stream());
  const auto run = [&] { executable.Enqueue(ports, gpu.stream()); };
  run();
  profile.run_us = stopwatch.MedianUs({run})[0];
  profile.times =
      WithoutMarks(stopwatch.MedianPartsUs({executable.LaunchTimer(ports)})[0], profile.run_us);
  // Outside a graph, Nsight shows each launch inside its range.
  executable.Tune(ports, [](const Launch&, const Arguments&) { return nullptr; });
}

void ListFusions(const Graph& graph, std::vector<const Node*>& fusions) {
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kFusion || node.role == Role::kRecurrence) fusions.push_back(&node);
    if (node.op == Op::kLoop) ListFusions(*node.loop().body, fusions);
  }
}

void MeasureOnCpu(const Graph& fused, const std::vector<TensorView>& inputs, Profile& profile) {
  using Clock = std::chrono::steady_clock;
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const TensorView& input : inputs)
    tensors.push_back(input.is_given() ? input.AsTensor() : Tensor());
  struct Total {
    double us = 0, runs = 0;
  };
  absl::flat_hash_map<const Node*, Total> totals;
  Clock::time_point last = Clock::now();
  Evaluate(fused, tensors,
           [&](const Node& node, const auto& /*operands*/, const auto& /*results*/) {
             const Clock::time_point start = std::exchange(last, Clock::now());
             const double us = std::chrono::duration<double, std::micro>(last - start).count();
             totals[&node] = {totals[&node].us + us, totals[&node].runs + 1};
           });
  std::vector<const Node*> fusions;
  ListFusions(fused, fusions);
  for (const Launch* launch : profile.plan.launches()) {
    // The evaluator shares a tensor where a plan copies it.
    const Total total = launch->fusion ? totals[fusions[*launch->fusion]] : Total();
    const double us = total.us / std::max(total.runs, 1.0);
    profile.times.push_back({us, us});
    profile.run_us += total.us;
  }
}

}  // namespace

Profile MeasureProfile(const SourceModel& model, const Options& options,
                       const std::vector<TensorView>& given,
                       const std::shared_ptr<ArtifactStore>& artifacts) {
  const Backend backend(options, artifacts);
  const auto scope = backend.Enter();
  Gpu* gpu = backend.gpu();
  const std::vector<NamedTensor> sample = CompleteInputs(model, options, given);
  const std::vector<TensorView> inputs = MatchPorts(model.inputs(), ViewsOf(sample), "input");
  CompileLog log;
  Program program(ImportFor(model, options, ViewsOf(sample)), log.Watching(options), backend);
  if (options.tune) program.Tune(inputs);
  // It warms the device up, and finds bad indices and overflows.
  program.Run(inputs, gpu != nullptr ? gpu->stream() : nullptr);
  if (log.has_widened) {
    throw InvalidInput(
        "a value overflows fp16, so a run is repeated in tf32 and no one plan has its time; ",
        SpellCommand("compare"), " with ", SpellOption("precision", "fp16"),
        " names the value and the option that fixes it");
  }
  Profile profile{backend.name(), gpu != nullptr, backend.target(), program.plan(), log.remarks};
  if (gpu != nullptr) {
    MeasureOnGpu(inputs, options.tune, *gpu, profile);
  } else {
    MeasureOnCpu(log.graph, inputs, profile);
  }
  return profile;
}

std::vector<LaunchTime> WithoutMarks(const std::vector<double>& intervals_us, double run_us) {
  // Even a launch that hides behind another is not free.
  constexpr double kLeastUs = 0.5;
  const double excess_us = std::reduce(intervals_us.begin(), intervals_us.end()) - run_us;
  std::vector<LaunchTime> times;
  for (const double us : intervals_us) {
    const double mark_us = std::max(excess_us, 0.0) / static_cast<double>(intervals_us.size());
    times.push_back({std::max(us - mark_us, std::min(us, kLeastUs)), us});
  }
  return times;
}

Roofline AgainstCeilings(const Cost& cost, const LaunchTime& time,
                         const DeviceDescription& device) {
  using enum Roofline::Bound;
  const auto moving_us = [&](int64_t bytes) {
    return static_cast<double>(bytes) / device.bytes_per_us;
  };
  const double memory_us = moving_us(cost.bytes);
  Roofline roofline{.roofline_us = std::max(memory_us, cost.least_arithmetic_us)};
  if (std::max(memory_us, cost.arithmetic_us) >= device.rates().launch_us)
    roofline.bound = memory_us >= cost.arithmetic_us ? kMemory : kArithmetic;
  // L2 may hold its operands when it starts, and its results when it ends.
  roofline.beats_datasheet =
      time.between_marks_us <
      std::max(moving_us(cost.bytes - 2 * device.cache_bytes), cost.least_arithmetic_us);
  return roofline;
}

std::string_view Name(Roofline::Bound bound) {
  if (bound == Roofline::Bound::kMemory) return "memory";
  return bound == Roofline::Bound::kArithmetic ? "arithmetic" : "latency";
}

}  // namespace opf
