#include "engine/engine.h"

#include <algorithm>

#include "runtime/cuda/capture.h"
#include "support/error.h"

namespace opf {
namespace {

std::vector<NamedTensor> ZerosLike(const std::vector<TensorView>& views) {
  std::vector<NamedTensor> zeros;
  for (const TensorView& view : views) {
    Tensor& tensor = zeros.emplace_back(view.name).tensor;
    if (!view.is_given()) continue;
    tensor = Tensor(view.dtype, view.sizes);
    std::fill_n(tensor.mutable_data(), tensor.bytes(), std::byte{0});
  }
  return zeros;
}

// In another context, or once it was dropped, the tuned plan is made again. That times nothing, as
// every choice is known, but it runs once on the backend's stream.
void TuneAgain(Program& program, const std::vector<TensorView>& inputs, cudaStream_t stream) {
  // A captured run's inputs do not exist yet.
  if (IsCaptured(stream)) return program.Tune(ViewsOf(ZerosLike(inputs)));
  Synchronize(stream);
  program.Tune(inputs);
}

// One allocation for all, since each takes the driver long, and freeing it waits for the GPU.
std::vector<NamedTensor> AllocateOutputs(const std::vector<Port>& ports,
                                         const std::vector<Type>& types) {
  constexpr int64_t kOutputAlignment = 256;
  Ints offsets = {0};
  for (const Type& type : types) {
    // An empty tensor has an address too.
    const int64_t bytes = RoundUp(std::max<int64_t>(type.bytes(), 1), kOutputAlignment);
    offsets.push_back(CheckedAdd(offsets.back(), bytes));
  }
  if (types.empty()) return {};
  const Port& largest = ports[std::ranges::max_element(types, {}, &Type::bytes) - types.begin()];
  const std::shared_ptr<void> memory = Allocate(
      offsets.back(),
      absl::StrCat("output ", Quoted(largest.name), types.size() > 1 ? " and the others" : ""));
  std::vector<NamedTensor> outputs;
  outputs.reserve(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const std::shared_ptr<const void> data(memory,
                                           static_cast<std::byte*>(memory.get()) + offsets[i]);
    outputs.push_back({ports[i].name, Tensor(types[i].dtype, types[i].sizes(), data)});
  }
  return outputs;
}

}  // namespace

Engine::Engine(std::shared_ptr<const SourceModel> model, Options options,
               const std::vector<TensorView>& examples,
               const std::shared_ptr<ArtifactStore>& artifacts)
    : model_(std::move(model)), options_(std::move(options)), backend_(options_, artifacts) {
  const auto scope = backend_.Enter();
  CompileAhead(examples);
  if (backend_.gpu() == nullptr) return;
  if (options_.tune && traces_.latest() != nullptr) tuned_key_ = traces_.latest()->key;
  backend_.gpu()->kernels().Generalize();
  PlanOtherSizes(BindInputs(*model_, options_, MatchPorts(model_->inputs(), examples, "input")));
}

Engine::Engine(ContextOf context)
    : model_(context.first.model_),
      options_(context.first.options_),
      backend_(context.first.backend_.NewContext()),
      size_plans_(context.first.size_plans_),
      tuned_key_(context.first.tuned_key_) {}

Engine::~Engine() {
  if (backend_.gpu() == nullptr) return;
  order_.WaitQuietly();
  FreeWhatDeadGraphsKept();
}

void Engine::CompileAhead(const std::vector<TensorView>& examples) {
  const Bindings bindings =
      BindInputs(*model_, options_, MatchPorts(model_->inputs(), examples, "input"));
  if (!std::ranges::all_of(BindInputTypes(*model_, bindings), &Type::is_static)) return;
  Options sized = options_;
  sized.pinned.shapes = bindings.shapes;
  std::vector<TensorView> inputs = examples;
  const bool are_whole =
      backend_.gpu() != nullptr && examples.size() == model_->inputs().size() &&
      std::ranges::none_of(examples, [](const TensorView& view) { return view.data == nullptr; });
  std::vector<NamedTensor> completed;
  if (are_whole && std::ranges::any_of(examples, &TensorView::on_device)) {
    // Any stream may still be writing them.
    const auto paused = PauseRecording();
    Check(cudaDeviceSynchronize(), "waiting for the example inputs");
  } else if (!are_whole) {
    std::erase_if(inputs, std::mem_fn(&TensorView::on_device));
    // Made-up inputs would lead such a model down a path that no run takes.
    if (inputs.size() + bindings.values.size() < model_->inputs().size() &&
        Import(*model_, bindings).depends_on_data) {
      return;
    }
    completed = CompleteInputs(*model_, sized, inputs);
    inputs = ViewsOf(completed);
  }
  WithProgram(inputs, nullptr, [](const LastStage&) {}, options_.tune);
}

void Engine::PlanOtherSizes(const Bindings& first) {
  Gpu& gpu = *backend_.gpu();
  auto plans =
      std::make_shared<SizePlans>(model_, options_, backend_.target(), first,
                                  SizePlans::LimitsFor(*model_, options_, gpu.artifacts()));
  gpu.kernels().Load(plans->PlanRanges());
  // Such a program needs its graph, in case a run overflows. The kernels stay loaded.
  if (options_.passes.precision != Precision::kFp16) size_plans_ = std::move(plans);
}

bool Engine::FollowsTuned(const StagedRun& run) const {
  if (tuned_key_ && tuned_key_->starts_with(run.key())) return true;
  return options_.tune && backend_.gpu() != nullptr &&
         backend_.gpu()->artifacts().WasStageTuned(backend_.name() + run.key());
}

// Imports the model again. The stages that `run` has been through answer the first questions.
Trace Engine::Record(const std::vector<TensorView>& inputs, StagedRun& run, bool tune) const {
  // A context's first plan may stay its only one.
  const PlanSharing sharing{staging_, traces_.size() > 0 && !FollowsTuned(run)};
  const Bindings bindings = BindInputs(*model_, options_, inputs);
  if (auto ready = size_plans_ && !FollowsTuned(run) ? size_plans_->Find(bindings) : std::nullopt) {
    const Ints ports = Range(0, std::ssize(inputs));
    const auto stage = std::make_shared<Stage>(Wiring{{ports.begin(), ports.end()}});
    stage->program = std::make_unique<Program>(std::move(*ready), options_, backend_, sharing);
    return {run.key(), {stage}};
  }
  const auto compile = [&](StageGraph part, bool computes) {
    const auto stage = std::make_shared<Stage>(std::move(part.wiring));
    if (!computes) return stage;
    if (tune && backend_.gpu() != nullptr)
      backend_.gpu()->artifacts().NoteTunedStage(backend_.name() + run.key());
    Options options = options_;
    options.tune = tune || FollowsTuned(run);
    stage->program =
        std::make_unique<Program>(std::move(part.graph), options, backend_,
                                  options.tune ? CompileMemory() : untuned_memory_, sharing);
    if (tune) {
      stage->program->Tune(run.InputsOf(*stage));
    } else if (options.tune) {
      TuneAgain(*stage->program, run.InputsOf(*stage), run.stream());
    }
    return stage;
  };
  StageCutter cutter;
  size_t questions = 0;
  const Oracle oracle = [&](const Question& question) {
    StageGraph part = cutter.Cut(question);
    const bool computes = !part.graph.outputs().empty();
    if (questions == run.stages().size()) run.Advance(compile(std::move(part), computes));
    return run.reply(questions++);
  };
  Graph graph = ImportBound(*model_, bindings, oracle);
  Trace trace{run.key(), run.stages()};
  trace.stages.push_back(compile(cutter.Finish(std::move(graph)), /*computes=*/true));
  return trace;
}

Trace& Engine::RunToLastStage(const std::vector<TensorView>& inputs, StagedRun& run, bool tune) {
  for (;;) {
    Trace* trace = traces_.FindStartingWith(run.key());
    if (trace == nullptr) break;
    if (run.stages().size() + 1 == trace->stages.size()) return *trace;
    run.Advance(trace->stages[run.stages().size()]);
  }
  const ForkUnsafeScope scope;
  Trace trace = Record(inputs, run, tune);
  Footprint footprint;
  for (const auto& stage : trace.stages) {
    if (stage->program) stage->program->AddFootprint(footprint);
  }
  Trace& added = traces_.Add(std::move(trace), footprint);
  DropOldTraces(run.stream());
  return added;
}

void Engine::DropOldTraces(cudaStream_t stream) {
  const auto dropped = std::make_shared<std::vector<Trace>>(traces_.TakeExcess());
  if (dropped->empty()) return;
  if (backend_.gpu() != nullptr) backend_.gpu()->memory().Retire(dropped, stream);
  // What the compiler remembers of their regions would outgrow the limit too.
  dropped_traces_ += dropped->size();
  if (dropped_traces_ < traces_.size()) return;
  dropped_traces_ = 0;
  untuned_memory_ = {};
}

void Engine::WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream, const Use& use,
                         bool tune) {
  const std::vector<TensorView> matched = MatchPorts(model_->inputs(), inputs, "input");
  for (size_t i = 0; i < matched.size(); ++i) {
    const Port& port = model_->inputs()[i];
    if (!matched[i].is_given() && !port.default_value.has_value()) {
      throw InvalidInput("input ", Quoted(port.name), " is missing; expected ", port.type);
    }
  }
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  const RunOrder::Turn turn(order_, stream);
  if (backend_.gpu() != nullptr && !turn.is_captured()) FreeWhatDeadGraphsKept();
  StagedRun run(matched, backend_, stream);
  Trace& trace = RunToLastStage(matched, run, tune);
  traces_.MarkAsUsed(trace);
  const std::shared_ptr<const Stage>& last = trace.stages.back();
  turn.Uses(last);
  use({trace, *last->program, run.InputsOf(*last), turn});
}

