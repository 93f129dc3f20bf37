#include "engine/engine.h"

#include <algorithm>

#include "support/error.h"

namespace opf {
namespace {

// Makes the GPU current, and puts a run behind the last one, whose arena and workspace it uses.
class Turn {
 public:
  Turn(const Backend& backend, const Event& last_run, cudaStream_t stream)
      : last_run_(last_run.get()), stream_(stream) {
    if (backend.gpu() == nullptr) return;
    scope_.emplace(backend.gpu()->ordinal());
    Check(cudaStreamWaitEvent(stream_, last_run_), "ordering runs");
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  // A run that failed may have work in flight too.
  ~Turn() {
    if (scope_) cudaEventRecord(last_run_, stream_);
  }

 private:
  cudaEvent_t last_run_;
  cudaStream_t stream_;
  std::optional<DeviceScope> scope_;
};

bool AreTheSameViews(std::span<const TensorView> these, std::span<const TensorView> those) {
  return std::ranges::equal(these, those, [](const TensorView& a, const TensorView& b) {
    return a.data == b.data && a.sizes == b.sizes && a.dtype == b.dtype &&
           a.on_device == b.on_device && a.name == b.name;
  });
}

}  // namespace

Engine::Engine(std::shared_ptr<const SourceModel> model, Options options,
               const std::vector<TensorView>& examples,
               const std::shared_ptr<ArtifactStore>& artifacts)
    : model_(std::move(model)), options_(std::move(options)), backend_(options_, artifacts) {
  const auto scope = backend_.Enter();
  if (backend_.gpu() != nullptr) last_run_ = MakeEvent(cudaEventDisableTiming);
  CompileAhead(examples);
  if (backend_.gpu() == nullptr) return;
  if (options_.tune && !traces_.empty()) tuned_key_ = traces_.front().key;
  backend_.gpu()->kernels().Generalize();
  PlanOtherSizes(BindInputs(*model_, options_, MatchPorts(model_->inputs(), examples, "input")));
}

Engine::Engine(ContextOf context)
    : model_(context.first.model_),
      options_(context.first.options_),
      backend_(context.first.backend_.NewContext()),
      size_plans_(context.first.size_plans_),
      tuned_key_(context.first.tuned_key_) {
  const auto scope = backend_.Enter();
  if (backend_.gpu() != nullptr) last_run_ = MakeEvent(cudaEventDisableTiming);
}

Engine::~Engine() {
  if (last_run_) cudaEventSynchronize(last_run_.get());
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
  WithProgram(inputs, nullptr, [](Program&, const auto&) {}, options_.tune);
}

void Engine::PlanOtherSizes(const Bindings& first) {
  Gpu& gpu = *backend_.gpu();
  int64_t most_plans = SizePlans::MostPlansFor(*model_);
  // A plan file has kernels for the sizes that its own machine took, however many cores this has.
  if (!options_.ranges.empty())
    most_plans = gpu.artifacts().Recall("most plans of a range", most_plans);
  auto plans = std::make_shared<SizePlans>(model_, options_, backend_.target(), first,
                                           SizePlans::Limits{most_plans});
  gpu.kernels().Load(plans->PlanRanges());
  // Such a program needs its graph, in case a run overflows. The kernels stay loaded.
  if (options_.passes.precision != Precision::kFp16) size_plans_ = std::move(plans);
}

bool Engine::FollowsTuned(const StagedRun& run) const {
  return tuned_key_ && tuned_key_->starts_with(run.key());
}

// Imports the model again. The stages that `run` has been through answer the first questions.
Engine::Trace Engine::Record(const std::vector<TensorView>& inputs, StagedRun& run,
                             bool tune) const {
  // Loading prepares weights on another stream, with the workspace that the last run may still use.
  if (last_run_) Check(cudaEventSynchronize(last_run_.get()), "running on the GPU");
  const Bindings bindings = BindInputs(*model_, options_, inputs);
  if (auto ready = size_plans_ && !FollowsTuned(run) ? size_plans_->Find(bindings) : std::nullopt) {
    const Ints ports = Range(0, std::ssize(inputs));
    const auto stage = std::make_shared<Stage>(Wiring{{ports.begin(), ports.end()}});
    stage->program = std::make_unique<Program>(std::move(*ready), options_, backend_);
    return {run.key(), {stage}};
  }
  const auto compile = [&](StageGraph part, bool computes) {
    const auto stage = std::make_shared<Stage>(std::move(part.wiring));
    if (!computes) return stage;
    Options options = options_;
    // In another context, or once it was dropped, the tuned plan is made again. That times
    // nothing, as every choice is known, but it reads the inputs on the backend's stream.
    if (FollowsTuned(run)) Synchronize(run.stream());
    options.tune = tune || FollowsTuned(run);
    stage->program = std::make_unique<Program>(std::move(part.graph), options, backend_,
                                               options.tune ? CompileMemory() : untuned_memory_);
    if (options.tune) stage->program->Tune(run.InputsOf(*stage));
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

const Stage& Engine::RunToLastStage(const std::vector<TensorView>& inputs, StagedRun& run,
                                    bool tune) {
  for (;;) {
    const auto trace = std::ranges::find_if(
        traces_, [&](const Trace& known) { return known.key.starts_with(run.key()); });
    if (trace == traces_.end()) break;
    traces_.splice(traces_.begin(), traces_, trace);
    if (run.stages().size() + 1 == trace->stages.size()) return *trace->stages.back();
    run.Advance(trace->stages[run.stages().size()]);
  }
  traces_.push_front(Record(inputs, run, tune));
  if (traces_.size() > kMaxPrograms) traces_.pop_back();
  return *traces_.front().stages.back();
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
  const std::scoped_lock lock(mutex_);
  const Turn turn(backend_, last_run_, stream);
  StagedRun run(matched, backend_, stream);
  const Stage& last = RunToLastStage(matched, run, tune);
  use(*last.program, run.InputsOf(last));
}

bool Engine::Repeat(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                    cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  const auto trace = std::ranges::find_if(traces_, [&](const Trace& known) {
    return known.last_call && AreTheSameViews(known.last_call->inputs, inputs) &&
           AreTheSameViews(known.last_call->outputs, outputs);
  });
  if (trace == traces_.end()) return false;
  traces_.splice(traces_.begin(), traces_, trace);
  const Turn turn(backend_, last_run_, stream);
  return trace->stages[0]->program->RunInPlace(trace->last_call->ports, stream);
}

int Engine::CountKernels() const {
  const std::scoped_lock lock(mutex_);
  int kernels = 0;
  for (const auto& stage : traces_.empty() ? Stages() : traces_.front().stages) {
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
              [&](Program& program, const auto&) { types = program.plan().output_types; });
  return types;
}

void Engine::Run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                 cudaStream_t stream) {
  if (Repeat(inputs, outputs, stream)) return;
  CallInPlace call{{inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}};
  const std::vector<TensorView> buffers = MatchPorts(model_->outputs(), call.outputs, "output");
  WithProgram(call.inputs, stream, [&](Program& program, const std::vector<TensorView>& matched) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      const Type& expected = program.plan().output_types[i];
      if (buffers[i].type() == expected) continue;
      throw InvalidInput("output ", Quoted(model_->outputs()[i].name), " is ",
                         buffers[i].is_given() ? buffers[i].type().ToString() : "missing",
                         ", expected ", expected);
    }
    Trace& trace = traces_.front();
    trace.last_call.reset();
    program.Run(matched, buffers, stream);
    // With more stages, the inputs' values choose the plan.
    if (trace.stages.size() > 1 || !program.ports_in_place()) return;
    call.ports = *program.ports_in_place();
    trace.last_call = std::move(call);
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

std::vector<NamedTensor> Engine::RunToDevice(const std::vector<TensorView>& inputs,
                                             cudaStream_t stream) {
  if (backend_.gpu() == nullptr)
    throw InvalidInput("the outputs cannot be in GPU memory, since the device is the CPU");
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](Program& program, const std::vector<TensorView>& matched) {
    for (const Type& type : program.plan().output_types) {
      const std::string& name = model_->outputs()[outputs.size()].name;
      // An empty tensor has an address too.
      DeviceMemory memory =
          Allocate(std::max<int64_t>(type.bytes(), 1), absl::StrCat("output ", Quoted(name)));
      outputs.push_back({name, Tensor(type.dtype, type.sizes(), std::move(memory))});
    }
    std::vector<TensorView> views = ViewsOf(outputs);
    for (TensorView& view : views) view.on_device = true;
    program.Run(matched, views, stream);
    Synchronize(stream);
  });
  return outputs;
}

}  // namespace opf
