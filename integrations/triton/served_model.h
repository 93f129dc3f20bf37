// One version of a model in the server's repository.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "config.h"
#include "server_api.h"

namespace opfuse::triton {

class ServedModel {
 public:
  // Loads its file, and completes the server's config of it.
  explicit ServedModel(api::Model* handle);

  bool batches() const { return batches_; }
  bool IsScalarInput(const std::string& name) const { return scalar_inputs_.contains(name); }

  // The first for a device is compiled, and later ones share its weights and kernels.
  Engine NewContext(const std::string& device);

 private:
  ServedModel(api::Model* handle, Config config);

  Model model_;
  Options options_;
  bool batches_;
  std::set<std::string> scalar_inputs_;
  std::mutex mutex_;
  std::map<std::string, Engine> engines_;
};

}  // namespace opfuse::triton
