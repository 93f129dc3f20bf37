// The contexts of one subgraph, so that the runs of several threads overlap.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/context.h"

namespace opfuse::provider {

class ContextPool {
 public:
  // A context is made only when all others are busy. Beyond `most`, runs wait.
  ContextPool(Model model, Options options, size_t most)
      : model_(std::move(model)), options_(std::move(options)), most_(most) {}

  // Without this, the first run compiles and tunes, on its own inputs.
  const Engine& Compile();
  using Loan = std::unique_ptr<const plugin::Context, std::function<void(const plugin::Context*)>>;
  Loan Borrow(const std::vector<Tensor>& inputs);

 private:
  const plugin::Context* Take(const std::vector<Tensor>& examples);
  void GiveBack(const plugin::Context* context);

  Model model_;
  Options options_;
  size_t most_;
  std::mutex mutex_;
  std::condition_variable has_idle_;
  std::optional<Engine> engine_;
  std::deque<plugin::Context> contexts_;
  std::vector<const plugin::Context*> idle_;
};

}  // namespace opfuse::provider
