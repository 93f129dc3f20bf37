#include "engine/program.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/tuning/tuner.h"
#include "ir/eval/evaluator.h"
#include "support/error.h"

namespace opf {
namespace {

int64_t BytesOf(const TensorView& view) { return ByteSize(view.dtype, view.sizes); }

// Kernels' guards ask for aligned buffers.
bool IsUsableInPlace(const TensorView& view) {
  return view.on_device && std::bit_cast<intptr_t>(view.data) % kBufferAlignment == 0;
}

bool Overlap(const TensorView& a, const TensorView& b) {
  const auto start_a = std::bit_cast<intptr_t>(a.data);
  const auto start_b = std::bit_cast<intptr_t>(b.data);
  return start_a < start_b + BytesOf(b) && start_b < start_a + BytesOf(a);
}

// The CPU gains nothing by splitting fp32.
Options ForBackend(Options options, const Backend& backend) {
  if (backend.gpu() == nullptr && options.passes.products == Products::kAuto)
    options.passes.products = Products::kLibrary;
  return options;
}

Recompile Recompiler(const Graph& graph, const Options& options, const Backend& backend,
                     const CompileMemory& memory) {
  if (backend.gpu() == nullptr || !options.tune || !options.passes.fuse ||
      options.passes.products != Products::kAuto)
    return {};
  return [source = std::make_shared<Graph>(graph.Copy()), options, memory,
          device = backend.target()](const std::set<int>& overruled) {
    Options other = options;
    other.passes.overruled = overruled;
    return Compile(source->Copy(), other, device, memory).plan;
  };
}

std::function<std::unique_ptr<Program>()> Widener(const Graph& graph, Options options,
                                                  const Backend& backend) {
  if (!NarrowsToFp16(graph, options)) return {};
  options.passes.precision = Precision::kTf32;
  options.tune = options.async = false;
  return [source = std::make_shared<Graph>(graph.Copy()), options, &backend] {
    return std::make_unique<Program>(source->Copy(), options, backend);
  };
}

// The CPU finds an overflow by looking at every fp16 value in memory.
void AddFp16Outputs(Graph& graph) {
  for (const Node& node : graph.nodes()) {
    for (Value* result : node.result_values()) {
      if (node.op != Op::kInput && result->dtype() == DType::kF16) graph.AddOutput(result);
    }
  }
}

bool HasInfinity(const Tensor& tensor) {
  return tensor.dtype() == DType::kF16 &&
         std::ranges::any_of(tensor.ToVector<double>(), [](double x) { return std::isinf(x); });
}

void* Staging(DeviceMemory& memory, const Type& type) {
  if (!memory) memory = Allocate(type.bytes(), absl::StrCat("an input or output ", type));
  return memory.get();
}

}  // namespace

Program::Program(Graph graph, const Options& options, const Backend& backend,
                 const CompileMemory& memory)
    : widen_(Widener(graph, options, backend)),
      recompile_(Recompiler(graph, options, backend, memory)),
      compiled_(Compile(std::move(graph), ForBackend(options, backend), backend.target(), memory)),
      gpu_(backend.gpu()),
      async_(options.async && !widen_),
      staged_inputs_(compiled_.plan.input_types.size()),
      staged_outputs_(compiled_.plan.output_types.size()) {
  if (gpu_ == nullptr) {
    if (widen_) AddFp16Outputs(compiled_.graph);
    return;
  }
  try {
    // Small weights were rounded by the compiler.
    if (widen_ && std::ranges::any_of(compiled_.plan.buffers, HasInfinity, &Buffer::constant))
      throw Fp16Overflow();
    Load(std::move(compiled_.plan));
  } catch (const Fp16Overflow&) {
    // A weight does not fit, whatever the inputs are.
    executable_.emplace(std::move(widen_()->executable_.value()));
    recompile_ = {};
  }
}

Program::Program(Plan plan, const Options& options, const Backend& backend)
    : gpu_(backend.gpu()),
      async_(options.async),
      staged_inputs_(plan.input_types.size()),
      staged_outputs_(plan.output_types.size()) {
  Load(std::move(plan));
}

void Program::Load(Plan plan) {
  const auto lock = gpu_->LockForLoading();
  executable_.emplace(std::move(plan), *gpu_);
}

void Program::RunOnCpu(const std::vector<TensorView>& inputs,
                       const std::vector<TensorView>& outputs) const {
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const TensorView& input : inputs)
    tensors.push_back(input.is_given() ? input.AsTensor() : Tensor());
  const std::vector<Tensor> results = Evaluate(compiled_.graph, tensors);
  if (std::ranges::any_of(std::span(results).subspan(outputs.size()), HasInfinity))
    throw Fp16Overflow();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].on_device)
      throw InvalidInput("output ", Quoted(outputs[i].name),
                         " is in GPU memory, and the device is the CPU");
    std::copy_n(results[i].data(), results[i].bytes(), static_cast<std::byte*>(outputs[i].data));
  }
}

