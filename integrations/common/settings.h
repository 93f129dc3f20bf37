#pragma once

#include <string>

#include "opfuse/opfuse.hpp"

namespace opfuse::plugin {

// A host keeps one value for each name, so `dim` and `shape` take several with spaces between them.
void AddSetting(Options& options, const std::string& name, const std::string& value);

}  // namespace opfuse::plugin
