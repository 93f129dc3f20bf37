// Failures inside the library are exceptions. The C API turns them into error objects.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"

namespace opf {

enum class ErrorCode { kInvalidInput = 1, kUnsupported, kDevice, kInternal };

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

  // The same failure, with where it happened in front.
  template <class... Parts>
  Error Within(const Parts&... place) const {
    return Error(code_, absl::StrCat(place..., ": ", what()));
  }

 private:
  ErrorCode code_;
};

template <class... Parts>
Error InvalidInput(const Parts&... parts) {
  return Error(ErrorCode::kInvalidInput, absl::StrCat(parts...));
}

template <class... Parts>
Error Unsupported(const Parts&... parts) {
  return Error(ErrorCode::kUnsupported, absl::StrCat(parts...));
}

template <class... Parts>
Error DeviceError(const Parts&... parts) {
  return Error(ErrorCode::kDevice, absl::StrCat(parts...));
}

template <class... Parts>
Error InternalError(const Parts&... parts) {
  return Error(ErrorCode::kInternal, absl::StrCat(parts...));
}

// A name from a model or a user, in quotes and with control characters escaped.
std::string Quoted(std::string_view name);

}  // namespace opf
