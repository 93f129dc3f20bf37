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
  if (backend_.gpu() == nullptr) return;
  backend_.gpu()->kernels().Generalize();
  range_plans_ = CompileForRanges(*model_, options_, backend_);
  // Such a program needs its graph, in case a run overflows. The kernels stay loaded.
  if (options_.passes.precision == Precision::kFp16) range_plans_.clear();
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
  if (are_whole) {
    // Any stream may still be writing them.
    Check(cudaDeviceSynchronize(), "waiting for the example inputs");
  } else {
    std::erase_if(inputs, std::mem_fn(&TensorView::on_device));
    // Made-up inputs would lead such a model down a path that no run takes.
    if (inputs.size() < model_->inputs().size() && Import(*model_, bindings).depends_on_data)
      return;
    completed = CompleteInputs(*model_, sized, inputs);
    inputs = ViewsOf(completed);
  }
  WithProgram(inputs, nullptr, [](Program&, const auto&) {}, options_.tune);
}

// Imports the model again. The stages that `run` has been through answer the first questions.
Engine::Trace Engine::Record(const std::vector<TensorView>& inputs, StagedRun& run,
                             bool tune) const {
  const Bindings bindings = BindInputs(*model_, options_, inputs);
  if (const auto ready = range_plans_.find(ShapesKey(*model_, bindings));
      ready != range_plans_.end()) {
    const Ints ports = Range(0, std::ssize(inputs));
    const auto stage = std::make_shared<Stage>(Wiring{{ports.begin(), ports.end()}});
    stage->program = std::make_unique<Program>(ready->second, options_, backend_);
    return {run.key(), {stage}};
  }
  const auto compile = [&](StageGraph part, bool computes) {
    const auto stage = std::make_shared<Stage>(std::move(part.wiring));
    if (!computes) return stage;
    Options options = options_;
    options.tune = tune;
    stage->program = std::make_unique<Program>(std::move(part.graph), options, backend_,
                                               tune ? CompileMemory() : untuned_memory_);
    if (tune) stage->program->Tune(run.InputsOf(*stage));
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
  if (traces_.size() > kMaxPrograms) {
    if (last_run_) Check(cudaEventSynchronize(last_run_.get()), "running on the GPU");
    traces_.pop_back();
  }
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
  const auto scope = backend_.Enter();
  // Runs share the arena and the workspace.
  if (last_run_) Check(cudaStreamWaitEvent(stream, last_run_.get()), "ordering runs");
  StagedRun run(matched, backend_, stream);
  const Stage& last = RunToLastStage(matched, run, tune);
  use(*last.program, run.InputsOf(last));
  if (last_run_) Check(cudaEventRecord(last_run_.get(), stream), "ordering runs");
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
  const std::scoped_lock lock(mutex_);
  return backend_.gpu() == nullptr ? 0 : backend_.gpu()->kernels().size();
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
