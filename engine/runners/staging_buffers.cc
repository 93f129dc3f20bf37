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

bool Overlap(const TensorView& a, const TensorView& b) {
  const auto start_a = std::bit_cast<intptr_t>(a.data);
  const auto start_b = std::bit_cast<intptr_t>(b.data);
  return start_a < start_b + BytesOf(b) && start_b < start_a + BytesOf(a);
}

void* Allocated(DeviceMemory& memory, const Type& type) {
  if (!memory) memory = Allocate(type.bytes(), absl::StrCat("an input or output ", type));
  return memory.get();
}

}  // namespace

StagingBuffers::StagingBuffers(const Plan& plan)
    : inputs_(plan.input_types.size()), outputs_(plan.output_types.size()) {}

PortBuffers StagingBuffers::CopyIn(const Plan& plan, const std::vector<TensorView>& inputs,
                                   const std::vector<TensorView>& outputs, cudaStream_t stream) {
  PortBuffers ports;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool in_place = !inputs[i].is_given() || IsUsableInPlace(inputs[i]);
    ports.inputs.push_back(in_place ? inputs[i].data : Allocated(inputs_[i], plan.input_types[i]));
    if (!in_place) Copy(ports.inputs[i], inputs[i].data, BytesOf(inputs[i]), stream);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto clashes = [&](const TensorView& input) {
      return input.is_given() && Overlap(input, outputs[i]) &&
             (input.data != outputs[i].data ||
              !plan.MayShare(static_cast<int>(i), static_cast<int>(&input - inputs.data())));
    };
    const bool in_place =
        i < outputs.size() && IsUsableInPlace(outputs[i]) && std::ranges::none_of(inputs, clashes);
    ports.outputs.push_back(in_place ? outputs[i].data
                                     : Allocated(outputs_[i], plan.output_types[i]));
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

PortBuffers StagingBuffers::LastPorts(const Plan& plan) {
  PortBuffers ports = CopyIn(plan, {}, {}, nullptr);
  for (const DeviceMemory& input : inputs_) ports.inputs.push_back(input.get());
  return ports;
}

}  // namespace opf
