#include "engine/buckets/padded_runner.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace opf {
namespace {

bool IsStored(const std::vector<bool>& stored, size_t number) {
  return number < stored.size() && stored[number];
}

// Whether the plan takes a port from a buffer that is not the caller's. Copying a small one within
// the GPU takes less time than giving a CUDA graph its address.
bool IsCopied(const Value* port, bool is_on_gpu) {
  constexpr int64_t kMostBytes = 256 << 10;
  const Type& type = port->type;
  return !type.is_static() || (is_on_gpu && BitWidth(type.dtype) % 8 == 0 && type.bytes() > 0 &&
                               type.bytes() <= kMostBytes);
}

// Of those that are not stored.
std::vector<MemoryUse::Range> RangesOf(const std::vector<TensorView>& views,
                                       const std::vector<bool>& stored) {
  std::vector<MemoryUse::Range> ranges;
  for (size_t i = 0; i < views.size(); ++i) {
    if (!IsStored(stored, i)) ranges.push_back(RangeOf(views[i]));
  }
  return ranges;
}

// Whether any of the copies writes to an input that is the caller's.
bool OverwritesInputs(const std::vector<Repacking>& copies,
                      const std::vector<MemoryUse::Range>& inputs) {
  return std::ranges::any_of(copies, [&](const Repacking& copy) {
    const auto begin = std::bit_cast<intptr_t>(copy.to);
    const MemoryUse::Range written{begin, begin + Product(copy.to_extents) * copy.element_bytes};
    return std::ranges::any_of(inputs, std::bind_front(&MemoryUse::Range::Overlaps, written));
  });
}

}  // namespace

PortBuffers PaddedRunner::Place(const Program& program, const Bucket& bucket,
                                const StoredPorts& stored, cudaStream_t stream) {
  constexpr int64_t kAlignment = 256;
  const Plan& plan = program.plan();
  const Graph& source = bucket.model().graph();
  int64_t bytes = 0;
  // Negative for a port that needs no place.
  const auto place = [&](const Type& type, bool is_needed) {
    return is_needed ? std::exchange(bytes, bytes + RoundUp(type.bytes(), kAlignment)) : -1;
  };
  const bool is_on_gpu = memory_.is_on_device();
  Ints inputs;
  for (size_t i = 0; i < plan.input_types.size(); ++i) {
    const bool is_needed = i == source.inputs().size() ||
                           (!IsStored(stored.inputs, i) && IsCopied(source.inputs()[i], is_on_gpu));
    inputs.push_back(place(plan.input_types[i], is_needed));
  }
  Ints outputs;
  for (size_t i = 0; i < plan.output_types.size(); ++i) {
    const bool is_needed = !IsStored(stored.outputs, i) && IsCopied(source.outputs()[i], is_on_gpu);
    const std::optional<int> kept = program.kept_inputs()[i];
    // An output that only begins with its input would not fit there.
    const bool is_in_place = is_needed && kept && inputs[*kept] >= 0 &&
                             plan.input_types[*kept].bytes() == plan.output_types[i].bytes();
    outputs.push_back(is_in_place ? inputs[*kept] : place(plan.output_types[i], is_needed));
  }
  auto* const block = static_cast<std::byte*>(memory_.Reserve(block_, bytes, stream));
  PortBuffers ports;
  for (const int64_t offset : inputs) ports.inputs.push_back(offset < 0 ? nullptr : block + offset);
  for (const int64_t offset : outputs)
    ports.outputs.push_back(offset < 0 ? nullptr : block + offset);
  return ports;
}

void PaddedRunner::Run(Program& program, const BucketedRun& run, std::vector<TensorView> inputs,
                       std::vector<TensorView> outputs, const StoredPorts& stored,
                       cudaStream_t stream) {
  WithPaddedPorts(program, run, std::move(inputs), std::move(outputs), stored, stream,
                  [&](const auto& from, const auto& to, auto unpad) {
                    return program.Run(from, to, stream, unpad).has_value();
                  });
}

void PaddedRunner::WithPaddedInputs(const Program& program, const BucketedRun& run,
                                    std::vector<TensorView> inputs, cudaStream_t stream,
                                    absl::FunctionRef<void(const std::vector<TensorView>&)> use) {
  WithPaddedPorts(program, run, std::move(inputs), {}, {}, stream,
                  [&](const auto& padded, const auto& /*outputs*/, auto /*unpad*/) {
                    use(padded);
                    return false;
                  });
}

