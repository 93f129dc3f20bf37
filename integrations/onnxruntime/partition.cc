#include "partition.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "run_time_limits.h"
#include "subgraph.h"

namespace opfuse::provider {
namespace {

// Such a constant may give a shape or axes, where larger ones are weights.
bool IsSmallConstant(Ort::ConstValueInfo value) {
  constexpr size_t kMostElements = 256;
  return value.IsConstantInitializer() &&
         value.TypeInfo().GetTensorTypeAndShapeInfo().GetElementCount() <= kMostElements;
}

// It has a free size or rank, or is so small that its values may give a shape.
bool NeedsAGuess(Ort::ConstValueInfo value) {
  return SizesOf(value).size() <= 1 || !IsStatic(value);
}

// Only a run tells the free sizes and ranks, so these stand in for them.
Options TrialOptions(const Model& model) {
  constexpr int64_t kSize = 8;
  Options options = {{"target", "h100"}, {"products", "library"}, {"tune", "false"}};
  const Tensors inputs = model.Inputs().value();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool has_rank = opfuse_tensors_data(inputs.handle())[i].rank >= 0;
    const Tensor input = inputs[i];
    std::string sizes;
    for (const int64_t size : has_rank ? input.shape() : std::vector<int64_t>(4, -1))
      sizes += (sizes.empty() ? "" : ",") + std::to_string(size < 0 ? kSize : size);
    options.emplace_back("shape", input.name() + "=" + sizes);
  }
  return options;
}

// Asks opfuse to plan the node alone.
std::optional<std::string> WhyDeclined(Ort::ConstNode node, Ort::ConstGraph graph,
                                       const std::set<std::string>& outer_values) try {
  const char* provider = nullptr;
  Ort::ThrowOnError(Ort::GetApi().Node_GetEpName(node, &provider));
  if (provider != nullptr && *provider != '\0') return std::string(provider) + " has it";
  if (!node.GetSubgraphs().empty()) return "it holds subgraphs, whose nodes are offered apart";
  if (node.GetOperatorType() == "EPContext") return "it is compiled already";
  for (const std::string& output : NamesOf(node.GetOutputs())) {
    if (outer_values.contains(output))
      return "a nested graph reads its result, whose type an EPContext model would lose";
  }
  const RunTimeLimit limit = LimitOf(node);
  if (!limit.why_it_may_be_passed.empty()) return limit.why_it_may_be_passed;
  Subgraph alone{{node}, Present(node.GetInputs()), Present(node.GetOutputs())};
  std::erase_if(alone.inputs, IsSmallConstant);
  const Model model = ModelOf(alone, graph);
  const Result<Report> plan = model.Explain(TrialOptions(model));
  if (plan.ok()) return std::nullopt;
  // A standard operator that opfuse has in full may yet refuse what the trial made up.
  const bool may_be_the_trials = plan.error().code() == OPFUSE_INVALID_INPUT && !limit.exists &&
                                 node.GetDomain().empty() &&
                                 std::ranges::any_of(alone.inputs, NeedsAGuess);
  if (may_be_the_trials) return std::nullopt;
  return plan.error().what();
} catch (const std::exception& error) {
  return error.what();
}

std::set<std::string> ReadByNestedGraphs(Ort::ConstGraph graph) {
  std::set<std::string> names;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    for (const std::string& name : NamesOf(node.GetImplicitInputs())) names.insert(name);
  }
  return names;
}

std::vector<std::string> PackedValuesOf(Ort::ConstNode node) {
  std::vector<std::string> names;
  for (const auto& values : {Present(node.GetInputs()), Present(node.GetOutputs())}) {
    for (const Ort::ConstValueInfo& value : values) {
      const Ort::ConstTypeInfo type = value.TypeInfo();
      if (!value.IsConstantInitializer() && type != nullptr &&
          type.GetONNXType() == ONNX_TYPE_TENSOR &&
          type.GetTensorTypeAndShapeInfo().GetElementType() >= ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4)
        names.push_back(value.GetName());
    }
  }
  return names;
}

using Reasons = std::vector<std::optional<std::string>>;

// ONNX Runtime cannot copy these between the host and a GPU.
void KeepPackedValuesOnOneSide(const std::vector<Ort::ConstNode>& nodes, Reasons& why_declined) {
  std::set<std::string> on_host;
  for (size_t known = SIZE_MAX; std::exchange(known, on_host.size()) != on_host.size();) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      const std::vector<std::string> names = PackedValuesOf(nodes[i]);
      if (!why_declined[i] && std::ranges::find_first_of(names, on_host) != names.end())
        why_declined[i] = "it shares a packed value with a node of ONNX Runtime";
      if (why_declined[i]) on_host.insert(names.begin(), names.end());
    }
  }
}

}  // namespace

std::vector<Group> Partition(Ort::ConstGraph graph, const SessionSettings& settings,
                             const OnDeclined& on_declined) {
  // A node's wave counts how often a path to it passes from opfuse to ONNX Runtime.
  struct Source {
    int wave;
    bool is_taken;
  };
  std::map<std::string, Source> sources;
  std::map<int, Group> by_wave;
  const auto outer_values =
      settings.writes_ep_context ? ReadByNestedGraphs(graph) : std::set<std::string>();
  const std::vector<Ort::ConstNode> nodes = graph.GetNodes();
  Reasons why_declined;
  for (const Ort::ConstNode& node : nodes)
    why_declined.push_back(WhyDeclined(node, graph, outer_values));
  if (settings.memory_gpu) KeepPackedValuesOnOneSide(nodes, why_declined);
  for (size_t i = 0; const Ort::ConstNode& node : nodes) {
    const std::optional<std::string>& why = why_declined[i++];
    Source own{0, !why};
    for (const auto& inputs : {Present(node.GetInputs()), node.GetImplicitInputs()}) {
      for (const Ort::ConstValueInfo& input : inputs) {
        const auto found = sources.find(input.GetName());
        if (found == sources.end()) continue;
        const auto [wave, is_taken] = found->second;
        own.wave = std::max(own.wave, is_taken && !own.is_taken ? wave + 1 : wave);
      }
    }
    for (const Ort::ConstValueInfo& output : Present(node.GetOutputs()))
      sources[output.GetName()] = own;
    why ? on_declined(node, *why) : by_wave[own.wave].push_back(node);
  }
  std::vector<Group> groups;
  groups.reserve(by_wave.size());
  for (auto& [wave, group] : by_wave) groups.push_back(std::move(group));
  return groups;
}

}  // namespace opfuse::provider
