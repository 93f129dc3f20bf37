#include "engine/engine.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "engine/plan_file/stored_plans.h"
#include "engine/tuning/tuner.h"
#include "runtime/cuda/capture.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace opf {
namespace {

// An import has shown that data decides a shape or a branch. Nothing has run yet.
struct FirstQuestion : std::exception {};

int CountKernelsOf(const Program& program) {
  int kernels = 0;
  for (const Launch* launch : program.plan().launches()) kernels += launch->kernels();
  return kernels;
}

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

// Else a program needs its graph, in case a run overflows, and only kernels can be made ahead.
bool TakesReadyPlans(const Options& options) {
  return options.passes.precision != Precision::kFp16;
}

std::vector<NamedTensor> AllocateOnHost(const std::vector<Port>& ports,
                                        const std::vector<Type>& types) {
  std::vector<NamedTensor> outputs;
  outputs.reserve(types.size());
  for (const Type& type : types)
    outputs.push_back({ports[outputs.size()].name, Tensor(type.dtype, type.sizes())});
  return outputs;
}

// One allocation for all, since each takes the driver long, and freeing it waits for the GPU.
std::vector<NamedTensor> AllocateOnGpu(const std::vector<Port>& ports,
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
  buckets_ = std::make_shared<Buckets>(*model_, options_, backend_.target(),
                                       backend_.gpu() == nullptr && options_.target.empty());
  symbolic_stages_ =
      std::make_shared<SymbolicStages>(*model_, options_, backend_.target(), buckets_->rates());
  CompileAhead(examples);
  if (backend_.gpu() == nullptr) return;
  if (options_.tune && traces_.latest() != nullptr) tuned_key_ = traces_.latest()->key;
  PlanRanges();
}

Engine::Engine(ContextOf context)
    : model_(context.first.model_),
      options_(context.first.options_),
      backend_(context.first.backend_.NewContext()),
      buckets_(context.first.buckets_),
      symbolic_stages_(context.first.symbolic_stages_),
      size_plans_(context.first.size_plans_),
      exact_shapes_(context.first.exact_shapes_),
      tuned_key_(context.first.tuned_key_),
      tuned_buckets_(context.first.tuned_buckets_) {}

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
  exact_shapes_ = ShapesKeyOf(MatchPorts(model_->inputs(), inputs, "input"));
  WithProgram(inputs, nullptr, [](LastStage&) {}, options_.tune);
}

void Engine::PlanRanges() {
  Gpu& gpu = *backend_.gpu();
  const bool keeps_plans = TakesReadyPlans(options_);
  Options options = options_;
  options.tune &= keeps_plans;
  auto plans =
      std::make_shared<SizePlans>(*model_, options, backend_.target(), *buckets_, gpu.artifacts());
  if (keeps_plans && !options_.warm_up) {
    size_plans_ = std::move(plans);
    return;
  }
  std::vector<const KernelCall*> kernels = plans->Kernels();
  for (const SizePlan* planned : plans->to_load()) {
    if (planned->is_tuned)
      std::ranges::copy(KernelsToTune(planned->plan, gpu), std::back_inserter(kernels));
  }
  gpu.kernels().Load(kernels);
  if (!keeps_plans) return;
  size_plans_ = std::move(plans);
  Trace* const compiled_for = exact_shapes_ ? traces_.FindStartingWith(*exact_shapes_) : nullptr;
  Progress progress(options_.progress, "loading plans", std::ssize(size_plans_->to_load()));
  gpu.graphs().set_is_warming_up(true);
  for (const SizePlan* planned : size_plans_->to_load()) {
    ThrowIfInterrupted();
    WarmUp(*planned);
    if (compiled_for != nullptr) traces_.MarkAsUsed(*compiled_for);
    progress.Advance();
  }
  gpu.graphs().set_is_warming_up(false);
}

void Engine::WarmUp(const SizePlan& planned) {
  Gpu& gpu = *backend_.gpu();
  const RunOrder::Turn turn(order_, gpu.stream());
  try {
    if (const Bucket* bucket = planned.bucket.get()) {
      padded_runner_.WarmUp(*TraceOf(*bucket, gpu.stream()).stages[0]->program, *bucket,
                            gpu.stream());
    } else if (const std::string key =
                   ShapesKeyOf(ViewsWithoutData(*model_, planned.plan.input_types));
               traces_.FindStartingWith(key) == nullptr) {
      Keep({key, {Load(planned)}}, gpu.stream());
    }
  } catch (const Error& error) {
    // Zeros may be no valid indices, and sizes that do not fit the GPU may never come together.
    if (error.code() == ErrorCode::kInternal) throw;
  }
  Synchronize(gpu.stream());
  gpu.ClearFault();
}

