#include "ir/onnx/importer.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/onnx/lowering.h"
#include "ir/onnx/proto.h"
#include "ir/onnx/tensor_proto.h"

namespace opf {
namespace {

// Inputs up to this size are cheap to read on the host before each run.
constexpr int64_t kMaxShapeInputElements = 1024;

bool IsKnown(const Value* value) {
  return value->producer->op == Op::kConstant || value->producer->op == Op::kDims;
}

const Lowering& FindLowering(const pb::NodeProto& proto, int opset) {
  const bool standard = IsStandardDomain(proto.domain());
  const Lowering* lowering = LoweringTable::Get().Find(
      standard ? proto.op_type() : absl::StrCat(proto.domain(), ".", proto.op_type()));
  if (lowering == nullptr) {
    throw Unsupported("the operator ", Quoted(proto.op_type()),
                      standard ? "" : absl::StrCat(" of the domain ", Quoted(proto.domain())),
                      " is not supported");
  }
  if (standard && opset < kOldestOpset) {
    throw Unsupported("opset ", opset, " is not supported; the oldest is ", kOldestOpset);
  }
  return *lowering;
}

// One lowered node: a graph from the inputs that it gives to the outputs that it gives.
Graph LowerToBody(const Lowering& lowering, const std::shared_ptr<const Origin>& origin, int opset,
                  const std::vector<Value*>& inputs) {
  Graph body;
  Builder builder(body, body.return_node(), {origin});
  std::vector<Value*> local(inputs.size());
  DType narrow = DType::kUnknown;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value* outer = inputs[i];
    if (outer == nullptr) continue;
    if (!outer->type.has_shape) throw Unsupported("the shape of its input ", i, " is not known");
    if (!IsComputable(outer->dtype())) {
      throw Unsupported("the type ", outer->dtype(), " is not supported");
    }
    local[i] = body.AddInput(outer->type);
    // The lowering sees constants themselves, so that it can read and fold them.
    if (IsKnown(outer))
      local[i] = body.InsertCopy(body.return_node(), *outer->producer, {}).result();
    if (narrow == DType::kUnknown && IsFloat(outer->dtype())) narrow = outer->dtype();
    if (lowering.form == Form::kWidened) {
      local[i] = Convert(builder.Wrap(local[i]), Widened(outer->dtype()));
    }
  }
  OnnxOp op(*origin->proto, opset, builder, std::move(local));
  const Results results = lowering.lower(op);
  for (int i = 0; i < op.output_count(); ++i) {
    if (!op.has_output(i)) continue;
    if (i >= std::ssize(results)) throw Unsupported("its output ", i, " is not supported");
    if (results[i].rank() > kMaxRank) throw Unsupported("it gives more than ", kMaxRank, " axes");
    const bool narrows =
        lowering.form == Form::kWidened && IsHalf(narrow) && IsFloat(results[i].dtype());
    body.AddOutput(narrows ? Convert(results[i], narrow) : results[i]);
  }
  body.EraseDeadNodes();
  return body;
}

class Importer {
 public:
  Importer(const SourceModel& model, const Bindings& bindings, FloatTypes floats)
      : model_(model), floats_(floats), builder_(imported_.graph) {
    const std::vector<Type> types = BindInputTypes(model, bindings);
    for (size_t i = 0; i < types.size(); ++i) {
      const std::string& name = model.inputs()[i].name;
      scope_[name] = imported_.graph.AddInput(types[i], name);
      for (const Dim& dim : types[i].shape) dim.CollectSymbols(input_symbols_);
      if (bindings.values.contains(name))
        scope_[name] = builder_.Constant(bindings.values.at(name));
    }
  }

  Imported Run() && {
    for (const auto& origin : model_.nodes()) {
      try {
        ImportNode(origin);
      } catch (const Error& error) {
        throw error.Within(Describe({origin}));
      }
    }
    for (const Port& output : model_.outputs()) imported_.graph.AddOutput(Operand(output.name));
    imported_.graph.EraseDeadNodes();
    return std::move(imported_);
  }

 private:
  Value* Operand(const std::string& name) {
    Value*& value = scope_[name];
    if (value == nullptr) {
      value = Initializer(name);
      value->name = name;
    }
    if (floats_ == FloatTypes::kAllF64 && IsFloat(value->dtype()) && value->type.has_shape) {
      value = Convert(builder_.Wrap(value), DType::kF64);
    }
    return value;
  }

  Value* Initializer(const std::string& name) {
    const auto found = model_.initializers().find(name);
    if (found != model_.initializers().end()) return builder_.Constant(found->second);
    const std::string why = absl::StrCat("the initializer ", Quoted(name),
                                         " is sparse or holds strings, which is not supported");
    return builder_.EmitNode(Op::kOpaque, {}, {.text = why}, {Type::Unranked(DType::kUnknown)})
        .result();
  }

