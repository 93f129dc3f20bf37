#include "frontend/import/spell.h"

#include <algorithm>

#include "frontend/export/node_writer.h"
#include "frontend/import/node_importer.h"
#include "frontend/model/normalize.h"

namespace opf {
namespace {

void Change(pb::NodeProto& proto, const std::string& name, const OnnxAttribute& value) {
  EraseIf(*proto.mutable_attribute(), [&](const auto& old) { return old.name() == name; });
  std::visit([&](const auto& given) { SetAttribute(proto, name, given); }, value);
}

std::vector<Expr> ImportSpelled(Builder& builder, int opset, pb::NodeProto proto,
                                const std::vector<Value*>& inputs, const OnnxAttributes& changes) {
  for (const auto& [name, value] : changes) Change(proto, name, value);
  Scope scope(static_cast<Scope*>(nullptr));
  proto.clear_input();
  for (Value* input : inputs) {
    proto.add_input(input == nullptr ? "" : absl::StrCat(proto.input_size()));
    scope.Define(*proto.input().rbegin(), input);
  }
  const auto origin = MakeOrigin(std::make_shared<pb::NodeProto>(std::move(proto)), 0);
  std::vector<Expr> results;
  for (const Item& item : NodeImporter(builder, {opset}).ImportNode(origin, scope))
    results.push_back(builder.Wrap(item.tensor()));
  return results;
}

}  // namespace

std::vector<Expr> SpellAll(Builder& builder, int opset, std::string_view op_type,
                           const std::vector<Value*>& inputs, const OnnxAttributes& attributes,
                           int outputs) {
  pb::NodeProto proto;
  proto.set_op_type(op_type);
  for (int i = 0; i < outputs; ++i) proto.add_output("y");
  return ImportSpelled(builder, opset, std::move(proto), inputs, attributes);
}

std::vector<Expr> RespellAll(Builder& builder, int opset, const Node& like,
                             const std::vector<Value*>& inputs, const OnnxAttributes& changes,
                             std::string_view op_type) {
  pb::NodeProto proto = *like.spelling()->proto;
  if (!op_type.empty()) proto.set_op_type(op_type);
  return ImportSpelled(builder, opset, std::move(proto), inputs, changes);
}

bool IsOnnx(const Node& node, std::string_view op_type) {
  return node.op == Op::kComposite && node.composite().name == op_type &&
         node.spelling() != nullptr && IsStandardDomain(node.spelling()->proto->domain());
}

}  // namespace opf