std::shared_ptr<Stage> Engine::Load(const SizePlan& planned, bool is_one_of_many) const {
  const Ints ports = Range(0, std::ssize(model_->inputs()));
  auto stage = std::make_shared<Stage>(Wiring{{ports.begin(), ports.end()}});
  stage->program = std::make_unique<Program>(planned.plan, options_, backend_,
                                             PlanSharing{staging_, is_one_of_many});
  if (!planned.is_tuned) return stage;
  const Bucket* bucket = planned.bucket.get();
  const std::optional<RunSizes> largest =
      bucket != nullptr ? bucket->Fit(bucket->box().high) : RunSizes{};
  if (largest) stage->program->TuneOnMadeUpInputs(largest->numbers);
  return stage;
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
  if (const SizePlan* ready =
          size_plans_ && !FollowsTuned(run) ? size_plans_->Find(*model_, bindings) : nullptr)
    return {run.key(), {Load(*ready)}};
  std::optional<StoredPlans> stored;
  if (backend_.gpu() != nullptr && !sharing.is_one_of_many && run.stages().empty())
    stored.emplace(*model_, options_, backend_.target(), backend_.gpu()->artifacts());
  const bool is_tuned = tune || FollowsTuned(run);
  // A file that is being written also needs what compiling this again would, as `profile` does.
  const bool looks = stored && !backend_.gpu()->artifacts().is_recording();
  if (std::optional<Plan> plan = looks ? stored->Find(run.key(), is_tuned) : std::nullopt)
    return {run.key(), {Load({nullptr, std::move(*plan), is_tuned}, /*is_one_of_many=*/false)}};
  const auto compile = [&](StageGraph part, bool computes) {
    const auto stage = std::make_shared<Stage>(std::move(part.wiring));
    if (!computes) return stage;
    if (tune && backend_.gpu() != nullptr)
      backend_.gpu()->artifacts().NoteTunedStage(backend_.name() + run.key());
    Options options = options_;
    options.tune = tune || FollowsTuned(run);
    options.passes.takes_sizes = sharing.is_one_of_many;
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
  const Oracle oracle = [&](const Question& question) -> Reply {
    if (!has_met_question_) throw FirstQuestion();
    StageGraph part = cutter.Cut(question);
    const bool computes = !part.graph.outputs().empty();
    if (questions == run.stages().size()) run.Advance(compile(std::move(part), computes));
    return run.reply(questions++);
  };
  Graph graph = ImportBound(*model_, bindings, oracle);
  Trace trace{run.key(), run.stages()};
  trace.stages.push_back(compile(cutter.Finish(std::move(graph)), /*computes=*/true));
  if (stored && questions == 0) stored->Keep(run.key(), is_tuned, trace.stages[0]->program->plan());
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
  return Keep(Record(inputs, run, tune), run.stream());
}

// A run that must wait for the compiler anyway has its idle cores work for later runs.
void Engine::PlanSeenSizes(const Bucket& needed) {
  constexpr int64_t kPlansOfCore = 4;
  if (backend_.gpu() == nullptr) return;
  std::map<std::string, SizePlan> plans = PlanBuckets(
      buckets_->TakeUnplanned(needed, kPlansOfCore * CountCores()), options_, backend_.target());
  if (plans.empty()) return;
  std::vector<const KernelCall*> kernels;
  for (const auto& [key, planned] : plans)
    std::ranges::copy(planned.plan.first_kernels(), std::back_inserter(kernels));
  const auto lock = backend_.gpu()->LockForLoading();
  backend_.gpu()->kernels().Load(kernels);
  if (TakesReadyPlans(options_)) planned_ahead_.merge(plans);
}

Trace& Engine::TraceOf(const Bucket& bucket, cudaStream_t stream) {
  if (Trace* known = traces_.FindStartingWith(bucket.key())) return *known;
  const ForkUnsafeScope scope;
  if (const SizePlan* ready = size_plans_ ? size_plans_->Find(bucket) : nullptr)
    return Keep({bucket.key(), {Load(*ready)}, bucket.box().ToString()}, stream);
  PlanSeenSizes(bucket);
  if (const auto ahead = planned_ahead_.extract(bucket.key()))
    return Keep({bucket.key(), {Load(ahead.mapped())}, bucket.box().ToString()}, stream);
  Options options = options_;
  options.tune = false;
  options.passes.takes_sizes = true;
  const auto stage = std::make_shared<Stage>();
  stage->program =
      std::make_unique<Program>(bucket.PaddedGraph(), options, backend_, untuned_memory_,
                                PlanSharing{staging_, /*is_one_of_many=*/true});
  return Keep({bucket.key(), {stage}, bucket.box().ToString()}, stream);
}

Trace& Engine::Keep(Trace trace, cudaStream_t stream) {
  Footprint footprint;
  for (const auto& stage : trace.stages) {
    if (stage->program) stage->program->AddFootprint(footprint);
  }
  Trace& added = traces_.Add(std::move(trace), footprint);
  DropOldTraces(stream);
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
  std::vector<TensorView> matched = MatchPorts(model_->inputs(), inputs, "input");
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  state_.AddSizes(matched);
  for (size_t i = 0; i < matched.size(); ++i) {
    const Port& port = model_->inputs()[i];
    if (!matched[i].is_given() && !port.default_value.has_value()) {
      throw InvalidInput("input ", Quoted(port.name), " is missing; expected ", port.type);
    }
  }
  const RunOrder::Turn turn(order_, stream);
  if (backend_.gpu() != nullptr && !turn.is_captured()) FreeWhatDeadGraphsKept();
  std::optional<BucketedRun> bucketed;
  kernels_of_earlier_stages_ = 0;
  const bool keeps_sizes = exact_shapes_ && *exact_shapes_ == ShapesKeyOf(matched);
  if (!keeps_sizes) bucketed = buckets_->Find(matched);
  if (!bucketed) {
    const bool is_planned =
        !keeps_sizes && size_plans_ &&
        size_plans_->Find(*model_, BindInputs(*model_, options_, matched)) != nullptr;
    if (keeps_sizes || is_planned ||
        !RunInSymbolicStages(matched, /*keeps_sizes=*/false, turn, stream, use, tune))
      RunWithFixedSizes(matched, turn, stream, use, tune);
    return;
  }
  // A padded plan would name the capacity in place of the size that an index exceeds.
  const bool repeats_errors = bucketed->bucket->model().has_indices_into_free_sizes() &&
                              !options_.async && !turn.is_captured();
  try {
    RunWith(std::move(matched), std::move(bucketed), turn, stream, use, tune);
  } catch (const Error& error) {
    if (!repeats_errors || error.code() != ErrorCode::kInvalidInput) throw;
    matched = MatchPorts(model_->inputs(), inputs, "input");
    state_.AddSizes(matched);
    RunWithFixedSizes(matched, turn, stream, use, tune);
    buckets_->StopGuessing();
  }
}

void Engine::RunWithFixedSizes(const std::vector<TensorView>& inputs, const RunOrder::Turn& turn,
                               cudaStream_t stream, const Use& use, bool tune) try {
  if (!has_met_question_ ||
      !RunInSymbolicStages(inputs, /*keeps_sizes=*/true, turn, stream, use, tune))
    RunWith(inputs, std::nullopt, turn, stream, use, tune);
} catch (const FirstQuestion&) {
  has_met_question_ = true;
  RunWithFixedSizes(inputs, turn, stream, use, tune);
}

Trace& Engine::TraceOf(const StageInRun& run, const std::vector<TensorView>& inputs,
                       cudaStream_t stream, bool tune) {
  const Bucket& bucket = *run.bucketed.bucket;
  Gpu* const gpu = backend_.gpu();
  if (gpu == nullptr || !options_.tune || traces_.FindStartingWith(bucket.key()) != nullptr)
    return TraceOf(bucket, stream);
  const std::string tuned_stage = backend_.name() + bucket.key();
  if (tune) {
    tuned_buckets_.insert(bucket.key());
    gpu->artifacts().NoteTunedStage(tuned_stage);
  }
  if (!tuned_buckets_.contains(bucket.key()) && !gpu->artifacts().WasStageTuned(tuned_stage))
    return TraceOf(bucket, stream);
  const ForkUnsafeScope scope;
  const auto stage = std::make_shared<Stage>();
  stage->program = std::make_unique<Program>(bucket.PaddedGraph(), options_, backend_,
                                             CompileMemory(), PlanSharing{staging_});
  padded_runner_.WithPaddedInputs(
      *stage->program, run.bucketed, inputs, stream,
      [&](const auto& padded) { TuneAgain(*stage->program, padded, stream); });
  return Keep({bucket.key(), {stage}, bucket.box().ToString()}, stream);
}

bool Engine::RunInSymbolicStages(const std::vector<TensorView>& inputs, bool keeps_sizes,
                                 const RunOrder::Turn& turn, cudaStream_t stream, const Use& use,
                                 bool tune) {
  std::optional<Buckets::Start> start =
      state_.empty() ? buckets_->StartFor(inputs, keeps_sizes) : std::nullopt;
  std::optional<StageInRun> run = start ? symbolic_stages_->First(std::move(*start)) : std::nullopt;
  Gpu* const gpu = backend_.gpu();
  if (run && gpu != nullptr && run->stage->is_awaited()) {
    RefuseCapture(stream, "data decides the model's shapes or branches");
    // An earlier run's bad index must not be taken for this one's.
    if (options_.async) Synchronize(stream);
    gpu->CheckFault({});
  }
  bool is_repeatable = true;
  int kernels = 0;
  try {
    for (std::vector<TensorView> slots = inputs; run;) {
      const SymbolicStage& stage = *run->stage;
      if (!stage.model->graph().outputs().empty()) {
        std::vector<TensorView> own = SlotsAt(slots, stage.wiring.inputs);
        Trace& trace = TraceOf(*run, own, stream, tune);
        Program& program = *trace.stages[0]->program;
        traces_.MarkAsUsed(trace);
        turn.Uses(trace.stages[0]);
        if (stage.is_awaited() && !awaited_stages_.Run(*run, program, own, padded_runner_, stream))
          return false;
        if (stage.is_last()) {
          is_repeatable = !stage.is_awaited() && stage.model->has_indices_into_free_sizes() &&
                          !options_.async && !turn.is_captured();
          LastStage last{trace, program, std::move(own), turn, run->bucketed, stage.is_awaited()};
          use(last);
          kernels_of_earlier_stages_ = kernels;
          return true;
        }
        kernels += CountKernelsOf(program);
        std::ranges::move(awaited_stages_.Unpad(*run, stream), std::back_inserter(slots));
      }
      const Tensor reply = ReadSlot(slots[*stage.wiring.asked], gpu, stream);
      if (gpu != nullptr) gpu->CheckFault({});
      run = symbolic_stages_->Next(*run, reply);
    }
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInternal || !is_repeatable) throw;
  }
  return false;
}

