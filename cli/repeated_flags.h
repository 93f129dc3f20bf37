// A flag that is given twice must not contradict itself.
#pragma once

#include <string>
#include <vector>

namespace opfuse::cli {

enum class Takes {
  kOne,
  kOneForEachName,  // Its values are NAME=....
  kMany,
};

// Throws if two of the values of `--flag` set the same thing differently.
void CheckRepeats(const std::string& flag, const std::vector<std::string>& values, Takes takes);

}  // namespace opfuse::cli