bool Engine::Repeat(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                    cudaStream_t stream) {
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  Trace* trace = traces_.FindByLastCall(inputs, outputs);
  if (trace == nullptr) return false;
  traces_.MarkAsUsed(*trace);
  const RunOrder::Turn turn(order_, stream);
  return !turn.is_captured() &&
         trace->stages[0]->program->RunInPlace(trace->last_call->ports, stream);
}

void Engine::Wait() {
  if (backend_.gpu() == nullptr) return;
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  const auto scope = backend_.Enter();
  order_.Wait();
  backend_.gpu()->CheckFault({});
}

int Engine::CountKernels() const {
  const std::scoped_lock lock(mutex_);
  if (traces_.latest() == nullptr) return 0;
  int kernels = 0;
  for (const auto& stage : traces_.latest()->stages) {
    if (!stage->program) continue;
    for (const Launch* launch : stage->program->plan().launches()) kernels += launch->kernels();
  }
  return kernels;
}

int Engine::CountLoadedKernels() const {
  if (backend_.gpu() == nullptr) return 0;
  const auto lock = backend_.gpu()->LockForLoading();
  return backend_.gpu()->kernels().size();
}

std::vector<Type> Engine::OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<Type> types;
  WithProgram(inputs, stream,
              [&](const LastStage& last) { types = last.program.plan().output_types; });
  return types;
}

