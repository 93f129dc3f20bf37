#include "engine/runners/gpu_runner.h"

#include <algorithm>

#include "engine/runners/fp16_overflow.h"
#include "engine/tuning/made_up_inputs.h"
#include "engine/tuning/tuner.h"
#include "runtime/cuda/capture.h"
#include "runtime/rematerialize.h"
#include "support/error.h"

namespace opf {
namespace {

Recompile Recompiler(const Graph& graph, const Options& options, const DeviceDescription& device,
                     const CompileMemory& memory) {
  if (!options.tune || !options.passes.fuse ||
      options.passes.matmul_backend != MatMulBackend::kAuto)
    return {};
  return [source = std::make_shared<Graph>(graph.Copy()), options, memory,
          device](const std::set<int>& overruled) {
    Options other = options;
    other.passes.overruled = overruled;
    return Compile(source->Copy(), other, device, memory).plan;
  };
}

bool IsOnHost(const TensorView& view) { return view.is_given() && !view.on_device; }

void RefuseToCaptureTheHost(const Plan& plan, bool uses_host, cudaStream_t stream) {
  if (uses_host) RefuseCapture(stream, "an input or an output is in host memory");
  for (const Step& step : plan.steps) {
    if (const auto* edge = std::get_if<LoopEdge>(&step); edge != nullptr && edge->condition)
      RefuseCapture(stream, absl::StrCat("data decides when ", Describe(edge->origins), " ends"));
  }
}

}  // namespace

GpuRunner::Planned GpuRunner::PlanFor(Graph graph, const Options& options, const Gpu& gpu,
                                      const CompileMemory& memory) {
  Planned planned{.narrows_to_fp16 = NarrowsToFp16(graph, options),
                  .recompile = Recompiler(graph, options, gpu.description(), memory)};
  planned.plan = Compile(std::move(graph), options, gpu.description(), memory).plan;
  // Small weights were rounded by the compiler.
  if (planned.narrows_to_fp16 &&
      std::ranges::any_of(planned.plan.buffers, HasFp16Infinity, &Buffer::constant))
    throw Fp16Overflow();
  return planned;
}

GpuRunner::GpuRunner(Graph graph, const Options& options, Gpu& gpu, const CompileMemory& memory,
                     const PlanSharing& sharing)
    : GpuRunner(PlanFor(std::move(graph), options, gpu, memory), options, gpu, sharing) {}

GpuRunner::GpuRunner(Plan plan, const Options& options, Gpu& gpu, const PlanSharing& sharing)
    : GpuRunner(Planned{.plan = std::move(plan), .narrows_to_fp16 = false}, options, gpu, sharing) {
}

GpuRunner::GpuRunner(Planned planned, const Options& options, Gpu& gpu, const PlanSharing& sharing)
    : gpu_(&gpu),
      waits_for_checks_(!options.async || planned.narrows_to_fp16),
      recompile_(std::move(planned.recompile)),
      staging_(sharing.staging) {
  if (sharing.is_one_of_many) planned.plan = RematerializeExpansions(std::move(planned.plan));
  const auto lock = gpu.LockForLoading();
  executable_.emplace(std::move(planned.plan), gpu);
}

std::optional<PortBuffers> GpuRunner::Run(const std::vector<TensorView>& inputs,
                                          const std::vector<TensorView>& outputs,
                                          const KeptInputs& kept, cudaStream_t stream,
                                          absl::FunctionRef<void()> before_waiting) {
  const bool uses_host =
      std::ranges::any_of(inputs, IsOnHost) || std::ranges::any_of(outputs, IsOnHost);
  const bool is_captured = IsCaptured(stream);
  if (is_captured) RefuseToCaptureTheHost(plan(), uses_host, stream);
  PortBuffers ports = staging_->CopyIn(plan(), inputs, outputs, gpu_->memory(), stream, kept);
  executable_->Enqueue(ports, stream);
  const bool is_in_place = !uses_host &&
                           std::ranges::equal(ports.inputs, inputs, {}, {}, &TensorView::data) &&
                           std::ranges::equal(ports.outputs, outputs, {}, {}, &TensorView::data);
  if (is_in_place) before_waiting();
  if (!is_captured) executable_->CheckIndices(stream, uses_host || waits_for_checks_);
  if (is_in_place) return ports;
  StagingBuffers::CopyOut(ports, outputs, stream);
  if (uses_host) Synchronize(stream);
  return std::nullopt;
}

void GpuRunner::RunInPlace(const PortBuffers& ports, cudaStream_t stream) {
  executable_->Enqueue(ports, stream);
  executable_->CheckIndices(stream, waits_for_checks_);
}

void GpuRunner::Tune(const std::vector<TensorView>& inputs) {
  // It uses their arena and staging buffers, on another stream.
  gpu_->memory().WaitForRuns();
  const PortBuffers ports = staging_->CopyIn(plan(), inputs, {}, gpu_->memory(), gpu_->stream());
  const auto lock = gpu_->LockForLoading();
  if (recompile_) RaceMatMuls(executable_, std::exchange(recompile_, {}), ports, *gpu_);
  opf::Tune(*executable_, ports, *gpu_,
            {.shows_progress = gpu_->shows_progress(), .times_whole_runs = true});
}

void GpuRunner::TuneOnMadeUpInputs(const Ints& sizes) {
  const auto lock = gpu_->LockForLoading();
  if (TakeStoredChoices(*executable_, *gpu_)) return;
  std::vector<NamedTensor> inputs;
  for (const Type& type : plan().input_types) inputs.push_back({"", MadeUpInput(type)});
  if (!sizes.empty()) inputs.back().tensor = Tensor::Vector(sizes);
  gpu_->memory().WaitForRuns();
  // Its runs may never need any, so they are not kept.
  StagingBuffers staging;
  opf::Tune(*executable_,
            staging.CopyIn(plan(), ViewsOf(inputs), {}, gpu_->memory(), gpu_->stream()), *gpu_, {});
}

}  // namespace opf
