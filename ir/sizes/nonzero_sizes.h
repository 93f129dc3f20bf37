// Sizes that cannot be 0, because the model would fail if they were.
#pragma once

#include <set>
#include <string>

#include "ir/sizes/dim.h"

namespace opf {

class NonZeroSizes {
 public:
  void Add(const Dim& size);
  bool Contains(const Dim& size) const;

 private:
  std::set<std::string> factors_;  // As text.
};

}  // namespace opf
