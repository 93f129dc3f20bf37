// opfuse as a plugin execution provider of ONNX Runtime. Tensors pass between the two in host
// memory, so it is offered for the CPU, and its option `device` chooses the GPU.
#include <algorithm>
#include <list>
#include <span>

#include "context_pool.h"
#include "ep_context.h"
#include "partition.h"
#include "subgraph.h"

namespace opfuse::provider {
namespace {

// That of ONNX Runtime 1.23. The headers are newer, and nothing that they add may be called.
constexpr uint32_t kApiVersion = 23;

// Version 1.23 gives the fused nodes of two graphs the same names, and then fails.
bool fuses_in_one_graph = false;

// Only a nested graph does. Version 1.23 has no other way to tell.
bool ReadsOuterValues(Ort::ConstGraph graph) {
  return std::ranges::any_of(graph.GetNodes(), [](Ort::ConstNode node) {
    return std::ranges::any_of(Present(node.GetInputs()), &Ort::ConstValueInfo::IsFromOuterScope);
  });
}

template <class Body>
OrtStatus* Guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool bad_input = ours != nullptr && ours->code() == OPFUSE_INVALID_INPUT;
    return Ort::GetApi().CreateStatus(bad_input ? ORT_INVALID_ARGUMENT : ORT_EP_FAIL, error.what());
  }
}

template <class Value>
Tensor ViewOf(const Value& value) {
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  return {"", static_cast<opfuse_dtype>(type.GetElementType()), value.GetTensorRawData(),
          type.GetShape(), OPFUSE_HOST};
}

// Where each of `names` is among `all`.
std::vector<size_t> PositionsOf(const std::vector<std::string>& names,
                                const std::vector<std::string>& all) {
  std::vector<size_t> positions;
  positions.reserve(names.size());
  for (const std::string& name : names) {
    positions.push_back(std::ranges::find(all, name) - all.begin());
    if (positions.back() == all.size())
      throw Error(OPFUSE_INTERNAL_FAILURE, "a fused node has lost '" + name + "'");
  }
  return positions;
}

// One group of nodes, or one EPContext node.
class FusedNode : public OrtNodeComputeInfo {
 public:
  // The model's ports are those of `source`. ONNX Runtime may give `fused` them in another order,
  // and without the outputs that nothing reads.
  FusedNode(Model model, Options options, size_t most_contexts, Ort::ConstNode source,
            Ort::ConstNode fused)
      : OrtNodeComputeInfo{.ort_version_supported = kApiVersion},
        contexts_(std::move(model), std::move(options), most_contexts),
        input_positions_(PositionsOf(NamesOf(source.GetInputs()), NamesOf(fused.GetInputs()))),
        result_positions_(PositionsOf(NamesOf(fused.GetOutputs()), NamesOf(source.GetOutputs()))) {
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return Guarded([&] { static_cast<FusedNode*>(self)->Run(Ort::KernelContext(context)); });
    };
  }

  ContextPool& contexts() { return contexts_; }

 private:
  void Run(const Ort::KernelContext& context) {
    std::vector<Tensor> inputs;
    inputs.reserve(input_positions_.size());
    for (const size_t position : input_positions_)
      inputs.push_back(ViewOf(context.GetInput(position)));
    const Tensors results = contexts_.Run(inputs);
    for (size_t i = 0; i < result_positions_.size(); ++i) {
      const Tensor result = results[result_positions_[i]];
      Ort::UnownedValue output = context.GetOutput(i, result.shape());
      std::copy_n(static_cast<const std::byte*>(result.data()), output.GetTensorSizeInBytes(),
                  static_cast<std::byte*>(output.GetTensorMutableRawData()));
    }
  }

  ContextPool contexts_;
  std::vector<size_t> input_positions_, result_positions_;
};

