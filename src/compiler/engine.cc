#include "compiler/engine.h"

#include <algorithm>

#include "ir/error.h"

namespace opf {

Engine::Engine(std::shared_ptr<const SourceModel> model, Options options,
               const std::vector<TensorView>& examples)
    : model_(std::move(model)), options_(std::move(options)), backend_(options_) {
  const auto scope = backend_.Enter();
  if (backend_.gpu() != nullptr) last_run_ = MakeEvent(cudaEventDisableTiming);
  CompileAhead(examples);
}

Engine::~Engine() {
  if (last_run_) cudaEventSynchronize(last_run_.get());
}

void Engine::CompileAhead(const std::vector<TensorView>& examples) {
  const Bindings bindings =
      BindInputs(*model_, options_, MatchPorts(model_->inputs(), examples, "input"));
  if (!std::ranges::all_of(BindInputTypes(*model_, bindings), &Type::is_static)) return;
  if (examples.empty() && !Import(*model_, bindings).shape_inputs.empty()) return;
  // Examples on the GPU may not be ready yet, so only their shapes are used.
  Options sized = options_;
  sized.pinned.shapes = bindings.shapes;
  std::vector<TensorView> on_host = examples;
  std::erase_if(on_host, std::mem_fn(&TensorView::on_device));
  const std::vector<NamedTensor> inputs = CompleteInputs(*model_, sized, on_host);
  WithProgram(ViewsOf(inputs), nullptr,
              [&](Program& program, const std::vector<TensorView>& matched) {
                if (options_.tune) program.Tune(matched);
              });
}

Tensor Engine::ReadInput(const TensorView& input, cudaStream_t stream) const {
  if (input.on_device && backend_.gpu() != nullptr)
    return Download(input.data, input.type(), stream);
  return Tensor::CopyOf(input.dtype, input.sizes, input.AsTensor().data());
}

std::string Engine::KeyOf(const std::vector<TensorView>& inputs, cudaStream_t stream) const {
  std::string key;
  for (const TensorView& input : inputs) {
    absl::StrAppend(&key, input.is_given() ? ToString(input.sizes) : "-");
    if (input.is_given() && shape_inputs_.contains(input.name))
      key += ReadInput(input, stream).view();
  }
  return key;
}

Program& Engine::ProgramFor(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  const auto found = std::ranges::find(programs_, KeyOf(inputs, stream),
                                       [](auto& entry) -> auto& { return entry.first; });
  if (found != programs_.end()) {
    programs_.splice(programs_.begin(), programs_, found);
    return *found->second;
  }
  Bindings bindings = BindInputs(*model_, options_, inputs);
  Graph graph = ImportBound(*model_, bindings, [&](const std::string& name) {
    shape_inputs_.insert(name);
    return ReadInput(*std::ranges::find(inputs, name, &TensorView::name), stream);
  });
  auto program = std::make_unique<Program>(std::move(graph), options_, backend_);
  programs_.emplace_front(KeyOf(inputs, stream), std::move(program));
  if (programs_.size() > kMaxPrograms) {
    if (last_run_) Check(cudaEventSynchronize(last_run_.get()), "running on the GPU");
    programs_.pop_back();
  }
  return *programs_.front().second;
}

void Engine::WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream,
                         const std::function<void(Program&, const std::vector<TensorView>&)>& use) {
  const std::vector<TensorView> matched = MatchPorts(model_->inputs(), inputs, "input");
  for (size_t i = 0; i < matched.size(); ++i) {
    const Port& port = model_->inputs()[i];
    if (!matched[i].is_given() && !port.default_value.has_value()) {
      throw InvalidInput("input ", Quoted(port.name), " is missing; expected ", port.type);
    }
  }
  const std::scoped_lock lock(mutex_);
  const auto scope = backend_.Enter();
  Program& program = ProgramFor(matched, stream);
  // Runs share the arena and the workspace.
  if (last_run_) Check(cudaStreamWaitEvent(stream, last_run_.get()), "ordering runs");
  use(program, matched);
  if (last_run_) Check(cudaEventRecord(last_run_.get(), stream), "ordering runs");
}

std::vector<Type> Engine::OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<Type> types;
  WithProgram(inputs, stream,
              [&](Program& program, const auto&) { types = program.plan().output_types; });
  return types;
}

void Engine::Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
                 cudaStream_t stream) {
  const std::vector<TensorView> buffers = MatchPorts(model_->outputs(), outputs, "output");
  WithProgram(inputs, stream, [&](Program& program, const std::vector<TensorView>& matched) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      const Type& expected = program.plan().output_types[i];
      if (buffers[i].type() == expected) continue;
      throw InvalidInput("output ", Quoted(model_->outputs()[i].name), " is ",
                         buffers[i].is_given() ? buffers[i].type().ToString() : "missing",
                         ", expected ", expected);
    }
    program.Run(matched, buffers, stream);
  });
}

std::vector<NamedTensor> Engine::Run(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](Program& program, const std::vector<TensorView>& matched) {
    for (Tensor& result : program.Run(matched, stream)) {
      outputs.push_back({model_->outputs()[outputs.size()].name, std::move(result)});
    }
  });
  return outputs;
}

}  // namespace opf
