#include "engine/program.h"

#include "engine/runners/fp16_overflow.h"
#include "runtime/cuda/capture.h"
#include "support/fork.h"

namespace opf {

Program::Program(Graph graph, const Options& options, const Backend& backend,
                 const CompileMemory& memory, const PlanSharing& sharing)
    : backend_(&backend) {
  const auto source =
      NarrowsToFp16(graph, options) ? std::make_shared<Graph>(graph.Copy()) : nullptr;
  if (source || backend.gpu() == nullptr) graph_nodes_ = std::ssize(graph.nodes());
  if (source) {
    compile_tf32_ = [source, tf32 = InTf32(options), &backend, sharing] {
      return std::make_unique<Program>(source->Copy(), tf32, backend, CompileMemory(), sharing);
    };
  }
  if (backend.gpu() == nullptr) {
    cpu_.emplace(std::move(graph), options, backend.target(), memory);
  } else {
    try {
      gpu_.emplace(std::move(graph), options, *backend.gpu(), memory, sharing);
    } catch (const Fp16Overflow&) {
      // A weight does not fit, whatever the inputs are.
      gpu_.emplace(source->Copy(), InTf32(options), *backend.gpu(), CompileMemory(), sharing);
      compile_tf32_ = {};
    }
  }
  kept_inputs_ = FindKeptInputs(plan());
}

Program::Program(Plan plan, const Options& options, const Backend& backend,
                 const PlanSharing& sharing)
    : backend_(&backend),
      gpu_(std::in_place, std::move(plan), options, *backend.gpu(), sharing),
      kept_inputs_(FindKeptInputs(gpu_->plan())) {}

void Program::AddFootprint(Footprint& footprint) const {
  constexpr int64_t kBytesOfNode = 1 << 10;
  footprint.push_back({&graph_nodes_, {.host = kBytesOfNode * graph_nodes_}});
  opf::AddFootprint(plan(), footprint);
  if (gpu_) gpu_->AddFootprint(footprint);
}

Program& Program::Tf32Program() {
  if (!tf32_) {
    const ForkUnsafeScope scope;
    tf32_ = compile_tf32_();
  }
  return *tf32_;
}

std::optional<PortBuffers> Program::Run(const std::vector<TensorView>& inputs,
                                        const std::vector<TensorView>& outputs, cudaStream_t stream,
                                        absl::FunctionRef<void()> before_waiting) {
  const auto run_in_tf32 = [&] {
    Tf32Program().Run(inputs, outputs, stream);
    return std::nullopt;
  };
  // Nothing could repeat a replay of the caller's graph.
  if (gpu_ && compile_tf32_ && IsCaptured(stream)) return run_in_tf32();
  try {
    if (gpu_) {
      gpu_->executable().set_seed(backend_->seed());
      return gpu_->Run(inputs, outputs, kept_inputs_, stream, before_waiting);
    }
    cpu_->Run(inputs, outputs, backend_->seed());
    return std::nullopt;
  } catch (const Fp16Overflow&) {
    return run_in_tf32();
  }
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

bool Program::RunInPlace(const PortBuffers& ports, cudaStream_t stream) try {
  gpu_->executable().set_seed(backend_->seed());
  gpu_->RunInPlace(ports, stream);
  return true;
} catch (const Fp16Overflow&) {
  return false;
}

void Program::Tune(const std::vector<TensorView>& inputs) {
  if (gpu_) gpu_->Tune(inputs);
  kept_inputs_ = FindKeptInputs(plan());
}

}  // namespace opf