void PaddedRunner::WithPaddedPorts(const Program& program, const BucketedRun& run,
                                   std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                                   const StoredPorts& stored, cudaStream_t stream, UsePorts use) {
  const Plan& plan = program.plan();
  const Graph& source = run.bucket->model().graph();
  // Beside a GPU, the host pads its own tensors, and the program copies those.
  const auto placed_elsewhere = [&](const std::vector<TensorView>& views, std::vector<bool> ports) {
    ports.resize(views.size());
    for (size_t i = 0; i < views.size(); ++i)
      ports[i] = ports[i] || !views[i].is_given() || views[i].on_device != memory_.is_on_device();
    return ports;
  };
  const PortBuffers places = Place(
      program, *run.bucket,
      {placed_elsewhere(inputs, stored.inputs), placed_elsewhere(outputs, stored.outputs)}, stream);
  const std::vector<MemoryUse::Range> callers_inputs = RangesOf(inputs, stored.inputs);
  std::vector<Tensor> on_host;
  struct {
    std::vector<Repacking> here, on_host;
  } before, after;
  const auto redirect = [&](TensorView& view, const Type& type, void* place, bool is_input) {
    memory_.ExpectReachable(view);
    const bool is_here = view.on_device == memory_.is_on_device();
    Ints capacity = type.sizes();
    if (!is_here) place = on_host.emplace_back(type.dtype, capacity).mutable_data();
    Repacking repacking{view.data, place, ByteWidth(type.dtype), view.sizes, view.sizes, capacity};
    if (!is_input)
      repacking = {place, view.data, repacking.element_bytes, view.sizes, capacity, view.sizes};
    auto& copies = is_input ? before : after;
    (is_here ? copies.here : copies.on_host).push_back(std::move(repacking));
    view.data = place;
    view.sizes = std::move(capacity);
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!IsStored(stored.inputs, i) && IsCopied(source.inputs()[i], places.inputs[i] != nullptr))
      redirect(inputs[i], plan.input_types[i], places.inputs[i], true);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!IsStored(stored.outputs, i) && IsCopied(source.outputs()[i], places.outputs[i] != nullptr))
      redirect(outputs[i], plan.output_types[i], places.outputs[i], false);
  }
  inputs.push_back({"sizes",
                    DType::kI64,
                    {std::ssize(run.sizes.numbers)},
                    places.inputs.back(),
                    memory_.is_on_device()});
  std::ranges::for_each(before.on_host, RepackOnHost);
  memory_.Repack(before.here, stream, run.sizes.numbers, places.inputs.back());
  // A run that fails its checks is repeated from the caller's inputs.
  const bool spares_inputs = !OverwritesInputs(after.here, callers_inputs);
  const auto unpad = [&] { memory_.Repack(after.here, stream); };
  const bool is_final = use(inputs, outputs, [&] {
    if (spares_inputs) unpad();
  });
  if (!is_final || !spares_inputs) unpad();
  std::ranges::for_each(after.on_host, RepackOnHost);
}

void PaddedRunner::WarmUp(Program& program, const Bucket& bucket, cudaStream_t stream) {
  const Plan& plan = program.plan();
  PortBuffers places = Place(program, bucket, {}, stream);
  std::vector<Tensor> fixed;
  std::vector<Repacking> zeros;
  const auto view_of = [&](const Type& type, void* place) -> TensorView {
    if (place != nullptr) return {"", type.dtype, type.sizes(), place, memory_.is_on_device()};
    Tensor& tensor = fixed.emplace_back(type.dtype, type.sizes());
    std::fill_n(tensor.mutable_data(), tensor.bytes(), std::byte{0});
    return TensorView::Of({"", tensor});
  };
  std::vector<TensorView> inputs;
  for (size_t i = 0; i < places.inputs.size(); ++i) {
    const Type& type = plan.input_types[i];
    inputs.push_back(view_of(type, places.inputs[i]));
    if (places.inputs[i] != nullptr && i + 1 < places.inputs.size())
      zeros.push_back({nullptr, places.inputs[i], 1, {0}, {0}, {type.bytes()}});
  }
  std::vector<TensorView> outputs;
  outputs.reserve(places.outputs.size());
  for (size_t i = 0; i < places.outputs.size(); ++i)
    outputs.push_back(view_of(plan.output_types[i], places.outputs[i]));
  memory_.Repack(zeros, stream, bucket.Fit(bucket.box().high)->numbers, places.inputs.back());
  program.Run(inputs, outputs, stream);
}

}  // namespace opf
