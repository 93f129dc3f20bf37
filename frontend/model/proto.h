// ONNX's messages. They are slow to compile, so only the sources in this folder include them.
#pragma once

#include <algorithm>
#include <functional>

#include "onnx/onnx_pb.h"

namespace opf {

namespace pb = ::opfuse_onnx;

inline bool IsStandardDomain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

// The domain of the model-local functions in which `optimize` shows fusions.
inline constexpr std::string_view kFusedDomain = "opfuse.fused";

template <class Field, class Predicate>
void EraseIf(Field& field, const Predicate& predicate) {
  field.erase(std::remove_if(field.begin(), field.end(), predicate), field.end());
}

// Calls `visit` on each graph that an attribute of `node` holds.
void ForEachSubgraph(const pb::NodeProto& node,
                     const std::function<void(const pb::GraphProto&)>& visit);

// The values of enclosing graphs that the subgraphs of `node` read, in order of first use.
std::vector<std::string> CapturedNames(const pb::NodeProto& node);

// Calls `visit` on the name of each value that `graph` or a graph inside it defines.
void ForEachDefinedName(const pb::GraphProto& graph,
                        const std::function<void(const std::string&)>& visit);

}  // namespace opf
