#include "engine/staging/awaited_stages.h"

#include <algorithm>

#include "support/error.h"

namespace opf {

void AwaitedStages::PlaceOutputs(const StageInRun& run, const Plan& plan, cudaStream_t stream) {
  constexpr int64_t kAlignment = 256;
  const size_t stage = run.route.replies.size();
  const std::vector<Value*>& values = run.stage->model->graph().outputs();
  Ints offsets = {0};
  for (size_t i = 0; i < values.size(); ++i) {
    const int64_t bytes = RoundUp(plan.output_types[i].bytes(), kAlignment);
    offsets.push_back(offsets.back() + bytes);
    offsets.push_back(offsets.back() + (values[i]->type.is_static() ? 0 : bytes));
  }
  if (stage >= blocks_.size()) blocks_.resize(stage + 1);
  auto* const block =
      static_cast<std::byte*>(memory_.Reserve(blocks_[stage], offsets.back(), stream));
  outputs_.clear();
  for (size_t i = 0; i < values.size(); ++i) {
    const Type& type = plan.output_types[i];
    outputs_.push_back(
        {{"", type.dtype, type.sizes(), block + offsets[2 * i], memory_.is_on_device()},
         values[i]->type.is_static() ? nullptr : block + offsets[2 * i + 1]});
  }
}

bool AwaitedStages::Run(StageInRun& run, Program& program, const std::vector<TensorView>& inputs,
                        PaddedRunner& runner, cudaStream_t stream) {
  const SymbolicModel& model = *run.stage->model;
  PlaceOutputs(run, program.plan(), stream);
  std::vector<TensorView> views;
  views.reserve(outputs_.size());
  for (const Output& output : outputs_) views.push_back(output.padded);
  // With an output in host memory, the program waits and reports bad indices.
  Tensor counts(DType::kI64, {std::ssize(model.counts())});
  if (model.gives_counts()) views.back() = TensorView::Of({"", counts});
  runner.Run(program, run.bucketed, inputs, views, {.outputs = std::vector(views.size(), true)},
             stream);
  if (!model.gives_counts()) return true;
  for (int64_t i = 0; i < counts.elements(); ++i)
    run.sizes[model.counts()[i].name] = counts.At<int64_t>(i);
  std::optional<RunSizes> sizes = run.bucketed.bucket->Fit(run.sizes);
  if (!sizes) return false;
  run.bucketed.sizes = std::move(*sizes);
  run.bucketed.sizes.outputs.pop_back();
  outputs_.pop_back();
  return true;
}

void AwaitedStages::UnpadInto(std::vector<TensorView>& views, cudaStream_t stream) {
  std::vector<Repacking> repackings;
  for (size_t i = 0; i < views.size(); ++i) {
    TensorView& view = views[i];
    const TensorView& padded = outputs_[i].padded;
    // Padding on the first axis alone is behind all elements.
    const bool is_dense =
        view.sizes.empty() || Product(view.sizes) == 0 ||
        std::equal(view.sizes.begin() + 1, view.sizes.end(), padded.sizes.begin() + 1);
    const bool has_place = view.data != nullptr && view.on_device == padded.on_device;
    view.on_device = padded.on_device;
    if (outputs_[i].dense == nullptr || Product(view.sizes) == 0 || (is_dense && !has_place)) {
      view.data = padded.data;
      continue;
    }
    if (!has_place) view.data = outputs_[i].dense;
    repackings.push_back(
        {padded.data, view.data, ByteWidth(view.dtype), view.sizes, padded.sizes, view.sizes});
  }
  memory_.Repack(repackings, stream);
}

std::vector<TensorView> AwaitedStages::Unpad(const StageInRun& run, cudaStream_t stream) {
  std::vector<TensorView> views;
  views.reserve(run.bucketed.sizes.outputs.size());
  for (const Type& type : run.bucketed.sizes.outputs)
    views.push_back({.dtype = type.dtype, .sizes = type.sizes()});
  UnpadInto(views, stream);
  return views;
}

void AwaitedStages::CopyTo(const std::vector<TensorView>& outputs, cudaStream_t stream) {
  for (const TensorView& output : outputs) memory_.ExpectReachable(output);
  std::vector<TensorView> dense = outputs;
  UnpadInto(dense, stream);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (dense[i].data != outputs[i].data)
      memory_.Copy(outputs[i].data, dense[i].data, outputs[i].type().bytes(), stream);
  }
  if (memory_.is_on_device() && !std::ranges::all_of(outputs, &TensorView::on_device))
    Synchronize(stream);
}

}  // namespace opf