void Engine::RunWith(std::vector<TensorView> inputs, std::optional<BucketedRun> bucketed,
                     const RunOrder::Turn& turn, cudaStream_t stream, const Use& use, bool tune) {
  state_.AddData(inputs, bucketed ? &bucketed->bucket->ports() : nullptr, stream);
  std::optional<StagedRun> run;
  Trace& trace = bucketed ? TraceOf(*bucketed->bucket, stream)
                          : RunToLastStage(inputs, run.emplace(inputs, backend_, stream), tune);
  traces_.MarkAsUsed(trace);
  const std::shared_ptr<const Stage>& last = trace.stages.back();
  turn.Uses(last);
  LastStage stage{trace, *last->program, run ? run->InputsOf(*last) : std::move(inputs), turn,
                  std::move(bucketed)};
  use(stage);
}

std::optional<PortBuffers> Engine::Finish(LastStage& last, const std::vector<TensorView>& outputs,
                                          cudaStream_t stream) {
  const absl::Cleanup draw_anew = [this] { backend_.NextSeed(); };
  if (last.has_run) {
    awaited_stages_.CopyTo(outputs, stream);
    return std::nullopt;
  }
  if (state_.empty() && !last.bucketed) return last.program.Run(last.inputs, outputs, stream);
  const Bucket::Ports* padded = last.bucketed ? &last.bucketed->bucket->ports() : nullptr;
  std::vector<TensorView> targets = state_.Receive(outputs, last.program, padded, stream);
  if (last.bucketed) {
    padded_runner_.Run(last.program, *last.bucketed, std::move(last.inputs), std::move(targets),
                       state_.stored(), stream);
  } else {
    last.program.Run(last.inputs, targets, stream);
  }
  state_.Commit(last.output_types(), padded, outputs, stream);
  return std::nullopt;
}

