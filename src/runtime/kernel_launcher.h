#pragma once

#include <map>

#include "ir/plan.h"
#include "runtime/launcher.h"

namespace opf {

// The kernels that are loaded on one GPU. Launches with the same source share one.
class KernelStore {
 public:
  explicit KernelStore(int capability) : capability_(capability) {}

  // Compiles those that are new, side by side.
  void Load(const std::vector<const KernelCall*>& calls);
  std::shared_ptr<const Launcher> LauncherFor(const KernelCall& call);

  int size() const { return static_cast<int>(libraries_.size()); }

 private:
  int capability_;
  std::map<std::string, std::shared_ptr<CUlib_st>> libraries_;
};

}  // namespace opf
