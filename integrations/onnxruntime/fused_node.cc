#include "fused_node.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "subgraph.h"

namespace opfuse::provider {
namespace {

size_t PositionOf(const std::string& name, const std::vector<std::string>& all) {
  if (const auto found = std::ranges::find(all, name); found != all.end())
    return found - all.begin();
  throw Error(OPFUSE_INTERNAL_FAILURE, "a fused node has lost '" + name + "'");
}

// Also for a provider of GPU memory, ONNX Runtime leaves on the host what its CPU nodes give.
opfuse_memory MemoryOf(const auto& value) {
  const bool is_on_gpu = value.GetTensorMemoryInfo().GetDeviceType() == OrtMemoryInfoDeviceType_GPU;
  return is_on_gpu ? OPFUSE_DEVICE : OPFUSE_HOST;
}

}  // namespace

FusedNode::FusedNode(Model model, const SessionSettings& settings, Ort::ConstNode source,
                     Ort::ConstNode fused)
    : OrtNodeComputeInfo{.ort_version_supported = kApiVersion},
      contexts_(std::move(model), settings.OptionsFor(fused.GetInputs()), settings.most_contexts),
      has_gpu_memory_(settings.memory_gpu.has_value()),
      callers_stream_(settings.stream) {
  const std::vector<std::string> inputs = NamesOf(fused.GetInputs());
  const std::vector<std::string> outputs = NamesOf(fused.GetOutputs());
  const std::vector<std::string> results = NamesOf(source.GetOutputs());
  for (const std::string& name : NamesOf(source.GetInputs()))
    input_positions_.push_back(PositionOf(name, inputs));
  output_positions_.resize(results.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    output_positions_[PositionOf(outputs[i], results)] = i;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return Guarded([&] { static_cast<FusedNode*>(self)->Run(Ort::KernelContext(context)); });
  };
}

void FusedNode::Run(const Ort::KernelContext& context) {
  std::vector<Tensor> inputs;
  inputs.reserve(input_positions_.size());
  for (const size_t position : input_positions_) {
    const Ort::ConstValue value = context.GetInput(position);
    const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
    inputs.emplace_back("", static_cast<opfuse_dtype>(type.GetElementType()),
                        value.GetTensorRawData(), type.GetShape(), MemoryOf(value));
  }
  std::vector<std::vector<int64_t>> unread;  // Of the widest type.
  const auto place = [&](size_t position, opfuse_tensor& output) {
    const std::span shape(output.shape, output.rank);
    if (const std::optional<size_t> own = output_positions_[position]) {
      Ort::UnownedValue value = context.GetOutput(*own, shape.data(), shape.size());
      output.data = value.GetTensorMutableRawData();
      output.memory = MemoryOf(value);
      return;
    }
    const int64_t elements = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    output.data = unread.emplace_back(elements).data();
  };
  const ContextPool::Loan loan = contexts_.Borrow(inputs);
  // Beside the CUDA provider, ONNX Runtime has a stream, and waits for it where it must.
  if (void* shared = has_gpu_memory_ ? context.GetGPUComputeStream() : nullptr) {
    if (callers_stream_ && *callers_stream_ != shared) {
      throw Error(OPFUSE_INVALID_INPUT,
                  "beside the CUDA provider, give the stream as that one's user_compute_stream");
    }
    loan->engine().RunPlacing(inputs, place, shared).value();
    return;
  }
  cudaStream_t stream = callers_stream_.value_or(loan->stream());
  const Result<> ran = loan->engine().RunPlacing(inputs, place, stream);
  // Also after a failure, since ONNX Runtime reuses the tensors at once.
  loan->engine().Wait().value();
  if (!ran) throw Error(ran.error());
}

}  // namespace opfuse::provider
