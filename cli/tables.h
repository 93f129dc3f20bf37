// The library's reports as text for people.
#pragma once

#include <string>

#include "cli/text.h"

namespace opfuse::cli {

// Whether what repeated layers have in common is shown once, with a count.
enum class Repeats { kOnce, kAll };

std::string OptimizeText(const Json& report);
std::string CompileText(const Json& report);
std::string RunText(const Json& report);
std::string CompareText(const Json& report);
std::string ExplainText(const Json& report, Repeats repeats);
std::string ProfileText(const Json& report, Repeats repeats);
std::string DevicesText(const Json& report);

// Parts that several of them have.
std::vector<Group> KernelGroups(const Json& kernels, Repeats repeats);
std::string RefusalsText(const Json& refusals, Repeats repeats);
std::string CeilingsText(const Json& ceilings);

}  // namespace opfuse::cli
