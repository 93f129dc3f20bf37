#include "engine/plan_file/plans.h"

#include <algorithm>

#include "engine/inputs/read_files.h"
#include "engine/plan_file/cross_compile.h"
#include "frontend/model/own_files.h"
#include "support/error.h"
#include "support/json.h"
#include "support/option_spelling.h"
#include "support/pending_file.h"

namespace opf {
namespace {

constexpr const char* kTargetFact = "target";

// What an input that overrides its default is compiled with, where only its shape is known.
Tensor StandInFor(const Port& port, const Ints& sizes) {
  if (port.default_value.sizes() == sizes) return port.default_value;
  return Tensor::Of(port.type.dtype, sizes, Ints(Product(sizes), 0));
}

// With made-up values where only a shape was kept.
std::vector<NamedTensor> ExamplesOf(const PlanFile& plan) {
  std::vector<NamedTensor> known;
  for (const auto& [name, tensor] : plan.examples) {
    const Port& port = *std::ranges::find(plan.model->inputs(), name, &Port::name);
    if (tensor.data() != nullptr) {
      known.push_back({name, tensor});
    } else if (port.default_value.has_value()) {
      known.push_back({name, StandInFor(port, tensor.sizes())});
    }
  }
  return CompleteInputs(*plan.model, SizedOptionsOf(plan), ViewsOf(known));
}

// Made-up values would lead to other stages than those that the plan has.
std::vector<NamedTensor> InputsToLoadWith(const PlanFile& plan) {
  return plan.depends_on_data ? std::vector<NamedTensor>() : ExamplesOf(plan);
}

bool DependsOnData(const SourceModel& model, const Options& options,
                   const std::vector<NamedTensor>& inputs) {
  const std::vector<TensorView> matched = MatchPorts(model.inputs(), ViewsOf(inputs), "input");
  return Import(model, BindInputs(model, options, matched)).depends_on_data;
}

// These two give `plan` the artifacts that `inputs` need, and count the kernels.
int CompileForTarget(PlanFile& plan, const Options& options,
                     const std::vector<NamedTensor>& inputs) {
  const auto used = std::make_shared<Artifacts>();
  const std::shared_ptr<ArtifactStore> store = StoreOf(plan, used.get());
  store->Note(kTargetFact, options.target);
  const int kernels =
      CrossCompile(plan.model, options, ViewsOf(inputs), plan.depends_on_data, *store);
  plan.artifacts = used;
  return kernels;
}

int CompileHere(PlanFile& plan, const Options& options, const std::vector<NamedTensor>& inputs) {
  const auto compile = [&](const std::vector<TensorView>& examples) {
    const auto used = std::make_shared<Artifacts>();
    Engine engine(plan.model, options, examples, StoreOf(plan, used.get()));
    if (examples.size() < inputs.size()) engine.OutputTypes(ViewsOf(inputs), nullptr);
    plan.artifacts = used;
    return engine.CountKernels();
  };
  compile(ViewsOf(inputs));
  // This is what loading, and then a first run, will do. It has no use for the candidates that
  // lost.
  return compile(plan.depends_on_data ? std::vector<TensorView>() : ViewsOf(inputs));
}

// Returns the number of kernels.
int FillPlan(PlanFile& plan, const Options& options, const std::vector<TensorView>& examples) {
  const bool renews = examples.empty() && !plan.examples.empty();
  const std::vector<NamedTensor> inputs =
      renews ? ExamplesOf(plan) : CompleteInputs(*plan.model, options, examples);
  plan.depends_on_data = DependsOnData(*plan.model, options, inputs);
  if (plan.depends_on_data && !renews && examples.size() < inputs.size()) {
    throw InvalidInput(
        "data decides this model's shapes or branches, so its plan needs an example of every input",
        IfCommandLine(", as with --inputs DIR"));
  }
  plan.examples.clear();
  for (const auto& [name, tensor] : inputs)
    plan.examples.push_back({name, Tensor(tensor.dtype(), tensor.sizes(), nullptr)});
  return options.target.empty() ? CompileHere(plan, options, inputs)
                                : CompileForTarget(plan, options, inputs);
}

Options WithPlanSettings(Options options, const PlanFile& plan) {
  for (const auto& [name, value] : plan.settings) options.Set(name, value);
  return options;
}

// Null unless the plan was made for a target, in place of a device.
const std::string* TargetOf(const PlanFile& plan) {
  if (!plan.artifacts) return nullptr;
  const auto found = plan.artifacts->facts.find(kTargetFact);
  return found == plan.artifacts->facts.end() ? nullptr : &found->second;
}

bool StandsInFor(const Backend& backend, const DeviceDescription& target) {
  return backend.gpu() != nullptr && backend.target().capability == target.capability &&
         backend.target().multiprocessors == target.multiprocessors;
}

}  // namespace

std::shared_ptr<ArtifactStore> StoreOf(const PlanFile& plan, Artifacts* used) {
  auto store = std::make_shared<ArtifactStore>(
      plan.artifacts ? plan.artifacts : std::make_shared<Artifacts>(), used, plan.SettingsText());
  store->Note("opfuse", OPFUSE_VERSION);
  return store;
}

PlanFile WithSettings(PlanFile plan, const Settings& settings) {
  for (const auto& [name, value] : settings) {
    plan.settings.emplace_back(name, value);
    if (name == "dim" || name == "shape") plan.examples.clear();
  }
  return plan;
}

Options OptionsOf(const PlanFile& plan) {
  Options defaults;
  defaults.memory.allocator = plan.allocator;
  if (const std::string* target = TargetOf(plan)) {
    defaults.Set("target", *target);
    defaults.tune = false;
  }
  return WithPlanSettings(std::move(defaults), plan);
}

Options SizedOptionsOf(const PlanFile& plan) {
  Options options = OptionsOf(plan);
  for (const auto& [name, tensor] : plan.examples) options.pinned.shapes[name] = tensor.sizes();
  return options;
}

LoadedEngine::LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples)
    : LoadedEngine(plan, plan.examples.empty() ? examples : ViewsOf(InputsToLoadWith(plan)),
                   StoreOf(plan)) {}

LoadedEngine::LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples,
                           const std::shared_ptr<ArtifactStore>& store)
    : Engine(plan.model, OptionsOf(plan), examples, store) {
  if (!plan.artifacts) return;
  differences_ = store->Differences();
  const std::string* target = TargetOf(plan);
  if (target == nullptr || StandsInFor(backend(), DescribeTarget(*target))) return;
  differences_->insert(differences_->begin(),
                       absl::StrCat("its target was ", Quoted(*target), " and the device is ",
                                    Quoted(backend().name())));
}

std::string WritePlan(const PlanFile& request, const std::vector<TensorView>& examples,
                      const Path& path) {
  // The target that an old plan had does not count, so renewing one on a GPU tunes it.
  const Options options = WithPlanSettings({}, request);
  const std::vector<Path> own = FilesOf(*request.model);
  const bool is_plan_file = request.artifacts && !own.empty();
  CheckOutputs({path}, *request.model, options,
               is_plan_file ? std::optional(own.front()) : std::nullopt);
  CheckWritable(path);
  PlanFile plan = request;
  const int kernels = FillPlan(plan, options, examples);
  return Dump({{"output", path.string()},
               {"bytes", WritePlanFile(plan, path)},
               {"device", options.target.empty() ? plan.artifacts->facts.at("device")
                                                 : DescribeTarget(options.target).name},
               {"kernels", kernels},
               {"cubins", plan.artifacts->kernels.size()},
               {"choices", plan.artifacts->choices.size()}});
}

}  // namespace opf
