#include "served_model.h"

#include <filesystem>
#include <memory>
#include <span>

#include "common/context.h"
#include "errors.h"

namespace opfuse::triton {
namespace {

using OwnedMessage = std::unique_ptr<api::Message, decltype(&api::TRITONSERVER_MessageDelete)>;

Config ReadConfig(api::Model* handle) {
  api::Message* message = nullptr;
  Check(TRITONBACKEND_ModelConfig(handle, api::kConfigVersion, &message));
  const OwnedMessage owned(message, api::TRITONSERVER_MessageDelete);
  const char* text = nullptr;
  size_t size = 0;
  Check(TRITONSERVER_MessageSerializeToJson(message, &text, &size));
  return Config::parse(text, text + size);
}

void WriteConfig(api::Model* handle, const Config& config) {
  const std::string text = config.dump();
  api::Message* message = nullptr;
  Check(TRITONSERVER_MessageNewFromSerializedJson(&message, text.data(), text.size()));
  const OwnedMessage owned(message, api::TRITONSERVER_MessageDelete);
  Check(TRITONBACKEND_ModelSetConfig(handle, api::kConfigVersion, message));
}

std::filesystem::path FindModelFile(api::Model* handle, const Config& config) {
  int kind = 0;
  const char* repository = nullptr;
  uint64_t version = 0;
  Check(TRITONBACKEND_ModelRepository(handle, &kind, &repository));
  Check(TRITONBACKEND_ModelVersion(handle, &version));
  const auto folder = std::filesystem::path(repository) / std::to_string(version);
  if (const std::string name = config.value("default_model_filename", ""); !name.empty())
    return folder / name;
  for (const char* name : {"model.plan", "model.onnx"}) {
    if (std::filesystem::exists(folder / name)) return folder / name;
  }
  throw Error(OPFUSE_INVALID_INPUT, folder.string() + " has neither model.plan nor model.onnx");
}

}  // namespace

ServedModel::ServedModel(api::Model* handle) : ServedModel(handle, ReadConfig(handle)) {}

ServedModel::ServedModel(api::Model* handle, Config config)
    : model_(Model::Load(FindModelFile(handle, config)).value()),
      options_(OptionsIn(config)),
      batches_(Batches(config)) {
  bool completes = false;
  Check(TRITONBACKEND_ModelAutoCompleteConfig(handle, &completes));
  if (completes) CompleteConfig(config, model_);
  CheckConfig(config, model_);
  if (completes) WriteConfig(handle, config);
  const Tensors inputs = model_.Inputs().value();
  for (const opfuse_tensor& input :
       std::span(opfuse_tensors_data(inputs.handle()), inputs.size())) {
    if (input.rank == 0) scalar_inputs_.insert(input.name);
  }
}

Engine ServedModel::NewContext(const std::string& device) {
  const std::scoped_lock lock(mutex_);
  if (engines_.contains(device)) return engines_.at(device).NewContext().value();
  Options options = options_;
  options.emplace_back("device", device);
  const Engine engine = model_.Compile(options).value();
  if (const auto warning = plugin::RebuildWarning(engine)) Warn(*warning);
  return engines_.emplace(device, engine).first->second;
}

}  // namespace opfuse::triton
