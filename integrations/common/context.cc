#include "common/context.h"

#include <nlohmann/json.hpp>
#include <string>

namespace opfuse::plugin {

void CheckCuda(cudaError_t status, const char* doing) {
  if (status != cudaSuccess)
    throw Error(OPFUSE_DEVICE_FAILURE, std::string(doing) + ": " + cudaGetErrorString(status));
}

std::optional<std::string> RebuildWarning(const Engine& engine) {
  const auto description = nlohmann::json::parse(engine.Describe().value());
  if (!description.contains("plan") || description["plan"].at("rebuilt") == false)
    return std::nullopt;
  return "opfuse rebuilt a plan: " + description["plan"].at("reason").get<std::string>();
}

CurrentGpu::CurrentGpu(int ordinal) : own_(ordinal) {
  CheckCuda(cudaGetDevice(&callers_), "finding the current GPU");
  CheckCuda(cudaSetDevice(ordinal), "choosing the GPU");
}

CurrentGpu::~CurrentGpu() {
  if (callers_ != own_) cudaSetDevice(callers_);
}

Context::Context(Engine engine) : engine_(std::move(engine)) {
  const auto ordinal = nlohmann::json::parse(engine_.Describe().value()).at("ordinal");
  if (ordinal.is_null()) return;
  const CurrentGpu current(ordinal.get<int>());
  cudaStream_t stream = nullptr;
  CheckCuda(cudaStreamCreate(&stream), "creating a stream");
  stream_.reset(stream);
}

}  // namespace opfuse::plugin
