// opfuse as a plugin execution provider of ONNX Runtime. Tensors pass between the two in host
// memory, so it is offered for the CPU, and its option `device` chooses the GPU.
#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <span>

#include "partition.h"
#include "subgraph.h"

namespace opfuse::provider {
namespace {

// That of ONNX Runtime 1.23. The headers are newer, and nothing that they add may be called.
constexpr uint32_t kApiVersion = 23;
constexpr const char* kProviderName = "OpfuseExecutionProvider";
// ONNX Runtime keeps a provider's options among the session's, behind its name in lower case.
constexpr std::string_view kOptionPrefix = "ep.opfuseexecutionprovider.";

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

// One group of nodes. It is compiled and tuned on the inputs of its first run.
class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(Model model, Options options)
      : OrtNodeComputeInfo{.ort_version_supported = kApiVersion},
        model_(std::move(model)),
        options_(std::move(options)) {
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return Guarded([&] { static_cast<FusedNode*>(self)->Run(Ort::KernelContext(context)); });
    };
  }

 private:
  void Run(const Ort::KernelContext& context) {
    std::vector<Tensor> inputs;
    inputs.reserve(context.GetInputCount());
    for (size_t i = 0; i < context.GetInputCount(); ++i)
      inputs.push_back(ViewOf(context.GetInput(i)));
    const Tensors results = EngineFor(inputs).Run(inputs).value();
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor result = results[i];
      Ort::UnownedValue output = context.GetOutput(i, result.shape());
      std::copy_n(static_cast<const std::byte*>(result.data()), output.GetTensorSizeInBytes(),
                  static_cast<std::byte*>(output.GetTensorMutableRawData()));
    }
  }

  const Engine& EngineFor(const std::vector<Tensor>& inputs) {
    const std::scoped_lock lock(mutex_);
    if (!engine_) engine_ = model_.Compile(options_, inputs).value();
    return *engine_;
  }

  Model model_;
  Options options_;
  std::mutex mutex_;
  std::optional<Engine> engine_;
};

Options ReadOptions(const OrtSessionOptions* session) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  Options options;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(kOptionPrefix))
      options.emplace_back(key.substr(kOptionPrefix.size()), value);
  }
  return options;
}

class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* session, const OrtLogger* logger)
      : OrtEp{.ort_version_supported = kApiVersion},
        options_(ReadOptions(session)),
        logger_(logger) {
    // A bad option, or a GPU that is asked for and absent, fails here, when the session is made.
    if (const std::string warning = CheckDevice(options_).value(); !warning.empty()) {
      claims_nodes_ = false;
      const std::string message = "opfuse leaves every node to ONNX Runtime: " + warning;
      ORT_CXX_LOG(logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str());
    }
    GetName = [](const OrtEp*) noexcept { return kProviderName; };
    GetCapability = [](OrtEp* self, const OrtGraph* graph,
                       OrtEpGraphSupportInfo* support) noexcept {
      return Guarded([&] { static_cast<Provider*>(self)->Claim(Ort::ConstGraph(graph), support); });
    };
    Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, size_t count,
                 OrtNodeComputeInfo** fused, OrtNode** /*saved*/) noexcept {
      return Guarded([&] {
        for (size_t i = 0; i < count; ++i)
          fused[i] = static_cast<Provider*>(self)->Fuse(Ort::ConstGraph(graphs[i]),
                                                        Ort::ConstNode(nodes[i]));
      });
    };
    // They go with the provider.
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
  }

 private:
  void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const {
    if (!claims_nodes_) return;
    if (fuses_in_one_graph && (!fused_.empty() || ReadsOuterValues(graph))) return;
    const auto log = [&](Ort::ConstNode node, const std::string& why) {
      const std::string message =
          "opfuse leaves " + node.GetOperatorType() + " '" + node.GetName() + "': " + why;
      ORT_CXX_LOG(logger_, ORT_LOGGING_LEVEL_INFO, message.c_str());
    };
    const OrtNodeFusionOptions fusion{.ort_version_supported = kApiVersion,
                                      .drop_constant_initializers = true};
    for (const Group& group : Partition(graph, log)) {
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, group.data(),
                                                                          group.size(), &fusion));
    }
  }

  FusedNode* Fuse(Ort::ConstGraph graph, Ort::ConstNode node) {
    Model model = ModelOf({graph.GetNodes(), node.GetInputs(), node.GetOutputs()}, graph);
    return &fused_.emplace_back(std::move(model), options_);
  }

  Options options_;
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
