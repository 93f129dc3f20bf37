#include "engine/runners/staging_buffers.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"

namespace opf {
namespace {

int64_t BytesOf(const TensorView& view) { return ByteSize(view.dtype, view.sizes); }

// Kernels' guards ask for aligned buffers.
bool IsUsableInPlace(const TensorView& view) {
  return view.on_device && std::bit_cast<intptr_t>(view.data) % kBufferAlignment == 0;
}

bool ClashesWithAnInput(std::optional<int> kept, MemoryUse::Range output,
                        const std::vector<MemoryUse::Range>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].Overlaps(output)) continue;
    if (inputs[i].begin != output.begin || kept != static_cast<int>(i)) return true;
  }
  return false;
}

}  // namespace

MemoryUse::Range RangeOf(const TensorView& view) {
  const auto begin = std::bit_cast<intptr_t>(view.data);
  return {begin, view.is_given() ? begin + BytesOf(view) : begin};
}

KeptInputs FindKeptInputs(const Plan& plan) {
  KeptInputs kept(plan.output_types.size());
  for (const Launch* launch : plan.launches()) {
    for (size_t i = 0; i < launch->kept_inputs.size(); ++i) {
      const std::optional<int> own = launch->kept_inputs[i];
      if (!own) continue;
      const auto [whole, offset] = plan.PlaceOf(launch->outputs[i]);
      const Buffer& input = plan.buffers[launch->inputs[*own]];
      const Buffer& output = plan.buffers[whole];
      if (offset == 0 && output.kind == Buffer::Kind::kOutput && input.kind == Buffer::Kind::kInput)
        kept[output.port] = input.port;
    }
  }
  return kept;
}

PortBuffers StagingBuffers::CopyIn(const Plan& plan, const std::vector<TensorView>& inputs,
                                   const std::vector<TensorView>& outputs, RunMemory& memory,
                                   cudaStream_t stream, const KeptInputs& kept) {
  inputs_.resize(std::max(inputs_.size(), plan.input_types.size()));
  outputs_.resize(std::max(outputs_.size(), plan.output_types.size()));
  const auto staged = [&](GrowingMemory& buffer, const Type& type) {
    return memory.Reserve(buffer, type.bytes(), stream,
                          [&] { return absl::StrCat("an input or output ", type); });
  };
  PortBuffers ports;
  std::vector<MemoryUse::Range> read;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool in_place = !inputs[i].is_given() || IsUsableInPlace(inputs[i]);
    ports.inputs.push_back(in_place ? inputs[i].data : staged(inputs_[i], plan.input_types[i]));
    if (!in_place) Copy(ports.inputs[i], inputs[i].data, BytesOf(inputs[i]), stream);
    read.push_back(RangeOf(inputs[i]));
  }
  for (size_t i = 0; i < plan.output_types.size(); ++i) {
    const bool in_place = i < outputs.size() && IsUsableInPlace(outputs[i]) &&
                          !ClashesWithAnInput(kept.at(i), RangeOf(outputs[i]), read);
    ports.outputs.push_back(in_place ? outputs[i].data : staged(outputs_[i], plan.output_types[i]));
  }
  return ports;
}

void StagingBuffers::CopyOut(const PortBuffers& ports, const std::vector<TensorView>& outputs,
                             cudaStream_t stream) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (ports.outputs[i] != outputs[i].data)
      Copy(outputs[i].data, ports.outputs[i], BytesOf(outputs[i]), stream);
  }
}

PortBuffers StagingBuffers::LastPorts(const Plan& plan, Gpu& gpu) {
  PortBuffers ports = CopyIn(plan, {}, {}, gpu.memory(), gpu.stream());
  for (const GrowingMemory& input : inputs_) ports.inputs.push_back(input.block.get());
  return ports;
}

}  // namespace opf
