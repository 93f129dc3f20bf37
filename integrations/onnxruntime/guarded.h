// What every function that ONNX Runtime calls has in common.
#pragma once

#include "core/session/onnxruntime_cxx_api.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::provider {

// That of ONNX Runtime 1.23. The headers are newer, and nothing that they add may be called.
inline constexpr uint32_t kApiVersion = 23;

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

}  // namespace opfuse::provider
