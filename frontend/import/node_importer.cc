#include "frontend/import/node_importer.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "frontend/flow/flow.h"
#include "frontend/import/function_body.h"
#include "frontend/import/narrow_values.h"
#include "frontend/import/quantizers.h"
#include "frontend/model/normalize.h"
#include "frontend/model/sparse.h"
#include "frontend/model/upgrade_steps.h"
#include "frontend/tensors/tensor_proto.h"
#include "ir/eval/evaluator.h"
#include "ir/sizes/counts.h"
#include "support/interrupt.h"

namespace opf {
namespace {

// Constants that decide shapes are few and small. These bound the search for them.
constexpr size_t kMaxConstantValues = 256;
constexpr int64_t kMaxConstantElements = int64_t{1} << 16;

bool IsKnown(const Value* value) {
  return value->producer->op == Op::kConstant || value->producer->op == Op::kDims;
}

bool IsEmptyReshape(const Node& node) {
  return node.op == Op::kReshape && node.result()->type.is_static() &&
         node.result()->type.elements() == 0;
}

bool IsCheap(const Node& node) {
  const auto is_small = [](const auto& value) {
    return value->type.is_static() && value->type.elements() <= kMaxConstantElements;
  };
  return node.op != Op::kOpaque && node.op != Op::kLoop &&
         std::ranges::all_of(node.results, is_small) && !HasSymbols(node.attributes) &&
         (node.body() == nullptr || std::ranges::all_of(node.body()->nodes(), IsCheap));
}

std::optional<Tensor> EvaluateConstant(const Value* value) {
  return EvaluateIfConstant(value, kMaxConstantValues, kMaxConstantElements);
}

// The builder folds small primitives, but not a body that counts positions, as Range's does.
std::vector<Value*> FoldIfSmall(Builder& builder, const Node& node) {
  const auto is_small = [](const Value* value) {
    return value->type.elements() <= kMaxEagerElements;
  };
  std::vector<Value*> results = node.result_values();
  if (!std::ranges::all_of(node.operands, &Value::constant) || !IsCheap(node) ||
      !std::ranges::all_of(node.operands, is_small) || !std::ranges::all_of(results, is_small)) {
    return results;
  }
  std::vector<Tensor> operands;
  operands.reserve(node.operands.size());
  for (const Value* operand : node.operands) operands.push_back(*operand->constant());
  results.clear();
  for (const Tensor& tensor : EvaluateNode(node, operands))
    results.push_back(builder.Constant(tensor));
  return results;
}

const Lowering* FindOwnLowering(const pb::NodeProto& proto) {
  return LoweringTable::Get().Find(IsStandardDomain(proto.domain())
                                       ? proto.op_type()
                                       : absl::StrCat(proto.domain(), ".", proto.op_type()));
}

Lowering FindLowering(const pb::NodeProto& proto, const ImportSettings& settings) {
  if (const Lowering* lowering = FindOwnLowering(proto)) return *lowering;
  if (IsStandardDomain(proto.domain()) && HasFunctionBody(proto, settings.opset)) {
    return {Form::kWidened,
            [floats = settings.floats](OnnxOp& op) { return LowerFunctionBody(op, floats); }};
  }
  throw UnknownOperator(proto);
}

// An input of a body. The lowering sees constants and sizes themselves, so that it can read and
// fold them.
Value* AddOperand(Builder& builder, const Value* outer, Form form) {
  Graph& body = builder.graph();
  Value* input = body.AddInput(outer->type);
  const auto copy = [&](const Value* known) {
    return body.InsertCopy(body.return_node(), *known->producer, {}).result();
  };
  if (IsKnown(outer)) return copy(outer);
  const Value* sizes = form == Form::kPrimitive ? nullptr : SizesBeforeCast(outer);
  if (sizes != nullptr) return Cast(builder.Wrap(copy(sizes)), outer->dtype());
  return input;
}

LoweredNode LowerToBody(const Lowering& lowering, const pb::NodeProto& proto,
                        const Origins& origins, int opset, const std::vector<Value*>& inputs,
                        const NodeContext& context) {
  Graph body;
  Builder builder(body, body.return_node(), origins);
  std::vector<Value*> local(inputs.size());
  DType narrow = DType::kUnknown;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value* outer = inputs[i];
    if (outer == nullptr) continue;
    if (!outer->type.has_shape) throw Unsupported("the shape of its input ", i, " is not known");
    if (!IsComputable(outer->dtype())) {
      throw Unsupported("the type ", outer->dtype(), " is not supported");
    }
    // Even small weights must reach their layer as bytes.
    const bool is_quantized_weight = i == 0 && proto.op_type() == "DequantizeLinear" &&
                                     IsByte(outer->dtype()) && outer->type.rank() >= 2;
    local[i] = is_quantized_weight ? body.AddInput(outer->type)
                                   : AddOperand(builder, outer, lowering.form);
    if (narrow == DType::kUnknown && IsFloat(outer->dtype())) narrow = outer->dtype();
    if (lowering.form == Form::kWidened) {
      local[i] = Convert(builder.Wrap(local[i]), Widened(outer->dtype()));
    }
  }
  OnnxOp op(proto, opset, builder, std::move(local), context);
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
  return {std::move(body), op.assumptions()};
}

// Makes `body` read the operands themselves in place of its copies of them.
void ShareConstants(Graph& body, const std::vector<Value*>& operands) {
  for (Node& node : body.nodes()) {
    for (size_t i = 0; node.op == Op::kConstant && i < operands.size(); ++i) {
      const Tensor* tensor = operands[i]->constant();
      if (tensor != nullptr && tensor->data() == node.result()->constant()->data() &&
          operands[i]->type == node.result()->type) {
        Graph::ReplaceUses(node.result(), body.inputs()[i]);
      }
    }
  }
  body.EraseDeadNodes();
}

}  // namespace

