#include "engine/staging/staged_run.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/cuda/capture.h"
#include "support/error.h"

namespace opf {
namespace {

// A slot lasts until the run ends, so a long loop must not fill the GPU with them.
constexpr int64_t kMostBytesHeldOnGpu = int64_t{1} << 30;

}  // namespace

std::string ShapesKeyOf(const std::vector<TensorView>& inputs) {
  std::string key;
  for (const TensorView& input : inputs)
    key += input.is_given() ? absl::StrCat("[", absl::StrJoin(input.sizes, ","), "]") : "-";
  return key;
}

Tensor ReadSlot(const TensorView& slot, const Gpu* gpu, cudaStream_t stream) {
  if (slot.on_device && gpu != nullptr) return Download(slot.data, slot.type(), stream);
  // A reply may become a constant of a plan, which outlives the caller's memory.
  return Tensor::CopyOf(slot.dtype, slot.sizes, slot.AsTensor().data());
}

std::vector<TensorView> SlotsAt(const std::vector<TensorView>& slots, const Slots& numbers) {
  std::vector<TensorView> views;
  views.reserve(numbers.size());
  for (const size_t number : numbers) views.push_back(slots[number]);
  return views;
}

StagedRun::StagedRun(const std::vector<TensorView>& inputs, const Backend& backend,
                     cudaStream_t stream)
    : gpu_(backend.gpu()), stream_(stream), slots_(inputs), key_(ShapesKeyOf(inputs)) {}

StagedRun::~StagedRun() {
  if (held_on_gpu_ == 0) return;
  // The last stage may still be reading them.
  const auto held = std::make_shared<std::vector<Tensor>>(std::move(held_));
  try {
    gpu_->memory().Retire(held, stream_);
  } catch (const Error&) {
    cudaStreamSynchronize(stream_);
  }
}

void StagedRun::Hold(const Tensor& tensor, bool on_device) {
  slots_.push_back(TensorView::Of({"", held_.emplace_back(tensor)}));
  slots_.back().on_device = on_device;
}

void StagedRun::RunProgram(const Stage& stage) {
  const std::vector<Type>& types = stage.program->plan().output_types;
  for (const Type& type : types) {
    const bool on_device = gpu_ != nullptr && type.bytes() > 0 &&
                           held_on_gpu_ + type.bytes() <= kMostBytesHeldOnGpu &&
                           stage.wiring.asked != slots_.size();
    held_on_gpu_ += on_device ? type.bytes() : 0;
    Hold(on_device ? Tensor(type.dtype, type.sizes(),
                            gpu_->memory().Allocate(type.bytes(), "a value between stages"))
                   : Tensor(type.dtype, type.sizes()),
         on_device);
  }
  // They were allocated in its order.
  if (held_on_gpu_ > 0) Synchronize(gpu_->stream());
  stage.program->Run(InputsOf(stage), {slots_.end() - std::ssize(types), slots_.end()}, stream_);
}

void StagedRun::Advance(std::shared_ptr<const Stage> stage) {
  if (gpu_ != nullptr) RefuseCapture(stream_, "data decides the model's shapes or branches");
  if (stage->program) RunProgram(*stage);
  const Tensor& reply =
      replies_.emplace_back(ReadSlot(slots_[*stage->wiring.asked], gpu_, stream_));
  absl::StrAppend(&key_, ToString(reply.sizes()), reply.view());
  stages_.push_back(std::move(stage));
}

}  // namespace opf