  void ImportNode(const std::shared_ptr<const Origin>& origin) {
    const pb::NodeProto& proto = *origin->proto;
    builder_.set_origins({origin});
    std::vector<Value*> inputs;
    for (const std::string& name : proto.input()) {
      inputs.push_back(name.empty() ? nullptr : Operand(name));
    }
    std::vector<Value*> results;
    try {
      results = Lower(origin, inputs);
    } catch (const UnknownOperand& error) {
      NoteShapeInputs(inputs[error.index()]);
      results = KeepOpaque(origin, inputs, error.what());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnsupported) throw;
      results = KeepOpaque(origin, inputs, error.what());
    }
    auto result = results.begin();
    for (const std::string& name : proto.output()) {
      if (name.empty()) continue;
      if ((*result)->name.empty()) (*result)->name = name;
      scope_[name] = *result++;
    }
  }

  std::vector<Value*> Lower(const std::shared_ptr<const Origin>& origin,
                            std::vector<Value*> inputs) {
    const Lowering& lowering = FindLowering(*origin->proto, model_.opset());
    Graph body = LowerToBody(lowering, origin, model_.opset(), inputs);
    std::erase(inputs, nullptr);
    const bool trivial = std::ranges::all_of(body.outputs(), [](const Value* output) {
      return IsKnown(output) || output->producer->op == Op::kInput;
    });
    // Export finds symbolic sizes in the graph's inputs, so a node on any other size stays whole.
    if ((lowering.form == Form::kPrimitive || trivial) && HaveInputSizesOnly(inputs)) {
      return Open(body, inputs);
    }
    const std::vector<Type> types = [&] {
      std::vector<Type> all;
      for (const Value* output : body.outputs()) all.push_back(output->type);
      return all;
    }();
    Attributes attributes{.text = origin->op_type,
                          .body = std::make_shared<Graph>(std::move(body)),
                          .spelling = origin};
    return builder_.EmitNode(Op::kComposite, std::move(inputs), std::move(attributes), types)
        .result_values();
  }

  // Inlines `body`, with the operands themselves in place of its copies of them.
  std::vector<Value*> Open(Graph& body, const std::vector<Value*>& operands) {
    for (Node& node : body.nodes()) {
      for (size_t i = 0; node.op == Op::kConstant && i < operands.size(); ++i) {
        const Tensor* tensor = operands[i]->constant();
        if (tensor != nullptr && tensor->data() == node.attributes.tensor.data() &&
            operands[i]->type == node.result()->type) {
          Graph::ReplaceUses(node.result(), body.inputs()[i]);
        }
      }
    }
    body.EraseDeadNodes();
    const std::vector<Expr> results = builder_.Inline(body, operands);
    return {results.begin(), results.end()};
  }

  bool HaveInputSizesOnly(const std::vector<Value*>& values) const {
    std::set<std::string> symbols;
    for (const Value* value : values) {
      for (const Dim& dim : value->shape()) dim.CollectSymbols(symbols);
    }
    return std::ranges::includes(input_symbols_, symbols);
  }

  std::vector<Value*> KeepOpaque(const std::shared_ptr<const Origin>& origin,
                                 std::vector<Value*> operands, const std::string& why) {
    std::erase(operands, nullptr);
    for (const std::string& name : CapturedNames(*origin->proto)) operands.push_back(Operand(name));
    std::vector<Type> types;
    for (const std::string& name : origin->proto->output()) {
      if (name.empty()) continue;
      Type& type = types.emplace_back(model_.StatedType(name));
      // Exporters reuse names such as "batch" loosely, so a stated name proves nothing.
      for (int axis = 0; axis < type.rank(); ++axis) {
        Dim& dim = type.shape[axis];
        if (!dim.is_constant()) dim = Dim::Symbol(absl::StrCat(name, "[", axis, "]"));
      }
    }
    return builder_
        .EmitNode(Op::kOpaque, std::move(operands), {.text = why, .spelling = origin}, types)
        .result_values();
  }

  void NoteShapeInputs(const Value* needed) {
    std::set<std::string> names;
    absl::flat_hash_set<const Value*> seen = {needed};
    std::vector<const Value*> pending = {needed};
    while (!pending.empty()) {
      const Value* value = pending.back();
      pending.pop_back();
      if (!value->type.is_static() || value->type.elements() > kMaxShapeInputElements) return;
      if (value->producer->op == Op::kInput) names.insert(value->name);
      for (const Value* operand : value->producer->operands) {
        if (seen.insert(operand).second) pending.push_back(operand);
      }
    }
    imported_.shape_inputs.merge(names);
  }

  const SourceModel& model_;
  FloatTypes floats_;
  Imported imported_;
  Builder builder_;
  absl::flat_hash_map<std::string, Value*> scope_;
  std::set<std::string> input_symbols_;
};

}  // namespace

Imported Import(const SourceModel& model, const Bindings& bindings, FloatTypes floats) {
  return Importer(model, bindings, floats).Run();
}

}  // namespace opf
