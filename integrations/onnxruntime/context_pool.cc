#include "context_pool.h"

namespace opfuse::provider {

const Engine& ContextPool::Compile() {
  const std::scoped_lock lock(mutex_);
  return engine_.emplace(model_.Compile(options_).value());
}

ContextPool::Loan ContextPool::Borrow(const std::vector<Tensor>& inputs) {
  return {Take(inputs), [this](const plugin::Context* context) { GiveBack(context); }};
}

const plugin::Context* ContextPool::Take(const std::vector<Tensor>& examples) {
  std::unique_lock lock(mutex_);
  if (!engine_) engine_ = model_.Compile(options_, examples).value();
  if (idle_.empty() && contexts_.size() < most_)
    return &contexts_.emplace_back(contexts_.empty() ? *engine_ : engine_->NewContext().value());
  has_idle_.wait(lock, [&] { return !idle_.empty(); });
  // The one that ran last is likeliest to have these shapes' plan.
  const plugin::Context* context = idle_.back();
  idle_.pop_back();
  return context;
}

void ContextPool::GiveBack(const plugin::Context* context) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(context);
  has_idle_.notify_one();
}

}  // namespace opfuse::provider
