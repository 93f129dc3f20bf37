#include "engine/buckets/bucket.h"

#include <algorithm>
#include <mutex>

#include "runtime/repack.h"
#include "support/error.h"

namespace opf {
namespace {

bool CanRepack(const Value* port, const Value* stored) {
  const auto free_axes = std::ranges::count_if(port->shape(), std::not_fn(&Dim::is_constant));
  return free_axes == 0 || (free_axes <= kMostPaddedAxes && BitWidth(port->dtype()) % 8 == 0 &&
                            stored->type.bytes() <= kMostRepackedBytes);
}

}  // namespace

std::optional<Bucket::Layout> Bucket::LayOut() const try {
  const opf::PaddedGraph padded = model_->Pad(box_);
  Layout layout{.dims = padded.extents};
  for (const Dim& extent : padded.extents) layout.capacities.push_back(ValueAt(extent, box_.high));
  const auto positions = [&](const Shape& shape) {
    Ints found;
    for (const Dim& dim : shape) {
      found.push_back(std::ranges::find(layout.dims, dim) - layout.dims.begin());
      if (found.back() == std::ssize(layout.dims)) layout.dims.push_back(dim);
    }
    return found;
  };
  layout.numbers = positions(padded.sizes);
  const Graph& source = model_->graph();
  for (size_t i = 0; i < source.inputs().size(); ++i) {
    if (!CanRepack(source.inputs()[i], padded.graph.inputs()[i])) return std::nullopt;
    layout.ports.inputs.push_back(padded.graph.inputs()[i]->type);
  }
  for (size_t i = 0; i < source.outputs().size(); ++i) {
    if (!CanRepack(source.outputs()[i], padded.graph.outputs()[i])) return std::nullopt;
    layout.outputs.push_back(positions(padded.outputs[i].shape));
    layout.ports.outputs.push_back(padded.outputs[i]);
  }
  return layout;
} catch (const Error& error) {
  if (error.code() == ErrorCode::kInternal) throw;
  return std::nullopt;
}

bool Bucket::CanPad() const {
  const std::scoped_lock lock(mutex_);
  if (!is_laid_out_) {
    const ForkUnsafeScope scope;
    layout_ = LayOut();
    is_laid_out_ = true;
  }
  return layout_.has_value();
}

std::optional<RunSizes> Bucket::Fit(const SizeValues& sizes) const {
  if (!model_->Takes(sizes)) return std::nullopt;
  const SizeValues all = model_->WithCounts(sizes);
  Ints values;
  values.reserve(layout_->dims.size());
  for (const Dim& dim : layout_->dims) values.push_back(ValueAt(dim, all));
  for (size_t i = 0; i < layout_->capacities.size(); ++i) {
    if (values[i] > layout_->capacities[i]) return std::nullopt;
  }
  RunSizes run;
  for (const int64_t position : layout_->numbers) run.numbers.push_back(values[position]);
  run.outputs.reserve(layout_->outputs.size());
  for (const Ints& positions : layout_->outputs) {
    Type& type = run.outputs.emplace_back(model_->graph().outputs()[run.outputs.size()]->dtype());
    type.shape.reserve(positions.size());
    for (const int64_t position : positions) type.shape.emplace_back(values[position]);
  }
  return run;
}

}  // namespace opf
