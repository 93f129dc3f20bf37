#include "engine/runners/cpu_runner.h"

#include <algorithm>

#include "engine/runners/fp16_overflow.h"
#include "ir/eval/evaluator.h"
#include "support/error.h"

namespace opf {
namespace {

Compiled CompileForCpu(Graph graph, Options options, const DeviceDescription& target,
                       const CompileMemory& memory) {
  // The CPU gains nothing by splitting fp32.
  if (options.passes.matmul_backend == MatMulBackend::kAuto)
    options.passes.matmul_backend = MatMulBackend::kLibrary;
  return Compile(std::move(graph), options, target, memory);
}

}  // namespace

CpuRunner::CpuRunner(Graph graph, Options options, const DeviceDescription& target,
                     const CompileMemory& memory)
    : narrows_to_fp16_(NarrowsToFp16(graph, options)),
      compiled_(CompileForCpu(std::move(graph), std::move(options), target, memory)) {}

void CpuRunner::Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
                    uint64_t seed) const {
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const TensorView& input : inputs)
    tensors.push_back(input.is_given() ? input.AsTensor() : Tensor());
  // The CPU finds an overflow by looking at every fp16 value in memory.
  const NodeObserver check = [&](const Node& /*node*/, const auto& /*operands*/,
                                 const auto& values) {
    if (narrows_to_fp16_ && std::ranges::any_of(values, HasFp16Infinity)) throw Fp16Overflow();
  };
  const std::vector<Tensor> results = Evaluate(compiled_.graph, tensors, check, seed);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].on_device)
      throw InvalidInput("output ", Quoted(outputs[i].name),
                         " is in GPU memory, and the device is the CPU");
    std::copy_n(results[i].data(), results[i].bytes(), static_cast<std::byte*>(outputs[i].data));
  }
}

}  // namespace opf