std::vector<NamedTensor> Engine::FinishIntoNew(LastStage& last, const Allocator& allocate,
                                               bool on_device, cudaStream_t stream) {
  std::vector<Port> ports;
  std::vector<Type> types;
  Slots positions;
  for (size_t i = 0; i < last.output_types().size(); ++i) {
    if (state_.Carries(i)) continue;
    ports.push_back({model_->outputs()[i].name});
    types.push_back(last.output_types()[i]);
    positions.push_back(i);
  }
  std::vector<NamedTensor> outputs = allocate(ports, types);
  std::vector<TensorView> views(last.output_types().size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    views[positions[i]] = TensorView::Of(outputs[i]);
    views[positions[i]].on_device = on_device;
  }
  Finish(last, views, stream);
  return outputs;
}

void Engine::ResetState() {
  const std::scoped_lock lock(mutex_);
  state_.Reset();
}

void Engine::ReleaseMemory() {
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  const auto scope = backend_.Enter();
  order_.Wait();
  traces_ = TraceCache();
  *staging_ = {};
  padded_runner_.ReleaseMemory();
  awaited_stages_.ReleaseMemory();
  if (backend_.gpu() == nullptr) return;
  FreeWhatDeadGraphsKept();
  backend_.gpu()->ReleaseMemory();
}