bool IsKnownOperator(const pb::NodeProto& node) {
  if (FindOwnLowering(node) != nullptr) return true;
  return IsStandardDomain(node.domain()) &&
         (FindFlowRule(node.op_type(), {}) != nullptr || HasFunctionBody(node, kNewestUpgrade));
}

Error UnknownOperator(const pb::NodeProto& node) {
  return Unsupported(
      "the operator ", Quoted(node.op_type()),
      IsStandardDomain(node.domain()) ? "" : absl::StrCat(" of the domain ", Quoted(node.domain())),
      " is not supported");
}

Value* Item::tensor() const {
  if (kind != Kind::kValue) throw Unsupported("it does not take a sequence or an optional");
  return value;
}

const Item& Scope::Find(const std::string& name) {
  for (Scope* scope = this;; scope = scope->outer_) {
    if (const auto found = scope->items_.find(name); found != scope->items_.end()) {
      return found->second;
    }
    if (scope->outer_ != nullptr) continue;
    if (!scope->fallback_) throw InvalidInput("nothing defines the value ", Quoted(name));
    return scope->items_[name] = scope->fallback_(name);
  }
}

NodeImporter::NodeImporter(Builder& builder, ImportSettings settings)
    : builder_(builder), settings_(std::move(settings)) {
  for (const Value* input : builder.graph().inputs()) {
    for (const Dim& dim : input->shape()) dim.CollectSymbols(input_symbols_);
  }
}

void NodeImporter::Begin(const OriginPtr& origin) {
  origins_ = {origin};
  builder_.set_origins(origins_);
  iterations_ = 0;
  carried_.clear();
}

Item NodeImporter::Read(const std::string& name, Scope& scope) {
  if (name.empty()) return {};
  Item item = scope.Find(name);
  if (settings_.floats == FloatTypes::kAllF64 && item.value != nullptr &&
      IsFloat(item.value->dtype()) && item.value->type.has_shape) {
    Value*& wide = widened_[item.value];
    if (wide == nullptr) wide = Convert(builder_.Wrap(item.value), DType::kF64);
    item.value = wide;
  }
  return item;
}

Items NodeImporter::ImportNode(const OriginPtr& origin, Scope& scope) {
  const pb::NodeProto& proto = *origin->proto;
  const bool standard = IsStandardDomain(proto.domain());
  if (standard && opset() < kOldestOpset) {
    throw Unsupported("opset ", opset(), " is not supported; the oldest is ", kOldestOpset);
  }
  if (standard && proto.op_type() == "Constant") {
    if (const pb::AttributeProto* sparse = FindAttribute(proto.attribute(), "sparse_value"))
      return {SparseConstant(sparse->sparse_tensor())};
  }
  Items inputs;
  for (const std::string& name : proto.input()) inputs.push_back(Read(name, scope));
  const FlowRule rule = standard ? FindFlowRule(proto.op_type(), inputs) : nullptr;
  if (rule == nullptr) {
    std::vector<Value*> operands;
    for (const Item& input : inputs) operands.push_back(input.tensor());
    std::vector<Value*> results = Lower(origin, std::move(operands));
    for (Value*& result : results) result = WithFewCounts(result);
    if (standard && proto.op_type() == "Reshape") NoteReshape(inputs[1].value, results[0]->shape());
    return {results.begin(), results.end()};
  }
  FlowNode node{*this, origin, scope, std::move(inputs), OnnxOp(proto, opset(), builder_, {})};
  Items all = rule(node);
  Items results;
  for (int i = 0; i < proto.output_size(); ++i) {
    if (proto.output(i).empty()) continue;
    if (i >= std::ssize(all)) throw InvalidInput("it has no output ", i);
    if (all[i].is_omitted()) throw InvalidInput("nothing gives its output ", i);
    results.push_back(std::move(all[i]));
  }
  return results;
}