void Engine::Run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                 cudaStream_t stream) {
  if (Repeat(inputs, outputs, stream)) return;
  CallInPlace call{{inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}};
  const std::vector<TensorView> buffers = MatchPorts(model_->outputs(), call.outputs, "output");
  WithProgram(call.inputs, stream, [&](const LastStage& last) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      const Type& expected = last.program.plan().output_types[i];
      if (buffers[i].type() == expected) continue;
      throw InvalidInput("output ", Quoted(model_->outputs()[i].name), " is ",
                         buffers[i].is_given() ? buffers[i].type().ToString() : "missing",
                         ", expected ", expected);
    }
    std::optional<PortBuffers> ports = last.program.Run(last.inputs, buffers, stream);
    // With more stages, the inputs' values choose the plan.
    if (last.trace.stages.size() > 1 || !ports) return;
    call.ports = std::move(*ports);
    traces_.SetLastCall(last.trace, std::move(call));
  });
}

std::vector<NamedTensor> Engine::Run(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](const LastStage& last) {
    for (Tensor& result : last.program.Run(last.inputs, stream)) {
      outputs.push_back({model_->outputs()[outputs.size()].name, std::move(result)});
    }
  });
  return outputs;
}

std::vector<NamedTensor> Engine::RunToDevice(const std::vector<TensorView>& inputs,
                                             cudaStream_t stream) {
  if (backend_.gpu() == nullptr)
    throw InvalidInput("the outputs cannot be in GPU memory, since the device is the CPU");
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](const LastStage& last) {
    outputs = AllocateOutputs(model_->outputs(), last.program.plan().output_types);
    std::vector<TensorView> views = ViewsOf(outputs);
    for (TensorView& view : views) view.on_device = true;
    last.program.Run(last.inputs, views, stream);
    if (!last.turn.is_captured()) return Synchronize(stream);
    last.turn.Uses(std::make_shared<std::vector<NamedTensor>>(outputs));
  });
  return outputs;
}

}  // namespace opf
