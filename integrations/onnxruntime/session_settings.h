// What a session's options ask of the provider.
#pragma once

#include <cuda_runtime_api.h>

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "core/session/onnxruntime_cxx_api.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::provider {

inline constexpr const char* kProviderName = "OpfuseExecutionProvider";

struct SessionSettings {
  static SessionSettings Read(const OrtSessionOptions* session, std::string_view factory,
                              std::optional<int> memory_gpu);

  // Fails if the options name another device.
  void RunWhereTheMemoryIs();

  bool Has(std::string_view option) const;
  // The dimensions that `dim` gives sizes.
  std::set<std::string> SizedDims() const;
  // Without the sizes of dimensions and inputs that only other subgraphs have.
  Options OptionsFor(const std::vector<Ort::ConstValueInfo>& inputs) const;

  Options options;
  std::optional<int> memory_gpu;  // None if tensors pass in host memory.
  std::optional<cudaStream_t> stream;
  size_t most_contexts = 4;
  bool writes_ep_context = false;
  bool embeds_plans = false;
  std::filesystem::path ep_context_path;  // May be empty.
};

}  // namespace opfuse::provider