OriginPtr NodeImporter::InnerOrigin(const pb::NodeProto& node,
                                    const std::shared_ptr<const void>& owner) {
  OriginPtr& origin = inner_origins_[&node];
  if (origin == nullptr)
    origin = MakeOrigin({owner, &node}, origins_.empty() ? 0 : origins_[0]->position);
  return origin;
}

void NodeImporter::ImportNodes(const NodeList& nodes, const std::shared_ptr<const void>& owner,
                               Scope& scope) {
  const Origins holders = origins_;
  const absl::Cleanup restore = [&] {
    if (is_for_plan()) builder_.set_origins(origins_ = holders);
  };
  for (const pb::NodeProto& node : nodes) {
    ThrowIfInterrupted();
    CheckAgainstSchema(node, opset());
    const OriginPtr origin = InnerOrigin(node, owner);
    if (is_for_plan()) {
      origins_ = holders;
      origins_.push_back(origin);
      builder_.set_origins(origins_);
    }
    try {
      Items results = ImportNode(origin, scope);
      auto result = results.begin();
      for (const std::string& name : node.output()) {
        if (!name.empty()) scope.Define(name, std::move(*result++));
      }
    } catch (const Error& error) {
      throw error.Within(Describe({origin}));
    }
  }
}

Items NodeImporter::ImportGraph(const pb::GraphProto& graph, const OriginPtr& holder, Scope& outer,
                                Items inputs) {
  if (std::ssize(inputs) != graph.input_size()) {
    throw InvalidInput("its subgraph has ", graph.input_size(), " inputs, expected ",
                       inputs.size());
  }
  Scope scope(&outer);
  for (const pb::SparseTensorProto& sparse : graph.sparse_initializer()) {
    Value*& constant = initializers_[std::shared_ptr<const void>(holder, &sparse)];
    if (constant == nullptr) constant = SparseConstant(sparse);
    scope.Define(sparse.values().name(), constant);
  }
  for (const pb::TensorProto& tensor : graph.initializer()) {
    Value*& constant = initializers_[std::shared_ptr<const void>(holder, &tensor)];
    if (constant == nullptr) constant = builder_.Constant(ReadTensor(tensor));
    scope.Define(tensor.name(), constant);
  }
  for (int i = 0; i < graph.input_size(); ++i) {
    scope.Define(graph.input(i).name(), std::move(inputs[i]));
  }
  ImportNodes(graph.node(), holder, scope);
  // Whoever watches a run finds values by name. In a file, unrolled copies would share one.
  for (const pb::NodeProto& node : graph.node()) {
    for (const std::string& name : node.output()) {
      Value* value = name.empty() || settings_.for_file ? nullptr : scope.Find(name).value;
      if (value != nullptr && value->name.empty()) value->name = name;
    }
  }
  Items outputs;
  for (const pb::ValueInfoProto& output : graph.output()) {
    const Item& item = outputs.emplace_back(scope.Find(output.name()));
    carried_.insert(item.value);
  }
  return outputs;
}

Value* NodeImporter::Apply(const std::string& op_type, const std::vector<Value*>& inputs,
                           std::optional<int64_t> axis) {
  const auto proto = std::make_shared<pb::NodeProto>();
  proto->set_op_type(op_type);
  for (size_t i = 0; i < inputs.size(); ++i) proto->add_input("x");
  proto->add_output("y");
  if (axis) {
    pb::AttributeProto& attribute = *proto->add_attribute();
    attribute.set_name("axis");
    attribute.set_type(pb::AttributeProto::INT);
    attribute.set_i(*axis);
  }
  return Lower(MakeOrigin(proto, 0), inputs)[0];
}

Expr NodeImporter::Sized(Value* value) {
  if (!value->type.has_shape || !HaveInputSizesOnly({value})) {
    throw Unsupported("the shape of ", Quoted(value->name), " is not known");
  }
  return builder_.Wrap(value);
}

