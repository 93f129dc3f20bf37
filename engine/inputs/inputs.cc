#include "engine/inputs/inputs.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_join.h"
#include "engine/inputs/random_inputs.h"
#include "engine/pipelines.h"
#include "engine/staging/stages.h"
#include "ir/eval/evaluator.h"
#include "passes/rewrite/lower.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

size_t FindPort(const std::vector<Port>& ports, const std::string& name, size_t position,
                std::string_view role) {
  if (name.empty()) {
    if (position < ports.size()) return position;
    throw InvalidInput("the model has only ", ports.size(), " ", role, "s");
  }
  const auto port = std::ranges::find(ports, name, &Port::name);
  if (port != ports.end()) return port - ports.begin();
  const auto quote = [](std::string* out, const Port& known) { *out += Quoted(known.name); };
  throw InvalidInput("the model has no ", role, " ", Quoted(name), "; it has ",
                     ports.empty() ? "none" : absl::StrJoin(ports, ", ", quote));
}

void CheckView(const TensorView& view, const Port& port, std::string_view role) {
  const auto what = [&] { return absl::StrCat(role, " ", Quoted(port.name)); };
  if (view.dtype != port.type.dtype)
    throw InvalidInput(what(), " is ", view.type(), ", expected ", port.type);
  if (std::ranges::any_of(view.sizes, [](int64_t size) { return size < 0; })) {
    throw InvalidInput(what(), " has a negative dimension: ", view.type());
  }
  if (view.data == nullptr && Product(view.sizes) > 0) throw InvalidInput(what(), " has no data");
}

void BindRanges(const SourceModel& model, const Options& options, Bindings& bindings) {
  const std::vector<Type> types = BindInputTypes(model, bindings);
  for (const auto& [name, range] : options.ranges) {
    int64_t size = range.typical;
    for (size_t i = 0; i < types.size(); ++i) {
      const Shape& declared = model.inputs()[i].type.shape;
      const auto axis = std::ranges::find(declared, Dim::Symbol(name));
      if (axis == declared.end()) continue;
      if (const Dim& bound = types[i].shape[axis - declared.begin()]; bound.is_constant())
        size = bound.constant();
    }
    if (size < range.least || size > range.most) {
      throw InvalidInput("the dimension ", Quoted(name), " is ", size, ", outside its range of ",
                         range.least, " to ", range.most);
    }
    bindings.dims[name] = size;
  }
}

// Answers an import's questions with the CPU evaluator.
class HostOracle {
 public:
  HostOracle(const std::vector<TensorView>& inputs, uint64_t seed)
      : seed_(seed * inputs.size()), run_seed_(seed) {
    for (const TensorView& input : inputs) {
      slots_.push_back(input.is_given() ? input.AsTensor() : Tensor());
    }
  }

  Reply operator()(const Question& question) {
    StageGraph stage = cutter_.Cut(question);
    const Wiring& wiring = stage.wiring;
    PassContext context;
    RunPasses({LowerPass()}, stage.graph, context);
    const std::vector<Tensor> outputs =
        Evaluate(stage.graph, Read(wiring.inputs, stage.graph.inputs(), question), {}, run_seed_);
    slots_.insert(slots_.end(), outputs.begin(), outputs.end());
    return Read({*wiring.asked}, {question.value}, question)[0];
  }

 private:
  std::vector<Tensor> Read(const Slots& slots, const std::vector<Value*>& values,
                           const Question& question) {
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < slots.size(); ++i) {
      Tensor& tensor = slots_[slots[i]];
      if (!tensor.has_value()) tensor = MakeUp(values[i], seed_ + slots[i], question);
      tensors.push_back(tensor);
    }
    return tensors;
  }

  // Any data can choose a branch or be searched, but random sizes would rarely fit.
  static Tensor MakeUp(const Value* input, uint64_t seed, const Question& question) {
    const bool asks_sizes =
        question.kind != Question::Kind::kCount && question.value->dtype() != DType::kBool;
    if (asks_sizes && input->type.rank() <= 1) {
      throw InvalidInput("input ", Quoted(input->name), " decides a shape, so it must be given",
                         IfCommandLine(absl::StrCat(", as with --input ", input->name, "=FILE")));
    }
    return RandomValueFor(input, seed);
  }

  uint64_t seed_;
  uint64_t run_seed_;
  StageCutter cutter_;
  std::vector<Tensor> slots_;
};

}  // namespace

