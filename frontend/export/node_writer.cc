#include "frontend/export/node_writer.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "frontend/export/padding_mask.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int64_t kMaxSharedConstantBytes = 256;

pb::AttributeProto& AddAttribute(pb::NodeProto& node, const std::string& name,
                                 pb::AttributeProto::AttributeType type) {
  pb::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

std::string ContentOf(const Tensor& tensor) { return absl::StrCat(tensor.type(), tensor.view()); }

// A sparse or string initializer, which stays in the file as it is.
bool IsKeptInitializer(const Value* value) {
  return value->producer->op == Op::kOpaque && value->producer->spelling() == nullptr;
}

}  // namespace

pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, int64_t value) {
  pb::AttributeProto& attribute = AddAttribute(node, name, pb::AttributeProto::INT);
  attribute.set_i(value);
  return attribute;
}

pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, const Ints& values) {
  pb::AttributeProto& attribute = AddAttribute(node, name, pb::AttributeProto::INTS);
  attribute.mutable_ints()->Assign(values.begin(), values.end());
  return attribute;
}

pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name, double value) {
  pb::AttributeProto& attribute = AddAttribute(node, name, pb::AttributeProto::FLOAT);
  attribute.set_f(static_cast<float>(value));
  return attribute;
}

pb::AttributeProto& SetAttribute(pb::NodeProto& node, const std::string& name,
                                 const std::string& text) {
  pb::AttributeProto& attribute = AddAttribute(node, name, pb::AttributeProto::STRING);
  attribute.set_s(text);
  return attribute;
}

NodeWriter::NodeWriter(const Graph& graph, const SourceModel& source, const NonZeroSizes& nonzero,
                       NodeList& main)
    : graph_(graph), source_(source), nonzero_(nonzero), main_(main), nodes_(&main) {
  for (const pb::TensorProto& tensor : source.proto().graph().initializer()) {
    if (!source.initializers().contains(tensor.name())) claimed_.insert(tensor.name());
  }
  for (const auto& tensor : source.proto().graph().sparse_initializer()) {
    claimed_.insert(tensor.values().name());
  }
  for (const Value* input : graph.inputs()) {
    Require(input->name, input);
    defined_.insert(input->name);
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    Require(source.outputs()[i].name, graph.outputs()[i]);
  }
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kConstant && node.result()->constant()->bytes() <= kMaxSharedConstantBytes) {
      graph_constants_.emplace(ContentOf(*node.result()->constant()), node.result());
    }
    keeps_encoder_spelling_ |= UnsqueezesPaddingMask(node, source.opset());
    if (node.op != Op::kOpaque || node.spelling() == nullptr) continue;
    // A subgraph may reuse the name of a later value, which a rewrite may have moved up.
    ForEachSubgraph(*node.spelling()->proto, [&](const pb::GraphProto& inner) {
      ForEachDefinedName(inner, [&](const std::string& name) {
        if (!name.starts_with(kMadeUpPrefix)) claimed_.insert(name);
      });
    });
  }
}

void NodeWriter::Require(const std::string& name, const Value* value) {
  ports_.insert(name);
  if (!claimed_.insert(name).second || IsKeptInitializer(value)) return;
  if (value->producer->op != Op::kDims) required_.emplace(value, name);
}

std::string NodeWriter::FreshName(const std::string& stem) {
  for (;;) {
    std::string name = absl::StrCat(kMadeUpPrefix, stem, "_", next_suffix_[stem]++);
    if (!claimed_.contains(name)) return name;
  }
}

const std::string& NodeWriter::NameOf(const Value* value) {
  std::string& name = names_[value];
  if (!name.empty()) return name;
  const Node& producer = *value->producer;
  if (producer.op == Op::kDims) return name = Sizes(producer);
  const bool has_own_name = !value->name.empty() && !value->name.starts_with(kMadeUpPrefix);
  if (required_.contains(value)) {
    name = required_.at(value);
  } else if (IsKeptInitializer(value) || (has_own_name && claimed_.insert(value->name).second)) {
    name = value->name;
  } else if (producer.op == Op::kConstant) {
    return name = Constant(*producer.result()->constant());
  } else {
    name = FreshName("value");
  }
  if (producer.op == Op::kConstant) constants_.push_back({name, *producer.result()->constant()});
  if (producer.op == Op::kConstant || IsKeptInitializer(value)) defined_.insert(name);
  return name;
}

