#include "engine/staging/staged_run.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/cuda/capture.h"

namespace opf {

std::string ShapesKeyOf(const std::vector<TensorView>& inputs) {
  std::string key;
  for (const TensorView& input : inputs)
    key += input.is_given() ? absl::StrCat("[", absl::StrJoin(input.sizes, ","), "]") : "-";
  return key;
}

StagedRun::StagedRun(const std::vector<TensorView>& inputs, const Backend& backend,
                     cudaStream_t stream)
    : has_gpu_(backend.gpu() != nullptr),
      stream_(stream),
      inputs_(inputs),
      key_(ShapesKeyOf(inputs)) {}

std::vector<TensorView> StagedRun::InputsOf(const Stage& stage) const {
  std::vector<TensorView> views;
  views.reserve(stage.wiring.inputs.size());
  for (const size_t slot : stage.wiring.inputs) {
    views.push_back(slot < inputs_.size() ? inputs_[slot]
                                          : TensorView::Of({"", held_[slot - inputs_.size()]}));
  }
  return views;
}

void StagedRun::Hold(const std::vector<Tensor>& tensors) {
  held_.insert(held_.end(), tensors.begin(), tensors.end());
}

Tensor StagedRun::Read(size_t slot) const {
  if (slot >= inputs_.size()) return held_[slot - inputs_.size()];
  const TensorView& input = inputs_[slot];
  if (input.on_device && has_gpu_) return Download(input.data, input.type(), stream_);
  // A reply may become a constant of a plan, which outlives the caller's memory.
  return Tensor::CopyOf(input.dtype, input.sizes, input.AsTensor().data());
}

void StagedRun::Advance(std::shared_ptr<const Stage> stage) {
  if (has_gpu_) RefuseCapture(stream_, "data decides the model's shapes or branches");
  if (stage->program) Hold(stage->program->Run(InputsOf(*stage), stream_));
  std::vector<Tensor> reply;
  for (const size_t slot : stage->wiring.asked) reply.push_back(Read(slot));
  if (stage->wiring.sizer) {
    reply = stage->wiring.sizer(reply);
    Hold(reply);
  }
  // Later stages read a sizer's results from their slots, so only the sizes are built into them.
  for (const Tensor& tensor : reply) {
    absl::StrAppend(&key_, ToString(tensor.sizes()), stage->wiring.sizer ? "" : tensor.view());
  }
  replies_.push_back(std::move(reply));
  stages_.push_back(std::move(stage));
}

}  // namespace opf
