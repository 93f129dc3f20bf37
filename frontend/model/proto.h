// ONNX's messages. They are slow to compile, so only the sources in this folder include them.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "onnx/onnx_pb.h"

namespace opf {

namespace pb = ::opfuse_onnx;

using NodeList = google::protobuf::RepeatedPtrField<pb::NodeProto>;

inline bool IsStandardDomain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

// Older opsets broadcast and name their attributes differently.
inline constexpr int kOldestOpset = 7;

// The domain of the model-local functions in which `optimize` shows fusions.
inline constexpr std::string_view kFusedDomain = "opfuse.fused";

template <class Field, class Predicate>
void EraseIf(Field& field, const Predicate& predicate) {
  field.erase(std::remove_if(field.begin(), field.end(), predicate), field.end());
}

// 0 if `domain` is not among the imports.
int ImportedVersion(const google::protobuf::RepeatedPtrField<pb::OperatorSetIdProto>& imports,
                    const std::string& domain);

// Null if there is none of that name.
const pb::AttributeProto* FindAttribute(
    const google::protobuf::RepeatedPtrField<pb::AttributeProto>& attributes,
    std::string_view name);

pb::NodeProto MakeNode(const std::string& op_type, const std::vector<std::string>& inputs,
                       const std::string& output);

// Calls `visit` on each graph that an attribute of `node` holds.
void ForEachSubgraph(const pb::NodeProto& node,
                     const std::function<void(const pb::GraphProto&)>& visit);
void ForEachSubgraph(pb::NodeProto* node, const std::function<void(pb::GraphProto&)>& visit);

// Calls `visit` on each node of `graph` and of the graphs inside it.
void ForEachNode(const pb::GraphProto& graph,
                 const std::function<void(const pb::NodeProto&)>& visit);

// The values of enclosing graphs that the subgraphs of `node` read, in order of first use.
std::vector<std::string> CapturedNames(const pb::NodeProto& node);
std::vector<std::string> CapturedNames(const pb::GraphProto& graph);

// Whether it is an If, a Loop or a Scan, whose subgraphs are bodies that pass values by position.
bool IsControlFlow(const pb::NodeProto& node);

using Renamer = std::function<std::string(const std::string&)>;

// Renames the values of `graph` and of the graphs inside it. `defined` is asked once for each
// definition, and `captured` for each mention of a value of an enclosing graph.
void RenameValues(pb::GraphProto& graph, const Renamer& captured, const Renamer& defined);

// Calls `visit` on the name of each value that `graph` itself defines.
void ForEachOwnName(const pb::GraphProto& graph,
                    const std::function<void(const std::string&)>& visit);

// Calls `visit` on the name of each value that `graph` or a graph inside it defines.
void ForEachDefinedName(const pb::GraphProto& graph,
                        const std::function<void(const std::string&)>& visit);

// Makes names that no value or node of a graph has, nor any graph inside it.
class NameSource {
 public:
  explicit NameSource(const pb::GraphProto& graph);
  // `wanted` itself, if it is free.
  std::string Fresh(const std::string& wanted);

 private:
  absl::flat_hash_set<std::string> taken_;
  int next_number_ = 0;
};

}  // namespace opf
