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

Context::Context(Engine engine) : engine_(std::move(engine)) {
  const auto ordinal = nlohmann::json::parse(engine_.Describe().value()).at("ordinal");
  if (ordinal.is_null()) return;
  int callers = 0;
  CheckCuda(cudaGetDevice(&callers), "finding the current GPU");
  CheckCuda(cudaSetDevice(ordinal.get<int>()), "choosing the GPU");
  cudaStream_t stream = nullptr;
  const cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  stream_.reset(stream);
  cudaSetDevice(callers);
  CheckCuda(status, "creating a stream");
}

}  // namespace opfuse::plugin
