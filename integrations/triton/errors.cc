#include "errors.h"

#include <memory>

#include "opfuse/opfuse.hpp"

namespace opfuse::triton {
namespace {

using OwnedError = std::unique_ptr<api::Error, decltype(&api::TRITONSERVER_ErrorDelete)>;

void LogWarning(const char* message) {
  const OwnedError ignored(
      api::TRITONSERVER_LogMessage(api::LogLevel::kWarning, "opfuse", 0, message),
      api::TRITONSERVER_ErrorDelete);
}

}  // namespace

void Check(api::Error* error) {
  if (error == nullptr) return;
  const OwnedError owned(error, api::TRITONSERVER_ErrorDelete);
  const bool is_bad_input = TRITONSERVER_ErrorCode(error) == api::ErrorCode::kInvalidArgument;
  throw Error(is_bad_input ? OPFUSE_INVALID_INPUT : OPFUSE_INTERNAL_FAILURE,
              TRITONSERVER_ErrorMessage(error));
}

void LogIfFailed(api::Error* error) {
  const OwnedError owned(error, api::TRITONSERVER_ErrorDelete);
  if (owned) LogWarning(TRITONSERVER_ErrorMessage(error));
}

void Warn(const std::string& message) { LogWarning(message.c_str()); }

api::Error* ToServerError(const std::exception& error) {
  api::ErrorCode code = api::ErrorCode::kInternal;
  if (const auto* ours = dynamic_cast<const Error*>(&error)) {
    if (ours->code() == OPFUSE_INVALID_INPUT) code = api::ErrorCode::kInvalidArgument;
    if (ours->code() == OPFUSE_UNSUPPORTED) code = api::ErrorCode::kUnsupported;
  }
  return TRITONSERVER_ErrorNew(code, error.what());
}

}  // namespace opfuse::triton