std::vector<Value*> NodeImporter::Lower(const OriginPtr& origin, std::vector<Value*> inputs) {
  const std::optional<NarrowTypes> narrow = FindNarrowTypes(*origin->proto, inputs);
  if (!narrow) return LowerWide(origin, std::move(inputs), {});
  if (settings_.for_file) throw Unsupported("it has a type of 8-bit floats, or of fewer bits");
  for (Value*& input : inputs) {
    if (input == nullptr) continue;
    input = unpacked_.contains(input) ? unpacked_.at(input) : WidenNarrow(builder_.Wrap(input));
  }
  std::vector<Value*> results = LowerWide(origin, std::move(inputs), *narrow);
  if (!narrow->result) return results;
  Value* wide = results.at(0);
  unpacked_[results[0] = PackNarrow(builder_.Wrap(wide), *narrow->result)] = wide;
  return results;
}

std::vector<Value*> NodeImporter::LowerWide(const OriginPtr& origin, std::vector<Value*> inputs,
                                            const NarrowTypes& narrow) {
  const Lowering lowering = FindLowering(*origin->proto, settings_);
  for (;;) {
    try {
      LoweredNode lowered = LowerToBody(lowering, *origin->proto, origins_, opset(), inputs,
                                        {narrow, random_streams_, settings_.guesses_full_caches});
      std::erase(inputs, nullptr);
      return Place(std::move(lowered), lowering.form, origin, std::move(inputs));
    } catch (const UnknownOperand& unknown) {
      Value*& operand = inputs[unknown.index()];
      if (operand->constant() != nullptr) throw;  // It is too large for the lowering to fold.
      operand = unknown.takes_sizes() ? KnowSizes(operand) : Know(operand);
    }
  }
}

std::vector<Value*> NodeImporter::Place(LoweredNode lowered, Form form, const OriginPtr& origin,
                                        std::vector<Value*> operands) {
  auto& [body, assumptions] = lowered;
  if (!assumptions.empty() && !is_for_plan()) throw Unsupported("it needs exact sizes");
  // As a composite, it would be taken for a function of its operands, and be folded or merged.
  const bool draws = std::ranges::count(body.nodes(), Op::kSeed, &Node::op) > 0;
  if (draws && settings_.for_file) throw Unsupported("it draws random numbers");
  random_streams_ += draws ? 1 : 0;
  const bool stays = IsQuantizer(origin->op_type) || !assumptions.empty();
  const bool trivial = !stays && std::ranges::all_of(body.outputs(), [](const Value* output) {
    return IsKnown(output) || output->producer->op == Op::kInput;
  });
  // Export finds symbolic sizes in the graph's inputs, so a node on any other size stays whole.
  if (settings_.primitives_only || draws ||
      ((form == Form::kPrimitive || trivial) && HaveInputSizesOnly(operands))) {
    ShareConstants(body, operands);
    std::vector<Expr> results = builder_.Inline(body, operands);
    for (Expr& result : results) {
      // An older Reshape cannot say "zero".
      if (settings_.for_file && opset() < 14 && IsEmptyReshape(*result->producer))
        result = builder_.Constant(Tensor(result.dtype(), result->type.sizes()));
    }
    return {results.begin(), results.end()};
  }
  std::vector<Type> types;
  for (const Value* output : body.outputs()) types.push_back(output->type);
  attr::Composite attributes{.name = origin->op_type,
                             .body = std::make_shared<Graph>(std::move(body)),
                             .spelling = origin,
                             .assumptions = assumptions};
  const Node& node =
      builder_.EmitNode(Op::kComposite, std::move(operands), std::move(attributes), types);
  return stays ? node.result_values() : FoldIfSmall(builder_, node);
}

// A Reshape cannot work out its -1 if another size is 0.
void NodeImporter::NoteReshape(const Value* target, const Shape& sizes) {
  const std::optional<Shape> given = KnownDims(target);
  if (!given || std::ranges::count(*given, Dim(-1)) == 0) return;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if ((*given)[axis] != -1) nonzero_sizes_.Add(sizes[axis]);
  }
}

Value* NodeImporter::SparseConstant(const pb::SparseTensorProto& sparse) {
  if (settings_.for_file) throw Unsupported("it holds a sparse tensor");
  return builder_.Constant(ReadSparseTensor(sparse));
}

bool NodeImporter::HaveInputSizesOnly(const std::vector<Value*>& values) const {
  std::set<std::string> symbols;
  for (const Value* value : values) {
    for (const Dim& dim : value->shape()) dim.CollectSymbols(symbols);
  }
  return std::ranges::includes(input_symbols_, symbols);
}

