// What `compare` needs of a Program, to check that every value is written and to time it alone.
#include "engine/program.h"

namespace opf {

void Program::Poison() {
  if (tf32_) tf32_->Poison();
  if (gpu_) gpu_->executable().Poison(gpu_->staging().LastPorts(plan(), gpu_->gpu()));
}

void Program::Upload(const std::vector<TensorView>& inputs) {
  if (tf32_) tf32_->Upload(inputs);
  if (gpu_) gpu_->staging().CopyIn(plan(), inputs, {}, gpu_->gpu().memory(), gpu_->gpu().stream());
}

void Program::Replay() {
  if (tf32_) return tf32_->Replay();
  if (gpu_)
    gpu_->executable().Enqueue(gpu_->staging().LastPorts(plan(), gpu_->gpu()),
                               gpu_->gpu().stream());
}

}  // namespace opf