TensorView TensorView::Of(const NamedTensor& named) {
  return {named.name, named.tensor.dtype(), named.tensor.sizes(),
          const_cast<std::byte*>(named.tensor.data())};
}

Tensor TensorView::AsTensor() const {
  if (on_device) throw InvalidInput(Quoted(name), " is in GPU memory, where host memory is needed");
  if (std::bit_cast<intptr_t>(data) % std::max(ByteWidth(dtype), 1) != 0)
    return Tensor::CopyOf(dtype, sizes, data);
  return {dtype, sizes, std::shared_ptr<const void>(std::shared_ptr<void>(), data)};
}

std::vector<TensorView> ViewsOf(const std::vector<NamedTensor>& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const NamedTensor& named : tensors) views.push_back(TensorView::Of(named));
  return views;
}

std::vector<TensorView> MatchPorts(const std::vector<Port>& ports,
                                   const std::vector<TensorView>& views, std::string_view role) {
  std::vector<TensorView> matched(ports.size());
  for (size_t i = 0; i < views.size(); ++i) {
    // A model may list one output twice.
    const bool in_place =
        i < ports.size() && ports[i].name == views[i].name && !matched[i].is_given();
    const size_t port = in_place ? i : FindPort(ports, views[i].name, i, role);
    if (matched[port].is_given())
      throw InvalidInput(role, " ", Quoted(ports[port].name), " is given twice");
    CheckView(views[i], ports[port], role);
    matched[port] = views[i];
    matched[port].name = ports[port].name;
  }
  return matched;
}

Bindings BindInputs(const SourceModel& model, const Options& options,
                    const std::vector<TensorView>& inputs) {
  CheckNodeNames(options.passes.switches, model.nodes());
  Bindings bindings = options.pinned;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = model.inputs()[i];
    if (inputs[i].is_given()) {
      const Ints& pinned = bindings.shapes.emplace(port.name, inputs[i].sizes).first->second;
      if (pinned != inputs[i].sizes) {
        throw InvalidInput("input ", Quoted(port.name), " has the shape ",
                           ToString(inputs[i].sizes), ", but its shape is fixed as ",
                           ToString(pinned));
      }
    } else if (port.default_value.has_value()) {
      bindings.values[port.name] = port.default_value;
    }
  }
  if (!options.ranges.empty()) BindRanges(model, options, bindings);
  return bindings;
}

Graph ImportFor(const SourceModel& model, const Options& options,
                const std::vector<TensorView>& inputs, FloatTypes floats) {
  const std::vector<TensorView> matched = MatchPorts(model.inputs(), inputs, "input");
  return ImportBound(model, BindInputs(model, options, matched), HostOracle(matched, options.seed),
                     floats);
}

std::vector<NamedTensor> CompleteInputs(const SourceModel& model, const Options& options,
                                        const std::vector<TensorView>& given) {
  const std::vector<TensorView> matched = MatchPorts(model.inputs(), given, "input");
  std::optional<Graph> graph;
  std::vector<NamedTensor> inputs;
  for (size_t i = 0; i < matched.size(); ++i) {
    const Port& port = model.inputs()[i];
    if (matched[i].is_given()) {
      inputs.push_back({port.name, matched[i].AsTensor()});
    } else if (!port.default_value.has_value()) {
      if (!graph) {
        PassContext context;
        RunPasses({LowerPass()}, graph.emplace(ImportFor(model, options, given)), context);
      }
      inputs.push_back(
          {port.name, RandomValueFor(graph->inputs()[i], options.seed * matched.size() + i)});
    }
  }
  return inputs;
}

}  // namespace opf