Reply NodeImporter::Ask(Value* value, Question::Kind kind, const Dim& bound) {
  if (is_tracing_) throw CannotTrace();
  depends_on_data_ = true;
  if (!settings_.oracle) throw Unsupported("it needs a value that is known only as the model runs");
  Reply reply = settings_.oracle({builder_.graph(), value, kind, bound, iterations_ > 0,
                                  [this](const Value* read) { return carried_.contains(read); }});
  if (const Shape* sizes = std::get_if<Shape>(&reply)) {
    for (const Dim& size : *sizes) size.CollectSymbols(input_symbols_);
  }
  return reply;
}

Value* NodeImporter::Know(Value* value) {
  if (value->constant() != nullptr) return value;
  if (const auto found = known_.find(value); found != known_.end()) return found->second;
  const std::optional<Tensor> constant = EvaluateConstant(value);
  return known_[value] = builder_.Constant(
             constant ? *constant : std::get<Tensor>(Ask(value, Question::Kind::kElements)));
}

Value* NodeImporter::KnowSizes(Value* value) {
  if (const auto found = sized_.find(value); found != sized_.end()) return found->second;
  if (known_.contains(value) || EvaluateConstant(value)) return Know(value);
  const Reply reply = Ask(value, Question::Kind::kSizes);
  if (const Tensor* elements = std::get_if<Tensor>(&reply))
    return known_[value] = builder_.Constant(*elements);
  return sized_[value] =
             Cast(builder_.Dims(std::get<Shape>(reply), value->type.sizes()), value->dtype());
}

Dim NodeImporter::AskForCount(Value* value, const Dim& bound) {
  const Reply reply = Ask(value, Question::Kind::kCount, bound);
  if (const Tensor* exact = std::get_if<Tensor>(&reply)) return exact->At<int64_t>(0);
  symbolic_counts_.push_back(value);
  return std::get<Shape>(reply).front();
}

// A size of many counts, as when a detector joins its classes, becomes a count of its own. Else
// each of them would divide the buckets of what follows.
Value* NodeImporter::WithFewCounts(Value* value) {
  constexpr int64_t kMostCounts = 2;
  for (int axis = 0; !symbolic_counts_.empty() && axis < value->type.rank(); ++axis) {
    const Dim size = value->shape()[axis];
    std::set<std::string> names;
    size.CollectSymbols(names);
    if (std::ranges::count_if(names, IsCount) <= kMostCounts) continue;
    const auto [named, is_new] = joined_counts_.try_emplace(size.ToString());
    if (is_new) {
      ReadLater(value);
      named->second = AskForCount(builder_.Size(size), size);
    }
    value = Slice(builder_.Wrap(value), axis, 0, named->second);
  }
  return value;
}

Value* NodeImporter::FindNonZero(Value* value) {
  if (const auto found = non_zero_.find(value); found != non_zero_.end()) return found->second;
  const Expr mask = Cast(builder_.Wrap(value), DType::kBool);
  const auto type = [&](const Dim& count) { return Type{DType::kI64, {mask.rank(), count}}; };
  if (const std::optional<Tensor> known = EvaluateConstant(mask)) {
    const int64_t count = known->elements() - std::ranges::count(known->ToVector<int64_t>(), 0);
    return builder_.Constant(
        EvaluatePrimitive(Op::kNonZero, attr::NonZero{}, {*known}, type(count)));
  }
  ReadLater(mask);
  const Expr total =
      Reshape(Reduce(Op::kReduceSum, Cast(mask, DType::kI64), Range(0, mask.rank())), {});
  const Dim count = AskForCount(total, Product(mask.shape()));
  return non_zero_[value] = builder_.Emit(Op::kNonZero, {mask}, attr::NonZero{}, type(count));
}

bool NodeImporter::IsConstant(const Value* value) {
  return value->constant() != nullptr || EvaluateConstant(value).has_value();
}

Items NodeImporter::TraceIteration(const std::function<Items()>& import) {
  const absl::Cleanup restore = [this, was_tracing = std::exchange(is_tracing_, true),
                                 iterations = std::exchange(iterations_, 0)] {
    is_tracing_ = was_tracing;
    iterations_ = iterations;
  };
  try {
    return import();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInternal) throw;
    throw CannotTrace();
  }
}

void NodeImporter::CountIteration() {
  if (++iterations_ > settings_.max_iterations) {
    throw Unsupported("it takes more than ", settings_.max_iterations,
                      " iterations, the most that are unrolled");
  }
}

}  // namespace opf
