#include "diagnostics/benchmark/benchmark.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/plan_file/plans.h"
#include "runtime/cuda/timing.h"

namespace opf {
namespace {

int64_t FreeDeviceBytes() {
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total), "measuring memory");
  return static_cast<int64_t>(free);
}

BenchCase WithSize(BenchCase bench, const std::string& name, int64_t size) {
  bench.dims.emplace_back(name, size);
  if (bench.options.ranges.contains(name)) {
    bench.is_in_range = true;
  } else {
    bench.request = WithSettings(bench.request, {{"dim", absl::StrCat(name, "=", size)}});
  }
  bench.options.pinned.dims[name] = size;
  return bench;
}

}  // namespace

std::vector<BenchCase> CasesOf(const PlanFile& request, const std::vector<TensorView>& given) {
  const Options options = OptionsOf(request);
  const bool has_sizes = !given.empty() || !options.workload.sweeps.empty();
  std::vector<BenchCase> cases = {
      {.request = request, .options = has_sizes ? options : SizedOptionsOf(request)}};
  for (const auto& [name, sizes] : options.workload.sweeps) {
    for (const BenchCase& bench : std::exchange(cases, {})) {
      for (const int64_t size : sizes) cases.push_back(WithSize(bench, name, size));
    }
  }
  const SourceModel& model = *request.model;
  for (const BenchCase& bench : cases)
    BindInputTypes(model,
                   BindInputs(model, bench.options, MatchPorts(model.inputs(), given, "input")));
  return cases;
}

BenchResult MeasureCase(const BenchCase& bench, const std::vector<NamedTensor>& inputs) {
  const Workload& workload = bench.options.workload;
  const std::optional<int> gpu = ChooseDevice(bench.options).gpu;
  const BenchClock::time_point start = BenchClock::now();
  std::optional<DeviceScope> scope;
  if (gpu) scope.emplace(*gpu);
  const int64_t free_before = gpu ? FreeDeviceBytes() : 0;
  std::shared_ptr<Engine> first = std::make_shared<LoadedEngine>(
      bench.request, bench.is_in_range ? std::vector<TensorView>() : ViewsOf(inputs));
  const Engine* engine = first.get();
  BenchResult result{.device = engine->backend().name(), .compile_s = SecondsSince(start)};
  std::vector<std::unique_ptr<Client>> clients;
  clients.push_back(std::make_unique<Client>(std::move(first), inputs));
  result.first_run_s = SecondsSince(start) - result.compile_s;
  result.kernels = engine->CountKernels();

  using Modes = std::vector<std::optional<bool>>;
  for (const int64_t count : workload.contexts) {
    while (std::ssize(clients) < count)
      clients.push_back(
          std::make_unique<Client>(std::make_shared<Engine>(Engine::ContextOf{*engine}), inputs));
    for (const std::optional<bool> copies : gpu ? Modes{false, true} : Modes(1)) {
      result.measurements.push_back(
          MeasureClients(std::span(clients).first(count), copies, workload));
      if (gpu)
        result.peak_device_bytes =
            std::max(result.peak_device_bytes.value_or(0), free_before - FreeDeviceBytes());
    }
  }
  if (!gpu) return result;
  Client& client = *clients.front();
  client.Request(/*copies=*/false);
  result.gpu_us =
      Stopwatch(client.stream()).MedianUs({[&] { client.Enqueue(/*copies=*/false); }})[0];
  return result;
}

}  // namespace opf
