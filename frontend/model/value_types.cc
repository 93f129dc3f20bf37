#include "frontend/model/value_types.h"

#include <set>

#include "frontend/model/inference.h"
#include "frontend/tensors/tensor_proto.h"
#include "onnx/defs/schema.h"
#include "support/error.h"

namespace opf {
namespace {

using ValueNames = std::set<std::string>;

void ForEachDeclaration(const pb::GraphProto& graph,
                        const std::function<void(const pb::ValueInfoProto&)>& visit) {
  for (const pb::NodeProto& node : graph.node())
    ForEachSubgraph(node, [&](const pb::GraphProto& inner) { ForEachDeclaration(inner, visit); });
  for (const auto* infos : {&graph.value_info(), &graph.output(), &graph.input()})
    std::ranges::for_each(*infos, visit);
}

bool HasFreeSize(const pb::ValueInfoProto& info) {
  return std::ranges::any_of(info.type().tensor_type().shape().dim(), [](const auto& dim) {
    return !dim.has_dim_value() || dim.dim_value() < 0;
  });
}

// A Squeeze with no axes drops whichever sizes are 1, and an If often chooses whether to squeeze.
ValueNames RanksThatSizesMayDecide(const pb::GraphProto& graph) {
  ValueNames names;
  ForEachNode(graph, [&](const pb::NodeProto& node) {
    const bool squeezes_all = node.op_type() == "Squeeze" && node.attribute().empty() &&
                              (node.input_size() < 2 || node.input(1).empty());
    if (squeezes_all || node.op_type() == "If")
      names.insert(node.output().begin(), node.output().end());
  });
  return names;
}

ValueNames WithDescendants(ValueNames names, const pb::GraphProto& graph) {
  const auto is_listed = [&](const std::string& name) {
    return !name.empty() && names.contains(name);
  };
  ForEachNode(graph, [&](const pb::NodeProto& node) {
    if (std::ranges::any_of(node.input(), is_listed))
      names.insert(node.output().begin(), node.output().end());
  });
  return names;
}

void ForgetStatedSizes(pb::GraphProto& graph, const ValueNames& believed,
                       const ValueNames& unranked, bool is_main) {
  const auto forget = [&](pb::ValueInfoProto& info) {
    if (believed.contains(info.name()) || !info.type().tensor_type().has_shape()) return;
    auto& tensor = *info.mutable_type()->mutable_tensor_type();
    for (auto& dim : *tensor.mutable_shape()->mutable_dim()) dim.Clear();
    if (unranked.contains(info.name())) tensor.clear_shape();
  };
  if (!is_main) std::ranges::for_each(*graph.mutable_input(), forget);
  std::ranges::for_each(*graph.mutable_value_info(), forget);
  std::ranges::for_each(*graph.mutable_output(), forget);
  for (pb::NodeProto& node : *graph.mutable_node()) {
    ForEachSubgraph(&node, [&](pb::GraphProto& inner) {
      ForgetStatedSizes(inner, believed, unranked, /*is_main=*/false);
    });
  }
}

// Inference takes neither a sparse operand for a dense one, nor -1 for a free size.
void DeclareInputsPlainly(pb::GraphProto& graph) {
  for (const auto& sparse : std::exchange(*graph.mutable_sparse_initializer(), {})) {
    pb::ValueInfoProto& input = *graph.add_input();
    input.set_name(sparse.values().name());
    auto& tensor = *input.mutable_type()->mutable_tensor_type();
    tensor.set_elem_type(sparse.values().data_type());
    for (const int64_t size : sparse.dims()) tensor.mutable_shape()->add_dim()->set_dim_value(size);
  }
  for (pb::ValueInfoProto& input : *graph.mutable_input()) {
    if (!HasFreeSize(input)) continue;
    for (auto& dim : *input.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim()) {
      if (dim.dim_value() < 0) dim.Clear();
    }
  }
}

std::map<std::string, Type> InferBelieving(pb::ModelProto model, const ValueNames& believed,
                                           const ValueNames& unranked) {
  pb::GraphProto& graph = *model.mutable_graph();
  ForgetStatedSizes(graph, believed, unranked, /*is_main=*/true);
  DeclareInputsPlainly(graph);
  const pb::GraphProto stated = graph;
  try {
    InferValueInfo(model);
  } catch (const std::runtime_error&) {
    graph = stated;  // Inference is only an aid.
  }
  std::map<std::string, Type> types;
  ValueNames ambiguous;  // Two subgraphs may each have a value of one name.
  ForEachDeclaration(graph, [&](const pb::ValueInfoProto& info) {
    Type type = DeclaredType(info);
    if (type.rank() > kMaxRank) type = Type::Unranked(type.dtype);
    const auto [entry, is_new] = types.emplace(info.name(), type);
    if (!is_new && entry->second.dtype != type.dtype) ambiguous.insert(info.name());
    if (!is_new && entry->second != type) entry->second = Type::Unranked(type.dtype);
  });
  std::erase_if(types, [&](const auto& entry) { return ambiguous.contains(entry.first); });
  return types;
}

// The outputs of the operators that ONNX does not know.
ValueNames UninferredValues(const pb::ModelProto& model) {
  ValueNames names;
  for (const pb::NodeProto& node : model.graph().node()) {
    const int version = ImportedVersion(model.opset_import(), node.domain());
    const std::string domain = IsStandardDomain(node.domain()) ? "" : node.domain();
    if (pb::OpSchemaRegistry::Schema(node.op_type(), version, domain) == nullptr)
      names.insert(node.output().begin(), node.output().end());
  }
  return names;
}

}  // namespace

bool Contradicts(const Type& stated, const Type& inferred) {
  for (int axis = 0; axis < std::min(stated.rank(), inferred.rank()); ++axis) {
    const Dim& size = inferred.shape[axis];
    if (size.is_constant() && stated.shape[axis].is_constant() && stated.shape[axis] != size)
      return true;
  }
  return false;
}

Type DeclaredType(const pb::ValueInfoProto& info) {
  const auto& tensor = info.type().tensor_type();
  Type type{static_cast<DType>(tensor.elem_type()), {}, tensor.has_shape()};
  for (const auto& dim : tensor.shape().dim()) {
    type.shape.push_back(dim.has_dim_value() && dim.dim_value() >= 0
                             ? Dim(dim.dim_value())
                             : Dim::Symbol(absl::StrCat(info.name(), "[", type.rank(), "]")));
  }
  return type;
}

pb::ValueInfoProto SizeLabels::Declare(const std::string& name, const Type& type) {
  pb::ValueInfoProto info;
  info.set_name(name);
  if (type.dtype == DType::kUnknown) return info;
  auto& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(static_cast<int>(type.dtype));
  if (type.has_shape) tensor.mutable_shape();
  for (int axis = 0; axis < type.rank(); ++axis) {
    const Dim& size = type.shape[axis];
    auto& dim = *tensor.mutable_shape()->add_dim();
    if (size.is_constant()) {
      dim.set_dim_value(size.constant());
    } else if (size.symbol() != nullptr) {
      dim.set_dim_param(*size.symbol());
    } else {
      // Not the formula's text: an exporter may have given that name to a size that differs.
      auto known = std::ranges::find(formulas_, size, [](auto& entry) { return entry.first; });
      if (known == formulas_.end())
        known = formulas_.emplace(known, size, absl::StrCat(name, "[", axis, "]"));
      dim.set_dim_param(known->second);
    }
  }
  return info;
}

std::map<std::string, Type> InferValueTypes(const pb::ModelProto& model) {
  ValueNames unranked = RanksThatSizesMayDecide(model.graph());
  std::map<std::string, Type> types = InferBelieving(model, {}, unranked);
  std::erase_if(unranked, [&](const std::string& name) {
    return types.contains(name) && types.at(name).has_shape;
  });
  const ValueNames uninferred = UninferredValues(model);
  const bool sizes_vary = std::ranges::any_of(model.graph().input(), HasFreeSize);
  ValueNames believed;
  bool is_stale = false;
  ForEachDeclaration(model.graph(), [&](const pb::ValueInfoProto& info) {
    const auto inferred = types.find(info.name());
    is_stale |= inferred != types.end() && Contradicts(DeclaredType(info), inferred->second);
    // A shape of numbers alone may be from before an input was made dynamic.
    if (uninferred.contains(info.name()) && (!sizes_vary || HasFreeSize(info)))
      believed.insert(info.name());
  });
  if (is_stale) believed.clear();
  if (believed.empty() && unranked.empty()) return types;
  return InferBelieving(model, believed, WithDescendants(std::move(unranked), model.graph()));
}

}  // namespace opf