PortBuffers Program::Stage(const std::vector<TensorView>& inputs,
                           const std::vector<TensorView>& outputs, cudaStream_t stream) {
  PortBuffers ports;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool in_place = !inputs[i].is_given() || IsUsableInPlace(inputs[i]);
    ports.inputs.push_back(in_place ? inputs[i].data
                                    : Staging(staged_inputs_[i], plan().input_types[i]));
    if (!in_place) Copy(ports.inputs[i], inputs[i].data, BytesOf(inputs[i]), stream);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto clashes = [&](const TensorView& input) {
      return Overlap(input, outputs[i]) &&
             (input.data != outputs[i].data ||
              !plan().MayShare(static_cast<int>(i), static_cast<int>(&input - inputs.data())));
    };
    const bool in_place = IsUsableInPlace(outputs[i]) && std::ranges::none_of(inputs, clashes);
    ports.outputs.push_back(in_place ? outputs[i].data
                                     : Staging(staged_outputs_[i], plan().output_types[i]));
  }
  return ports;
}

PortBuffers Program::StagedPorts() {
  PortBuffers ports = Stage({}, std::vector<TensorView>(staged_outputs_.size()), gpu_->stream());
  for (const DeviceMemory& input : staged_inputs_) ports.inputs.push_back(input.get());
  return ports;
}

void Program::Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
                  cudaStream_t stream) {
  ports_in_place_.reset();
  try {
    executable_ ? RunOnGpu(inputs, outputs, stream) : RunOnCpu(inputs, outputs);
  } catch (const Fp16Overflow&) {
    if (!wide_) wide_ = widen_();
    wide_->Run(inputs, outputs, stream);
  }
}

void Program::RunOnGpu(const std::vector<TensorView>& inputs,
                       const std::vector<TensorView>& outputs, cudaStream_t stream) {
  const PortBuffers ports = Stage(inputs, outputs, stream);
  executable_->Enqueue(ports, stream);
  const auto on_host = [](const TensorView& view) { return view.is_given() && !view.on_device; };
  const bool uses_host =
      std::ranges::any_of(inputs, on_host) || std::ranges::any_of(outputs, on_host);
  executable_->CheckIndices(stream, /*waits=*/uses_host || !async_);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (ports.outputs[i] != outputs[i].data)
      Copy(outputs[i].data, ports.outputs[i], BytesOf(outputs[i]), stream);
  }
  if (uses_host) Synchronize(stream);
  if (!uses_host && std::ranges::equal(ports.inputs, inputs, {}, {}, &TensorView::data) &&
      std::ranges::equal(ports.outputs, outputs, {}, {}, &TensorView::data)) {
    ports_in_place_ = ports;
  }
}

bool Program::RunInPlace(const PortBuffers& ports, cudaStream_t stream) try {
  executable_->Enqueue(ports, stream);
  executable_->CheckIndices(stream, /*waits=*/!async_);
  return true;
} catch (const Fp16Overflow&) {
  return false;
}

std::vector<Tensor> Program::Run(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<Tensor> results;
  std::vector<TensorView> views;
  for (const Type& type : plan().output_types) {
    views.push_back(TensorView::Of({"", results.emplace_back(type.dtype, type.sizes())}));
  }
  Run(inputs, views, stream);
  return results;
}

void Program::Tune(const std::vector<TensorView>& inputs) {
  if (!executable_) return;
  const PortBuffers ports =
      Stage(inputs, std::vector<TensorView>(staged_outputs_.size()), gpu_->stream());
  const auto lock = gpu_->LockForLoading();
  if (recompile_) RaceProducts(executable_, std::exchange(recompile_, {}), ports, *gpu_);
  opf::Tune(*executable_, ports, *gpu_);
}

void Program::Upload(const std::vector<TensorView>& inputs) {
  if (wide_) wide_->Upload(inputs);
  if (executable_) Stage(inputs, {}, gpu_->stream());
}

void Program::Poison() {
  if (executable_) executable_->Poison(StagedPorts());
}

void Program::Replay() {
  if (wide_) return wide_->Replay();
  if (executable_) executable_->Enqueue(StagedPorts(), gpu_->stream());
}

}  // namespace opf
