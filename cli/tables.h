// The parts of their text that several commands have.
#pragma once

#include <string>

#include "cli/text.h"

namespace opfuse::cli {

// Whether what repeated layers have in common is shown once and in brief, with a count.
enum class Repeats { kOnce, kAll };

std::vector<Group> KernelGroups(const Json& kernels, Repeats repeats);
double SumOver(const Group& kernels, const char* field);

// As many of the names as fit, with their common scope written once.
std::string NodesInALine(const Json& nodes, size_t width);
// The nodes of rewrites or refusals. In brief, those on equal operators share a line, and only the
// `most` commonest have one.
std::string InstancesText(const Group& remarks, Repeats repeats, size_t most);
std::string RefusalsText(const Json& refusals, Repeats repeats);
std::string CeilingsText(const Json& ceilings);

}  // namespace opfuse::cli
