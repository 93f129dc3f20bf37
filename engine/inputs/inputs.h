// Matching a caller's tensors to a model's inputs, and making up those that are missing.
#pragma once

#include <string>
#include <vector>

#include "engine/options.h"
#include "frontend/tensors/tensor_proto.h"

namespace opf {

// A tensor in the caller's memory.
struct TensorView {
  std::string name;
  DType dtype = DType::kUnknown;
  Ints sizes;
  void* data = nullptr;
  bool on_device = false;

  static TensorView Of(const NamedTensor& named);
  bool is_given() const { return dtype != DType::kUnknown; }
  Type type() const { return {dtype, ToShape(sizes)}; }
  // Shares the caller's memory if it is aligned for its type. Host memory only.
  Tensor AsTensor() const;
};

std::vector<TensorView> ViewsOf(const std::vector<NamedTensor>& tensors);

// One view for each port, empty where none is given. Views without a name go by position.
std::vector<TensorView> MatchPorts(const std::vector<Port>& ports,
                                   const std::vector<TensorView>& views, std::string_view role);

// The sizes that the options and the given inputs fix, and the defaults of inputs not given. A
// dimension with a range and no input takes its typical size.
Bindings BindInputs(const SourceModel& model, const Options& options,
                    const std::vector<TensorView>& inputs);

// Imports for host inputs, of which some may be missing. Where data decides a shape or a branch,
// the CPU evaluator finds out which, and the graph holds for these inputs alone.
Graph ImportFor(const SourceModel& model, const Options& options,
                const std::vector<TensorView>& inputs, FloatTypes floats = FloatTypes::kAsWritten);

// The given inputs, and seeded random ones for the rest that have no default, in the model's order.
std::vector<NamedTensor> CompleteInputs(const SourceModel& model, const Options& options,
                                        const std::vector<TensorView>& given);

}  // namespace opf
