#include "common/settings.h"

namespace opfuse::plugin {

void AddSetting(Options& options, const std::string& name, const std::string& value) {
  size_t start = 0;
  if (name == "dim" || name == "shape") {
    // A name may hold spaces too, so only those after its sizes count.
    for (size_t space = 0;
         (space = value.find(' ', value.find('=', start))) != std::string::npos;) {
      options.emplace_back(name, value.substr(start, space - start));
      start = value.find_first_not_of(' ', space);
      if (start == std::string::npos) return;
    }
  }
  options.emplace_back(name, value.substr(start));
}

}  // namespace opfuse::plugin
