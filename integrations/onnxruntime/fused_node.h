// Runs one group of nodes, or one EPContext node.
#pragma once

#include <vector>

#include "context_pool.h"
#include "guarded.h"
#include "session_settings.h"

namespace opfuse::provider {

class FusedNode : public OrtNodeComputeInfo {
 public:
  // The model's ports are those of `source`. ONNX Runtime may give `fused` them in another order,
  // and without the outputs that nothing reads.
  FusedNode(Model model, const SessionSettings& settings, Ort::ConstNode source,
            Ort::ConstNode fused);

  ContextPool& contexts() { return contexts_; }

 private:
  void Run(const Ort::KernelContext& context);

  ContextPool contexts_;
  bool has_gpu_memory_;
  std::optional<cudaStream_t> callers_stream_;
  // Among the ports of the fused node, for each of the model's.
  std::vector<size_t> input_positions_;
  std::vector<std::optional<size_t>> output_positions_;
};

}  // namespace opfuse::provider
