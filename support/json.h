// Reports are JSON.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace opf {

using Json = nlohmann::ordered_json;

// Names in a model need not be UTF-8.
inline std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace opf