std::map<std::string, const Value*> NodeWriter::ValuesByName() const {
  std::map<std::string, const Value*> values;
  for (const auto& [value, name] : names_) values.emplace(name, value);
  return values;
}

NodeWriter::Names NodeWriter::NamesOf(const std::vector<Value*>& values) {
  Names names;
  for (const Value* value : values) names.push_back(NameOf(value));
  return names;
}

std::string NodeWriter::Constant(const Tensor& tensor) {
  const auto add = [&] { return constants_.emplace_back(FreshName("constant"), tensor).name; };
  if (tensor.bytes() > kMaxSharedConstantBytes) return add();
  const std::string content = ContentOf(tensor);
  if (!small_constants_.contains(content)) {
    // Importing the file would merge a new constant with an equal one that the graph has.
    const auto twin = graph_constants_.extract(content);
    const std::string name =
        twin && twin.mapped()->constant() != &tensor ? NameOf(twin.mapped()) : add();
    small_constants_.emplace(content, name);
  }
  return small_constants_.at(content);
}

pb::NodeProto& NodeWriter::Add(const std::string& op_type, const Names& inputs,
                               const std::string& output) {
  pb::NodeProto& proto = *nodes_->Add() =
      MakeNode(op_type, inputs, output.empty() ? FreshName("value") : output);
  defined_.insert(proto.output(0));
  return proto;
}

std::string NodeWriter::Compute(const std::string& op_type, const Names& inputs) {
  return Add(op_type, inputs).output(0);
}

void NodeWriter::Provide(const std::string& name, const Value* value) {
  const int nodes_before = main_.size();
  const std::string own = NameOf(value);
  if (defined_.contains(name)) return;
  if (main_.size() == nodes_before || main_.rbegin()->output(0) != own) {
    Add("Identity", {own}, name);
    return;
  }
  // These sizes have only just been computed, so their node can take the name.
  main_.rbegin()->set_output(0, name);
  defined_.insert(names_[value] = name);
  for (auto& [key, computed] : sizes_) {
    if (computed == own) computed = name;
  }
}

void NodeWriter::Write(const Node& node) {
  if (node.op == Op::kInput || node.op == Op::kConstant || node.op == Op::kDims) return;
  if (node.op == Op::kReturn) {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Provide(source_.outputs()[i].name, node.operands[i]);
    }
  } else if (node.op == Op::kComposite || node.op == Op::kOpaque) {
    if (node.spelling() != nullptr) WriteAsImported(node);
  } else {
    NameAfterOrigins(node, WritePrimitive(node));
  }
}

void NodeWriter::NameAfterOrigins(const Node& node, pb::NodeProto& proto) {
  if (node.origins.empty()) return;
  const pb::NodeProto& first = *node.origins[0]->proto;
  // A node made from several takes the name of the one that it resembles.
  const auto alike = std::ranges::find_if(node.origins, [&](const auto& origin) {
    return origin->op_type == proto.op_type() && !node_names_.contains(origin->name);
  });
  const pb::NodeProto& parent = alike == node.origins.end() ? first : *(*alike)->proto;
  if (!parent.name().empty() && node_names_.insert(parent.name()).second) {
    proto.set_name(parent.name());
  }
  if (parent.has_doc_string()) proto.set_doc_string(parent.doc_string());
  *proto.mutable_metadata_props() = parent.metadata_props();
}

void NodeWriter::WriteBody(const Node& fusion, NodeList& nodes) {
  const Graph& body = *fusion.body();
  for (size_t i = 0; i < fusion.operands.size(); ++i) {
    names_[body.inputs()[i]] = NameOf(fusion.operands[i]);
  }
  for (size_t i = 0; i < fusion.results.size(); ++i) {
    names_[body.outputs()[i]] = NameOf(fusion.results[i].get());
  }
  nodes_ = &nodes;
  const absl::Cleanup restore = [&] { nodes_ = &main_; };
  for (const Node& node : body.nodes()) {
    if (node.op != Op::kReturn) Write(node);
  }
}

