// Between the server's errors and exceptions.
#pragma once

#include <exception>
#include <string>

#include "server_api.h"

namespace opfuse::triton {

// Frees the server's error, and throws an Error in its place.
void Check(api::Error* error);
// For a failure that no client can be told of.
void LogIfFailed(api::Error* error);
void Warn(const std::string& message);

api::Error* ToServerError(const std::exception& error);

template <class Body>
api::Error* Guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return ToServerError(error);
  }
}

}  // namespace opfuse::triton
