// Kernels whose sources differ only in sizes are one family. Once a family has two members, the
// sizes in which they differ become arguments, so that further shapes compile nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/plan/plan.h"

namespace opf {

// A source to compile, and the values of its argument `sizes` if it has one.
struct KernelForm {
  std::string source;
  Ints sizes;
};

class KernelFamilies {
 public:
  // Records that `call` is compiled as it is.
  void Add(const KernelCall& call);
  // The most general form in the family that `call` joins, or `call` itself if it is the first.
  KernelForm Generalize(const KernelCall& call);

 private:
  // By the source without its sizes: the value of each that all members have shared so far.
  absl::flat_hash_map<std::string, std::vector<std::optional<int64_t>>> shared_;
};

}  // namespace opf