bool Engine::Repeat(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                    cudaStream_t stream) {
  backend_.ExpectGpuNotLost();
  const std::scoped_lock lock(mutex_);
  Trace* trace = traces_.FindByLastCall(inputs, outputs);
  if (trace == nullptr) return false;
  traces_.MarkAsUsed(*trace);
  const RunOrder::Turn turn(order_, stream);
  if (turn.is_captured() || !trace->stages[0]->program->RunInPlace(trace->last_call->ports, stream))
    return false;
  backend_.NextSeed();
  return true;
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
  int kernels = kernels_of_earlier_stages_;
  for (const auto& stage : traces_.latest()->stages)
    kernels += stage->program ? CountKernelsOf(*stage->program) : 0;
  return kernels;
}

int Engine::CountPlans() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(traces_.size());
}

std::optional<std::string> Engine::LastBucket() const {
  const std::scoped_lock lock(mutex_);
  return traces_.latest() == nullptr ? std::nullopt : traces_.latest()->bucket;
}

int Engine::CountLoadedKernels() const {
  if (backend_.gpu() == nullptr) return 0;
  const auto lock = backend_.gpu()->LockForLoading();
  return backend_.gpu()->kernels().size();
}

std::vector<Type> Engine::OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<Type> types;
  WithProgram(inputs, stream, [&](LastStage& last) { types = last.output_types(); });
  return types;
}

void Engine::Run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                 cudaStream_t stream) {
  if (Repeat(inputs, outputs, stream)) return;
  CallInPlace call{{inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}};
  const std::vector<TensorView> buffers = MatchPorts(model_->outputs(), call.outputs, "output");
  WithProgram(call.inputs, stream, [&](LastStage& last) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      const Type& expected = last.output_types()[i];
      if (buffers[i].is_given() ? buffers[i].type() == expected : state_.Carries(i)) continue;
      throw InvalidInput("output ", Quoted(model_->outputs()[i].name), " is ",
                         buffers[i].is_given() ? buffers[i].type().ToString() : "missing",
                         ", expected ", expected);
    }
    std::optional<PortBuffers> ports = Finish(last, buffers, stream);
    // With more stages, the inputs' values choose the plan.
    if (last.trace.stages.size() > 1 || !ports) return;
    call.ports = std::move(*ports);
    traces_.SetLastCall(last.trace, std::move(call));
  });
}

std::vector<NamedTensor> Engine::Run(const std::vector<TensorView>& inputs, cudaStream_t stream) {
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](LastStage& last) {
    outputs = FinishIntoNew(last, AllocateOnHost, /*on_device=*/false, stream);
  });
  return outputs;
}

void Engine::RunPlacing(const std::vector<TensorView>& inputs, PlaceOutput place,
                        cudaStream_t stream) {
  // A run that is repeated for a better error asks only once.
  std::vector<TensorView> outputs(model_->outputs().size());
  WithProgram(inputs, stream, [&](LastStage& last) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is_given() && !state_.Carries(i))
        outputs[i] = place(i, last.output_types()[i]);
    }
    Finish(last, outputs, stream);
  });
}

std::vector<NamedTensor> Engine::RunToDevice(const std::vector<TensorView>& inputs,
                                             cudaStream_t stream) {
  if (backend_.gpu() == nullptr)
    throw InvalidInput("the outputs cannot be in GPU memory, since the device is the CPU");
  std::vector<NamedTensor> outputs;
  WithProgram(inputs, stream, [&](LastStage& last) {
    outputs = FinishIntoNew(last, AllocateOnGpu, /*on_device=*/true, stream);
    if (!last.turn.is_captured()) return Synchronize(stream);
    last.turn.Uses(std::make_shared<std::vector<NamedTensor>>(outputs));
  });
  return outputs;
}

}  // namespace opf