class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* session, const OrtLogger* logger)
      : OrtEp{.ort_version_supported = kApiVersion},
        settings_(SessionSettings::Read(session)),
        logger_(logger) {
    // A bad option, or a GPU that is asked for and absent, fails here, when the session is made.
    const std::string warning = CheckDevice(settings_.options).value();
    if (!warning.empty() && !(settings_.writes_ep_context && settings_.Has("target"))) {
      claims_nodes_ = false;
      Warn("opfuse leaves every node to ONNX Runtime: " + warning);
    }
    GetName = [](const OrtEp*) noexcept { return kProviderName; };
    GetCapability = [](OrtEp* self, const OrtGraph* graph,
                       OrtEpGraphSupportInfo* support) noexcept {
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

 private:
  void Warn(const std::string& message) const {
    ORT_CXX_LOG(logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str());
  }

  void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const {
    if (!claims_nodes_) return;
    if (fuses_in_one_graph && (!fused_.empty() || ReadsOuterValues(graph))) return;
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
    for (const Group& group : Partition(graph, settings_.writes_ep_context, on_declined))
      fuse(group, /*has_own_weights=*/true);
  }

  FusedNode* Fuse(Ort::ConstGraph graph, Ort::ConstNode node, OrtNode** saved, size_t index) {
    const std::vector<Ort::ConstNode> nodes = graph.GetNodes();
    if (HoldsPlan(nodes.at(0))) return LoadPlan(nodes[0], graph, node);
    Model model =
        ModelOf({nodes, node.GetInputs(), node.GetOutputs(), settings_.SizedDims()}, graph);
    if (settings_.writes_ep_context) {
      WrittenPlan written = WritePlan(model, node, graph, settings_);
      saved[index] = written.node.release();
      model = written.plan;
    }
    return &fused_.emplace_back(std::move(model), settings_.OptionsFor(node.GetInputs()),
                                settings_.most_contexts, node, node);
  }

  FusedNode* LoadPlan(Ort::ConstNode source, Ort::ConstGraph graph, Ort::ConstNode node) {
    if (settings_.writes_ep_context)
      throw Error(OPFUSE_INVALID_INPUT, "the model has opfuse's EPContext nodes already");
    FusedNode& fused = fused_.emplace_back(ReadPlan(source, graph, settings_),
                                           settings_.OptionsFor(node.GetInputs()),
                                           settings_.most_contexts, source, node);
    if (const auto warning = plugin::RebuildWarning(fused.contexts().Compile())) Warn(*warning);
    return &fused;
  }

  SessionSettings settings_;
  Ort::Logger logger_;
  // ONNX Runtime's CPU is far faster than opfuse's, which a user must therefore ask for.
  bool claims_nodes_ = true;
  std::list<FusedNode> fused_;
};

void OfferForTheCpu(OrtEpFactory* factory, const OrtHardwareDevice* const* devices, size_t count,
                    OrtEpDevice** offers, size_t room, size_t* offered) {
  *offered = 0;
  for (const OrtHardwareDevice* device : std::span(devices, count)) {
    if (room == 0 || Ort::GetApi().HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU)
      continue;
    *offered = 1;
    return Ort::ThrowOnError(
        Ort::GetEpApi().CreateEpDevice(factory, device, nullptr, nullptr, offers));
  }
}

// For each thing that ONNX Runtime asks a factory to make, and that this one does not have.
template <class... Arguments>
OrtStatus* MakeNone(Arguments... arguments) noexcept {
  *std::get<sizeof...(Arguments) - 1>(std::tie(arguments...)) = nullptr;
  return nullptr;
}

OrtEpFactory* NewFactory() {
  auto* factory = new OrtEpFactory{.ort_version_supported = kApiVersion};
  factory->GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  factory->GetVendor = [](const OrtEpFactory*) noexcept { return "opfuse"; };
  factory->GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  factory->GetVersion = [](const OrtEpFactory*) noexcept { return opfuse_version(); };
  factory->GetSupportedDevices = [](auto... arguments) noexcept {
    return Guarded([&] { OfferForTheCpu(arguments...); });
  };
  factory->CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                         const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* session,
                         const OrtLogger* logger, OrtEp** provider) noexcept {
    return Guarded([&] { *provider = std::make_unique<Provider>(session, logger).release(); });
  };
  factory->ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  factory->CreateAllocator = MakeNone;
  factory->ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory->CreateDataTransfer = MakeNone;
  factory->IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory->CreateSyncStreamForDevice = MakeNone;
  return factory;
}

}  // namespace
}  // namespace opfuse::provider

extern "C" OPFUSE_API OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                                                   const OrtLogger* /*logger*/,
                                                   OrtEpFactory** factories, size_t room,
                                                   size_t* count) {
  const OrtApi* api = base->GetApi(opfuse::provider::kApiVersion);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "opfuse needs ONNX Runtime 1.23 or later");
  Ort::InitApi(api);
  opfuse::provider::fuses_in_one_graph =
      std::string_view(base->GetVersionString()).starts_with("1.23.");
  *count = std::min<size_t>(room, 1);
  return opfuse::provider::Guarded(
      [&] { std::generate_n(factories, *count, opfuse::provider::NewFactory); });
}

extern "C" OPFUSE_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete factory;
  return nullptr;
}
