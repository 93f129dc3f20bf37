#include "provider.h"

#include <algorithm>

#include "ep_context.h"
#include "partition.h"
#include "subgraph.h"

namespace opfuse::provider {
namespace {

// Only a nested graph does. Version 1.23 has no other way to tell.
bool ReadsOuterValues(Ort::ConstGraph graph) {
  return std::ranges::any_of(graph.GetNodes(), [](Ort::ConstNode node) {
    return std::ranges::any_of(Present(node.GetInputs()), &Ort::ConstValueInfo::IsFromOuterScope);
  });
}

}  // namespace

Provider::Provider(SessionSettings settings, const OrtLogger* logger)
    : OrtEp{.ort_version_supported = kApiVersion}, settings_(std::move(settings)), logger_(logger) {
  const std::string warning = CheckDevice(settings_.options).value();
  if (!warning.empty() && !(settings_.writes_ep_context && settings_.Has("target"))) {
    claims_nodes_ = false;
    Warn("opfuse leaves every node to ONNX Runtime: " + warning);
  }
  if (warning.empty()) settings_.RunWhereTheMemoryIs();
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return Guarded([&] { static_cast<Provider*>(self)->Claim(Ort::ConstGraph(graph), support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, size_t count,
               OrtNodeComputeInfo** fused, OrtNode** saved) noexcept {
    return Guarded([&] {
      for (size_t i = 0; i < count; ++i) {
        fused[i] = static_cast<Provider*>(self)->Fuse(Ort::ConstGraph(graphs[i]),
                                                      Ort::ConstNode(nodes[i]), saved, i);
      }
    });
  };
  // They go with the provider.
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
}

void Provider::Warn(const std::string& message) const {
  ORT_CXX_LOG(logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str());
}

void Provider::Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const {
  if (!claims_nodes_) return;
  // It gives the fused nodes of two graphs the same names, and then fails.
  if (minor_version == 23 && (!fused_.empty() || ReadsOuterValues(graph))) return;
  // ONNX Runtime writes EPContext nodes only into the main graph.
  if (settings_.writes_ep_context && graph.GetParentNode() != nullptr) return;
  const auto fuse = [&](const Group& group, bool has_own_weights) {
    const OrtNodeFusionOptions fusion{.ort_version_supported = kApiVersion,
                                      .drop_constant_initializers = has_own_weights};
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, group.data(),
                                                                        group.size(), &fusion));
  };
  const auto on_declined = [&](Ort::ConstNode node, const std::string& why) {
    if (HoldsPlan(node)) return fuse({node}, /*has_own_weights=*/false);
    const std::string message =
        "opfuse leaves " + node.GetOperatorType() + " '" + node.GetName() + "': " + why;
    ORT_CXX_LOG(logger_, ORT_LOGGING_LEVEL_INFO, message.c_str());
  };
  for (const Group& group : Partition(graph, settings_, on_declined))
    fuse(group, /*has_own_weights=*/true);
}

FusedNode* Provider::Fuse(Ort::ConstGraph graph, Ort::ConstNode node, OrtNode** saved,
                          size_t index) {
  const std::vector<Ort::ConstNode> nodes = graph.GetNodes();
  if (HoldsPlan(nodes.at(0))) return LoadPlan(nodes[0], graph, node);
  Model model = ModelOf({nodes, node.GetInputs(), node.GetOutputs(), settings_.SizedDims()}, graph);
  if (settings_.writes_ep_context) {
    WrittenPlan written = WritePlan(model, node, graph, settings_);
    saved[index] = written.node.release();
    model = written.plan;
  }
  return &fused_.emplace_back(std::move(model), settings_, node, node);
}

FusedNode* Provider::LoadPlan(Ort::ConstNode source, Ort::ConstGraph graph, Ort::ConstNode node) {
  if (settings_.writes_ep_context)
    throw Error(OPFUSE_INVALID_INPUT, "the model has opfuse's EPContext nodes already");
  FusedNode& fused =
      fused_.emplace_back(ReadPlan(source, graph, settings_), settings_, source, node);
  if (const auto warning = plugin::RebuildWarning(fused.contexts().Compile())) Warn(*warning);
  return &fused;
}

}  // namespace opfuse::provider
