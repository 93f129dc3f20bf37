#pragma once

#include "absl/container/flat_hash_map.h"
#include "ir/plan/plan.h"
#include "runtime/cache/artifacts.h"
#include "runtime/launcher.h"

namespace opf {

// The kernels that are loaded on one GPU. Launches with the same source share one.
class KernelStore {
 public:
  // Without a GPU, the kernels only go into `artifacts`, and there are no launchers.
  KernelStore(int capability, bool shows_progress, ArtifactStore& artifacts, bool has_gpu = true)
      : capability_(capability),
        shows_progress_(shows_progress),
        has_gpu_(has_gpu),
        artifacts_(artifacts) {}

  // Compiles those that are new, side by side.
  void Load(const std::vector<const KernelCall*>& calls);
  std::shared_ptr<const Launcher> LauncherFor(const KernelCall& call);
  // For a kernel with parameters of its own.
  cudaKernel_t Find(const KernelCall& call);

  int size() const { return static_cast<int>(libraries_.size()); }

 private:
  void Compile(const std::vector<std::string>& sources);

  int capability_;
  bool shows_progress_, has_gpu_;
  ArtifactStore& artifacts_;
  absl::flat_hash_map<std::string, std::shared_ptr<CUlib_st>> libraries_;
};

}  // namespace opf
