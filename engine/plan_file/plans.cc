#include "engine/plan_file/plans.h"

#include <algorithm>

#include "support/error.h"
#include "support/json.h"

namespace opf {
namespace {

// These are up to the process that loads a plan.
bool IsOfTheProcess(const Settings::value_type& setting) {
  const std::string& name = setting.first;
  return name == "device" || name == "target" || name == "async" || name == "progress";
}

// With random values where only a shape was kept.
std::vector<NamedTensor> ExamplesOf(const PlanFile& plan) {
  std::vector<TensorView> kept = ViewsOf(plan.examples);
  std::erase_if(kept, [](const TensorView& view) { return view.data == nullptr; });
  return CompleteInputs(*plan.model, SizedOptionsOf(plan), kept);
}

// A user's data goes into the file only if the plan depends on it.
std::vector<NamedTensor> ExamplesToKeep(const SourceModel& model, const Options& options,
                                        std::vector<NamedTensor> inputs, size_t given) {
  const std::vector<TensorView> matched = MatchPorts(model.inputs(), ViewsOf(inputs), "input");
  if (Import(model, BindInputs(model, options, matched)).depends_on_data) {
    if (given == inputs.size()) return inputs;
    throw InvalidInput(
        "data decides this model's shapes or branches, so its plan needs an example of every "
        "input, as with --inputs DIR");
  }
  for (auto& [name, tensor] : inputs) {
    if (!std::ranges::find(model.inputs(), name, &Port::name)->default_value.has_value())
      tensor = Tensor(tensor.dtype(), tensor.sizes(), nullptr);
  }
  return inputs;
}

void RefuseToReplace(const SourceModel& model, const Path& output) {
  std::vector<Path> files = model.data_files();
  if (model.path()) files.push_back(*model.path());
  for (const Path& file : files) {
    if (std::error_code absent; equivalent(file, output, absent))
      throw InvalidInput(Quoted(output.string()), " is the model's own file; name another");
  }
}

}  // namespace

std::shared_ptr<ArtifactStore> StoreOf(const std::shared_ptr<const Artifacts>& shipped,
                                       Artifacts* used) {
  auto store =
      std::make_shared<ArtifactStore>(shipped ? shipped : std::make_shared<Artifacts>(), used);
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
  Options options;
  for (const auto& [name, value] : plan.settings) options.Set(name, value);
  return options;
}

Options SizedOptionsOf(const PlanFile& plan) {
  Options options = OptionsOf(plan);
  for (const auto& [name, tensor] : plan.examples) options.pinned.shapes[name] = tensor.sizes();
  return options;
}

LoadedEngine::LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples)
    : LoadedEngine(plan, plan.examples.empty() ? examples : ViewsOf(ExamplesOf(plan)),
                   StoreOf(plan.artifacts)) {}

LoadedEngine::LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples,
                           const std::shared_ptr<ArtifactStore>& store)
    : Engine(plan.model, OptionsOf(plan), examples, store) {
  if (plan.artifacts) differences_ = store->Differences();
}

std::string WritePlan(const PlanFile& request, const std::vector<TensorView>& examples,
                      const Path& path) {
  RefuseToReplace(request.model_as_loaded(), path);
  PendingFile(path).Close();  // Tuning is slow, so a bad path should fail before it.
  const Options options = OptionsOf(request);
  const bool keeps_examples = examples.empty() && !request.examples.empty();
  const std::vector<NamedTensor> inputs =
      keeps_examples ? ExamplesOf(request) : CompleteInputs(*request.model, options, examples);
  PlanFile plan = request;
  if (!keeps_examples)
    plan.examples = ExamplesToKeep(*request.model, options, inputs, examples.size());
  std::erase_if(plan.settings, IsOfTheProcess);

  int kernels = 0;
  const auto compile = [&] {
    const auto used = std::make_shared<Artifacts>();
    const Engine engine(plan.model, options, ViewsOf(inputs), StoreOf(plan.artifacts, used.get()));
    kernels = engine.CountKernels();
    plan.artifacts = used;
  };
  compile();
  // This is what loading will do. It has no use for the candidates that lost, and without them it
  // may share a kernel between other sizes.
  compile();
  return Dump({{"output", path.string()},
               {"bytes", WritePlanFile(plan, path)},
               {"device", plan.artifacts->facts.at("device")},
               {"kernels", kernels},
               {"cubins", plan.artifacts->kernels.size()},
               {"choices", plan.artifacts->choices.size()}});
}

}  // namespace opf
