// The graphs on which kernels are checked. A family's kernels are compiled together.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "harness/oracle.h"

namespace opf {

struct Family {
  std::string name;
  std::vector<Case> (*cases)();

  friend void PrintTo(const Family& family, std::ostream* out) { *out << family.name; }
};

// Quick enough to run on the CPU.
std::vector<Family> SmallFamilies();
// Large enough for clusters, and for each launch to have candidates to tune.
std::vector<Family> LargeFamilies();

Case Softmax(std::string_view type, int axis);

}  // namespace opf