void NodeWriter::NameSubgraphValues(std::span<Value* const> captured, pb::NodeProto& proto) {
  absl::flat_hash_map<std::string, std::string> outer;
  for (size_t i = 0; const std::string& name : CapturedNames(proto))
    outer.emplace(name, NameOf(captured[i++]));
  const auto read = [&](const std::string& name) {
    const auto found = outer.find(name);
    return found == outer.end() ? name : found->second;
  };
  const auto define = [&](const std::string& name) {
    if (name.starts_with(kMadeUpConstantPrefix)) return FreshName("constant");
    // An output may have become an initializer, which every subgraph sees.
    const bool clashes = defined_.contains(name) || (IsControlFlow(proto) && ports_.contains(name));
    return clashes || name.starts_with(kMadeUpPrefix) ? FreshName("value") : name;
  };
  ForEachSubgraph(&proto, [&](pb::GraphProto& inner) { RenameValues(inner, read, define); });
}

void NodeWriter::WriteAsImported(const Node& node) {
  pb::NodeProto proto = *node.spelling()->proto;
  size_t operand = 0;
  for (std::string& name : *proto.mutable_input()) {
    if (!name.empty()) name = NameOf(node.operands[operand++]);
  }
  NameSubgraphValues(std::span(node.operands).subspan(operand), proto);
  size_t result = 0;
  for (std::string& name : *proto.mutable_output()) {
    if (name.empty()) continue;
    name = NameOf(node.results[result++].get());
    defined_.insert(name);
  }
  if (proto.name().empty() && node.origins.size() > 1) {
    NameAfterOrigins(node, proto);
  } else if (!node_names_.insert(proto.name()).second) {
    proto.clear_name();
  }
  nodes_->Add(std::move(proto));
}

pb::NodeProto& NodeWriter::WritePrimitive(const Node& node) {
  if (node.op == Op::kMatMul) return WriteMatMul(node);
  if (node.op == Op::kReshape) return WriteReshape(node);
  const Value* result = node.result();
  const bool casts = node.op == Op::kCast || node.op == Op::kConvert;
  if (!Info(node.op).onnx && !casts && node.op != Op::kTranspose) {
    throw InternalError(Info(node.op).name, " has no ONNX spelling");
  }
  const Names inputs = NamesOf(node.operands);
  pb::NodeProto& proto =
      Add(casts ? "Cast" : std::string(Info(node.op).name), inputs, NameOf(result));
  if (casts) SetAttribute(proto, "to", static_cast<int64_t>(result->dtype()));
  if (node.op == Op::kTranspose) SetAttribute(proto, "perm", node.transpose().order);
  return proto;
}

// The rules give alpha, an addend and transposes only to matmuls that Gemm can spell.
pb::NodeProto& NodeWriter::WriteMatMul(const Node& node) {
  const attr::MatMul& attributes = node.matmul();
  Names inputs = NamesOf(node.operands);
  const Value* result = node.result();
  const bool transposes = attributes.transpose_a || attributes.transpose_b;
  if (inputs.size() == 2 && attributes.alpha == 1 && !transposes) {
    return Add("MatMul", inputs, NameOf(result));
  }
  // C is optional only from opset 11.
  if (inputs.size() == 2 && source_.opset() < 11) {
    inputs.push_back(Constant(Tensor::Scalar(result->dtype(), 0)));
  }
  pb::NodeProto& gemm = Add("Gemm", inputs, NameOf(result));
  if (attributes.alpha != 1) SetAttribute(gemm, "alpha", attributes.alpha);
  if (attributes.transpose_a) SetAttribute(gemm, "transA", int64_t{1});
  if (attributes.transpose_b) SetAttribute(gemm, "transB", int64_t{1});
  return gemm;
}

}  // namespace opf
