// opfuse as a backend of Triton Inference Server: the functions that the server calls.
#include <memory>

#include "errors.h"
#include "instance.h"

namespace opfuse::triton {
namespace {

ServedModel* StateOf(api::Model* handle) {
  void* state = nullptr;
  Check(TRITONBACKEND_ModelState(handle, &state));
  return static_cast<ServedModel*>(state);
}

Instance* StateOf(api::Instance* handle) {
  void* state = nullptr;
  Check(TRITONBACKEND_ModelInstanceState(handle, &state));
  return static_cast<Instance*>(state);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

OPFUSE_API api::Error* TRITONBACKEND_Initialize(void* /*backend*/) {
  return Guarded([] {
    uint32_t major = 0;
    uint32_t minor = 0;
    Check(api::TRITONBACKEND_ApiVersion(&major, &minor));
    if (major == api::kMajorVersion) return;
    throw Error(OPFUSE_UNSUPPORTED, "this server has backend API " + std::to_string(major) +
                                        ", and opfuse needs " + std::to_string(api::kMajorVersion));
  });
}

OPFUSE_API api::Error* TRITONBACKEND_ModelInitialize(api::Model* handle) {
  return Guarded([&] {
    Check(TRITONBACKEND_ModelSetState(handle, std::make_unique<ServedModel>(handle).release()));
  });
}

OPFUSE_API api::Error* TRITONBACKEND_ModelFinalize(api::Model* handle) {
  return Guarded([&] { delete StateOf(handle); });
}

OPFUSE_API api::Error* TRITONBACKEND_ModelInstanceInitialize(api::Instance* handle) {
  return Guarded([&] {
    api::Model* model = nullptr;
    Check(TRITONBACKEND_ModelInstanceModel(handle, &model));
    Check(TRITONBACKEND_ModelInstanceSetState(
        handle, std::make_unique<Instance>(handle, *StateOf(model)).release()));
  });
}

OPFUSE_API api::Error* TRITONBACKEND_ModelInstanceFinalize(api::Instance* handle) {
  return Guarded([&] { delete StateOf(handle); });
}

OPFUSE_API api::Error* TRITONBACKEND_ModelInstanceExecute(api::Instance* handle,
                                                          api::Request** requests, uint32_t count) {
  return Guarded([&] { StateOf(handle)->Execute({requests, count}); });
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace opfuse::triton
