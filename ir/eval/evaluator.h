// The CPU evaluator: the meaning of every op. It is the CPU device, the constant folder and the
// oracle for generated kernels, with which it shares no arithmetic.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// It also sees the nodes of a loop's body, in each iteration.
using NodeObserver = std::function<void(const Node&, const std::vector<Tensor>& operands,
                                        const std::vector<Tensor>& results)>;

// Sizes must be static. Inside a body, 16-bit floats are held as fp32, as in a kernel.
std::vector<Tensor> Evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const NodeObserver& after_node = {}, uint64_t seed = 0);
std::vector<Tensor> EvaluateNode(const Node& node, const std::vector<Tensor>& operands);
Tensor EvaluatePrimitive(Op op, const Attributes& attributes, const std::vector<Tensor>& operands,
                         const Type& type);

// The elements of a value that constants alone give, if that takes at most `most_nodes` nodes and
// no value with more than `most_elements`.
std::optional<Tensor> EvaluateIfConstant(const Value* value, size_t most_nodes,
                                         int64_t most_elements);

Tensor BroadcastTo(const Tensor& tensor, const Ints& sizes);

// The result of a reduction over no elements.
Tensor ReduceIdentity(Op reduce, DType dtype);

}  // namespace opf
