#include "diagnostics/compare/reproducer.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "engine/inputs/read_files.h"
#include "frontend/export/excerpt.h"
#include "frontend/tensors/tensor_files.h"
#include "support/error.h"
#include "support/pending_file.h"

namespace opf {
namespace {

// The values that follow from the inputs of a run, by their ONNX names. Constants must stay
// constants, because rewrites depend on them.
std::map<std::string, Value*> VaryingValues(const Graph& graph, const Sample& sample) {
  absl::flat_hash_set<const Value*> varying;
  std::map<std::string, Value*> named;
  for (const Node& node : graph.nodes()) {
    const bool varies =
        node.op == Op::kInput
            ? std::ranges::count(sample, node.result()->name, &NamedTensor::name) > 0
            : std::ranges::any_of(node.operands,
                                  [&](auto* value) { return varying.contains(value); });
    for (Value* result : varies ? node.result_values() : std::vector<Value*>()) {
      varying.insert(result);
      if (IsComputable(result->dtype())) named.emplace(result->name, result);
    }
  }
  return named;
}

Sample ValuesReadBy(const SourceModel& excerpt, const Referee& referee) {
  Graph graph = referee.Import();
  const std::map<std::string, Value*> values = VaryingValues(graph, referee.samples()[0]);
  for (const Port& port : excerpt.inputs()) graph.AddOutput(values.at(port.name));
  Options options = referee.UnfusedOptions();
  options.tune = false;
  const Backend& backend = referee.backend();
  const std::vector<Tensor> results =
      Program(std::move(graph), options, backend)
          .Run(referee.Matched(referee.samples()[0]),
               backend.gpu() != nullptr ? backend.gpu()->stream() : nullptr);
  Sample inputs;
  for (const Tensor& tensor : std::span(results).last(excerpt.inputs().size()))
    inputs.push_back({excerpt.inputs()[inputs.size()].name, tensor});
  return inputs;
}

Options OptionsOfExcerpt(const SourceModel& excerpt, Options options) {
  options.tune = false;
  options.pinned = {};
  options.ranges.clear();
  Switches& switches = options.passes.switches;
  switches.most_decisions.reset();
  for (NodeNames* names : {&switches.isolated, &switches.in_fp32}) {
    std::erase_if(names->patterns, [&](const std::string& pattern) {
      return !NodeNames{{pattern}}.IncludesAny(excerpt.nodes());
    });
  }
  return options;
}

std::vector<std::string> FlagsOfExcerpt(const Options& options, bool expects_unfused) {
  const std::string folder = options.reproducer.string();
  std::vector<std::string> flags = {"--inputs", folder, "--no-tune"};
  if (expects_unfused) flags.insert(flags.end(), {"--expected", folder});
  if (expects_unfused && options.expected.tolerance)
    flags.insert(flags.end(), {"--tolerance", absl::StrCat(*options.expected.tolerance)});
  for (const std::string& node : options.passes.switches.isolated.patterns)
    flags.insert(flags.end(), {"--isolate", node});
  for (const std::string& node : options.passes.switches.in_fp32.patterns)
    flags.insert(flags.end(), {"--keep-fp32", node});
  return flags;
}

// Also writes its inputs and its expected outputs, if it does.
bool ShowsMismatch(const SourceModel& excerpt, const Sample& inputs, const Options& options,
                   bool expects_unfused, const Readers& readers) {
  Referee referee(excerpt, options, ViewsOf(inputs));
  Program unfused = referee.Build(referee.UnfusedOptions());
  referee.SetUnfused(referee.RunPooled(unfused));
  const ExpectedResults expected{referee.unfused()};
  if (!Mismatches(referee, options, expects_unfused ? &expected : nullptr)) return false;
  WriteInputFolder(inputs, options.reproducer, readers);
  if (!expects_unfused) return true;
  Sample outputs;
  for (size_t i = 0; const Port& port : excerpt.outputs()) {
    outputs.push_back({port.name, expected.pooled[i].Reshaped(referee.output_types()[i].sizes())});
    ++i;
  }
  WriteOutputFolder(outputs, options.reproducer, "pb", readers);
  return true;
}

std::set<int> WithNeighbours(const SourceModel& model, const std::set<int>& positions) {
  const std::map<std::string, int> writers = WritersIn(model);
  std::set<int> grown = positions;
  for (const auto& node : model.nodes()) {
    for (const std::string& name : NamesReadBy(*node)) {
      const auto writer = writers.find(name);
      if (writer == writers.end() || model.nodes()[writer->second]->op_type == "Constant") continue;
      if (positions.contains(writer->second) || positions.contains(node->position))
        grown.insert({writer->second, node->position});
    }
  }
  return grown;
}

}  // namespace

void CheckReproducerFolder(const Path& folder) {
  if (exists(folder) && !(is_directory(folder) && is_empty(folder))) {
    throw InvalidInput("reproducer: ", Quoted(folder.string()),
                       " exists, and is not an empty folder");
  }
}

std::optional<Reproducer> WriteReproducer(const Referee& referee, const Origins& nodes,
                                          bool expects_unfused) {
  constexpr int kMostHops = 32;
  const SourceModel& model = referee.model();
  std::map<std::string, Type> cuts;
  for (const Graph graph = referee.Import();
       const auto& [name, value] : VaryingValues(graph, referee.samples()[0])) {
    cuts[name] = value->type;
  }
  // It holds weights, and values computed from the inputs.
  const Readers readers = Readers::Of(FilesRead(model, referee.options()));
  std::set<int> positions;
  for (const auto& node : nodes) positions.insert(node->position);
  for (int hops = 1; hops <= kMostHops; hops *= 2) {
    const std::string bytes = Excerpt(model, positions, cuts);
    const auto excerpt = SourceModel::FromBytes(bytes);
    const Options options = OptionsOfExcerpt(*excerpt, referee.options());
    if (ShowsMismatch(*excerpt, ValuesReadBy(*excerpt, referee), options, expects_unfused,
                      readers)) {
      const Path path = options.reproducer / "model.onnx";
      WriteFile(path, bytes, readers);
      return Reproducer{path, excerpt->nodes(), FlagsOfExcerpt(options, expects_unfused)};
    }
    const size_t tried = positions.size();
    for (int hop = 0; hop < hops; ++hop) positions = WithNeighbours(model, positions);
    if (positions.size() == tried) break;
  }
  return std::nullopt;
}

}  // namespace opf
