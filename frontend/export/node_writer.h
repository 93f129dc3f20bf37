// Spells IR nodes as ONNX nodes of the source's opset, and names their values.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "frontend/model/proto.h"
#include "frontend/model/source_model.h"
#include "frontend/tensors/tensor_proto.h"
#include "ir/sizes/nonzero_sizes.h"

namespace opf {

// Names that we make up begin so. They are never kept, but numbered anew in the order of writing,
// so that optimizing an optimized file gives the same names.
inline constexpr std::string_view kMadeUpPrefix = "opfuse_";
inline constexpr std::string_view kMadeUpConstantPrefix = "opfuse_constant";

class NodeWriter {
 public:
  // Nodes go to `main`, except those of fusions.
  NodeWriter(const Graph& graph, const SourceModel& source, const NonZeroSizes& nonzero,
             NodeList& main);

  void Write(const Node& node);
  // Writes the body of a fusion to `nodes`, under the names that the main graph uses.
  void WriteBody(const Node& fusion, NodeList& nodes);

  const std::string& NameOf(const Value* value);
  // The value that each written name stands for.
  std::map<std::string, const Value*> ValuesByName() const;
  // The initializers that the written nodes read.
  const std::vector<NamedTensor>& constants() const { return constants_; }

 private:
  using Names = std::vector<std::string>;

  void Require(const std::string& name, const Value* value);
  std::string FreshName(const std::string& stem);
  Names NamesOf(const std::vector<Value*>& values);
  std::string Constant(const Tensor& tensor);

  pb::NodeProto& Add(const std::string& op_type, const Names& inputs,
                     const std::string& output = {});
  std::string Compute(const std::string& op_type, const Names& inputs);
  void Provide(const std::string& name, const Value* value);

  void NameAfterOrigins(const Node& node, pb::NodeProto& proto);
  void NameSubgraphValues(std::span<Value* const> captured, pb::NodeProto& proto);
  void WriteAsImported(const Node& node);
  pb::NodeProto& WritePrimitive(const Node& node);
  pb::NodeProto& WriteMatMul(const Node& node);
  pb::NodeProto& WriteReshape(const Node& node);
  pb::NodeProto& WriteFreeReshape(DType dtype, const Shape& from, const Shape& to,
                                  const std::string& input, const std::string& output);
  pb::NodeProto& WriteExactReshape(const Shape& to, const std::string& input,
                                   const std::string& output);
  pb::NodeProto& WriteAxes(const std::string& op_type, const std::string& input, const Ints& axes,
                           const std::string& output);

  // Sizes are computed where they are first read, wherever the source computed them.
  std::string Sizes(const Node& dims);
  // Each returns the name of an i64 vector that is computed in the main graph.
  std::string SizesVector(const Shape& dims);
  std::string Size(const Dim& dim);
  std::string Size(const Dim::Factor& factor);
  std::string ComputeFactor(const Dim::Factor& factor);
  std::string SymbolSize(const std::string& symbol);

  const Graph& graph_;
  const SourceModel& source_;
  const NonZeroSizes& nonzero_;
  NodeList& main_;
  NodeList* nodes_;
  bool keeps_encoder_spelling_ = false;  // See padding_mask.h.
  absl::flat_hash_map<const Value*, std::string> required_;
  std::map<const Value*, std::string> names_;
  absl::flat_hash_set<std::string> claimed_;  // No other value may take these.
  absl::flat_hash_set<std::string> ports_;
  absl::flat_hash_set<std::string> defined_;
  absl::flat_hash_set<std::string> node_names_;
  absl::flat_hash_map<std::string, int> next_suffix_;
  // Both by content: the names of those that are written, and those of the graph.
  absl::flat_hash_map<std::string, std::string> small_constants_;
  absl::flat_hash_map<std::string, const Value*> graph_constants_;
  absl::flat_hash_map<std::string, std::string> sizes_;
  std::vector<NamedTensor> constants_;
};

pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, int64_t value);
pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, const Ints& values);
pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, double value);
pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name,
                                 const std::string& text);

}  // namespace opf
