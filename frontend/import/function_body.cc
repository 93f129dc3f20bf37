#include "frontend/import/function_body.h"

#include <algorithm>

#include "frontend/import/node_importer.h"
#include "frontend/model/functions.h"
#include "ir/graph/subgraph.h"
#include "onnx/defs/schema.h"

namespace opf {
namespace {

constexpr int64_t kMaxIterations = 64;

// Not an Error, so that it passes the nodes of the body unchanged.
struct OperandNeeded : std::exception {
  explicit OperandNeeded(int index) : index(index) {}
  int index;
};

std::vector<pb::TypeProto> InputTypes(const OnnxOp& op) {
  std::vector<pb::TypeProto> types(op.input_count());
  for (int i = 0; i < op.input_count(); ++i) {
    if (!op.has_input(i)) continue;
    auto& tensor = *types[i].mutable_tensor_type();
    tensor.set_elem_type(static_cast<int>(op.input(i).dtype()));
    auto& shape = *tensor.mutable_shape();
    for (const Dim& dim : op.input(i)->shape()) {
      auto& stated = *shape.add_dim();
      if (dim.is_constant()) stated.set_dim_value(dim.constant());
    }
  }
  return types;
}

pb::FunctionProto BuildBody(const pb::OpSchema& schema, const OnnxOp& op) {
  if (const pb::FunctionProto* fixed = schema.GetFunction(op.opset())) return *fixed;
  pb::FunctionProto function;
  try {
    const pb::FunctionBodyBuildContextImpl context(op.proto(), InputTypes(op));
    if (schema.BuildContextDependentFunction(context, function, op.opset())) return function;
  } catch (const std::exception& error) {
    throw Unsupported("ONNX gives it no function body: ", error.what());
  }
  throw Unsupported("ONNX gives it no function body for these types and attributes");
}

const pb::AttributeProto* DefaultAttribute(const pb::OpSchema& schema, const std::string& name) {
  const auto declared = schema.attributes().find(name);
  if (declared == schema.attributes().end()) return nullptr;
  return declared->second.default_value.has_type() ? &declared->second.default_value : nullptr;
}

int OpsetOf(const pb::FunctionProto& function, int fallback) {
  const int imported = ImportedVersion(function.opset_import(), "");
  return imported == 0 ? fallback : imported;
}

// A value that the body needs is known once the operands behind it are.
[[noreturn]] void AskForOperand(const OnnxOp& op, const Question& question) {
  for (int i = 0; i < op.input_count(); ++i) {
    if (!op.has_input(i) || op.input(i)->constant() != nullptr) continue;
    const Value* operand = op.input(i);
    bool needed = false;
    NodesBehind({question.value}, [&](const Value* value) { return needed |= value == operand; });
    if (needed) throw OperandNeeded(i);
  }
  throw Unsupported("its function body needs a value that is not known");
}

}  // namespace

bool HasFunctionBody(const pb::NodeProto& node, int opset) {
  const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(node.op_type(), opset);
  return schema != nullptr && (schema->HasFunction() || schema->HasContextDependentFunction());
}

Results LowerFunctionBody(OnnxOp& op, FloatTypes floats) {
  const pb::OpSchema& schema = *pb::OpSchemaRegistry::Schema(op.proto().op_type(), op.opset());
  const auto function = std::make_shared<pb::FunctionProto>(BuildBody(schema, op));
  BindAttributes(*function->mutable_node(), op.proto(),
                 [&](const std::string& name) { return DefaultAttribute(schema, name); });
  Scope scope(static_cast<Scope*>(nullptr));
  for (int i = 0; i < function->input_size(); ++i) {
    scope.Define(function->input(i), op.has_input(i) ? Item(op.input(i)) : Item());
  }
  const Oracle oracle = [&](const Question& question) -> Reply { AskForOperand(op, question); };
  NodeImporter importer(op.builder(), {OpsetOf(*function, op.opset()), floats, kMaxIterations,
                                       oracle, /*primitives_only=*/true});
  try {
    importer.ImportNodes(function->node(), function, scope);
  } catch (const OperandNeeded& needed) {
    throw UnknownOperand(needed.index);
  }
  Results results;
  for (int i = 0; i < std::min(op.output_count(), function->output_size()); ++i) {
    // A body leaves out what the call does not ask for, and nothing reads that result.
    results.push_back(op.has_output(i) ? op.builder().Wrap(scope.Find(function->output(i)).tensor())
                                       : op.builder().Size(0));
  }
  return results;
}

}  // namespace opf
