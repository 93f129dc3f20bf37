// One run of a model, stage by stage. See stages.h for the slots.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/program.h"
#include "engine/staging/stages.h"

namespace opf {

// A stage, compiled.
struct Stage {
  Wiring wiring;
  std::unique_ptr<Program> program;  // Null if there is nothing to compute.
};
using Stages = std::vector<std::shared_ptr<const Stage>>;

// How the key of a run on these inputs begins.
std::string ShapesKeyOf(const std::vector<TensorView>& inputs);

// A copy in host memory. It waits for `stream` if the slot is on the GPU.
Tensor ReadSlot(const TensorView& slot, const Gpu* gpu, cudaStream_t stream);
std::vector<TensorView> SlotsAt(const std::vector<TensorView>& slots, const Slots& numbers);

class StagedRun {
 public:
  // Takes one view for each input of the model. The backend's GPU must be current.
  StagedRun(const std::vector<TensorView>& inputs, const Backend& backend, cudaStream_t stream);
  StagedRun(const StagedRun&) = delete;
  StagedRun& operator=(const StagedRun&) = delete;
  ~StagedRun();

  // The shapes of the inputs, and the replies so far. Runs with equal keys go on with the same
  // stage, and no key of a finished run begins another.
  const std::string& key() const { return key_; }
  cudaStream_t stream() const { return stream_; }
  const Stages& stages() const { return stages_; }
  const Tensor& reply(size_t stage) const { return replies_[stage]; }

  std::vector<TensorView> InputsOf(const Stage& stage) const {
    return SlotsAt(slots_, stage.wiring.inputs);
  }
  // Runs a stage that ends in a question, and waits for it. Only what is asked goes to the host.
  void Advance(std::shared_ptr<const Stage> stage);

 private:
  void Hold(const Tensor& tensor, bool on_device);
  void RunProgram(const Stage& stage);

  Gpu* gpu_;
  cudaStream_t stream_;
  std::vector<TensorView> slots_;
  std::vector<Tensor> held_;  // The memory of the slots after the inputs.
  int64_t held_on_gpu_ = 0;   // In bytes.
  std::string key_;
  Stages stages_;
  std::vector<Tensor> replies_;
};

}  // namespace opf
