#include "frontend/export/body_model.h"

#include <algorithm>

#include "frontend/model/value_types.h"
#include "frontend/tensors/tensor_proto.h"
#include "support/error.h"

namespace opf {
namespace {

// Before it, every initializer is an input too.
constexpr int64_t kLeastIrVersionOfBodies = 4;

// Gives each free size of the outer graph a plain name, which no size inside the body has.
class OuterSizes {
 public:
  Type Renamed(Type type) {
    for (Dim& size : type.shape) {
      if (size.is_constant()) continue;
      const auto number = std::ranges::find(sizes_, size) - sizes_.begin();
      if (number == std::ssize(sizes_)) sizes_.push_back(size);
      size = Dim::Symbol(absl::StrCat("outer_", number));
    }
    return type;
  }

 private:
  Shape sizes_;
};

// The types of a body's inputs. Those from `first_state` on are fed by its outputs from
// `first_next_state` on.
struct Arguments {
  std::vector<Type> types;
  int first_state = 0, first_next_state = 0, states = 0;
};

Type TypeOfOperand(const Value* operand) {
  if (operand == nullptr) throw InvalidInput("one of its inputs is omitted");
  return operand->type;
}

Arguments ArgumentsOfLoop(const pb::GraphProto& body, const std::vector<const Value*>& operands) {
  constexpr int kCounterAndCondition = 2;
  Arguments arguments{.first_state = kCounterAndCondition, .first_next_state = 1};
  for (int i = 0; i < std::min(kCounterAndCondition, body.input_size()); ++i) {
    // A runtime passes scalars or vectors of one element, as the body declares.
    Type type = DeclaredType(body.input(i));
    type.dtype = i == 0 ? DType::kI64 : DType::kBool;
    arguments.types.push_back(std::move(type));
  }
  for (size_t i = kCounterAndCondition; i < operands.size(); ++i, ++arguments.states)
    arguments.types.push_back(TypeOfOperand(operands[i]));
  return arguments;
}

Arguments ArgumentsOfScan(const pb::NodeProto& scan, const std::vector<const Value*>& operands) {
  const pb::AttributeProto* count = FindAttribute(scan.attribute(), "num_scan_inputs");
  const pb::AttributeProto* axes = FindAttribute(scan.attribute(), "scan_input_axes");
  if (count == nullptr || count->i() < 1 || count->i() > std::ssize(operands) ||
      (axes != nullptr && axes->ints_size() != count->i()))
    throw InvalidInput("its scanned inputs are miscounted");
  Arguments arguments{.states = static_cast<int>(std::ssize(operands) - count->i())};
  for (int i = 0; i < std::ssize(operands); ++i) {
    Type& type = arguments.types.emplace_back(TypeOfOperand(operands[i]));
    if (i < arguments.states || !type.has_shape) continue;
    const int64_t axis = axes == nullptr ? 0 : axes->ints(i - arguments.states);
    if (axis < -type.rank() || axis >= type.rank())
      throw InvalidInput("it cannot scan axis ", axis, " of ", type);
    type.shape.erase(type.shape.begin() + (axis < 0 ? axis + type.rank() : axis));
  }
  return arguments;
}

Arguments ArgumentsOf(const pb::NodeProto& holder, int opset, const pb::GraphProto& body,
                      const std::vector<const Value*>& operands) {
  Arguments arguments;
  if (holder.op_type() == "Loop") arguments = ArgumentsOfLoop(body, operands);
  if (holder.op_type() == "Scan") {
    if (opset < 9) throw Unsupported("a Scan is rewritten from opset 9 on");
    arguments = ArgumentsOfScan(holder, operands);
  }
  if (std::ssize(arguments.types) != body.input_size() ||
      arguments.first_next_state + arguments.states > body.output_size())
    throw InvalidInput("the inputs or outputs of its body are not those of the node");
  return arguments;
}

// Forgets what does not hold for the next state too, or with `all` every size. Returns whether
// there was such a thing.
bool Generalize(Arguments& arguments, const Graph& body, bool all) {
  bool changed = false;
  for (int i = 0; i < arguments.states; ++i) {
    Type& state = arguments.types[arguments.first_state + i];
    const Type& next = body.outputs()[arguments.first_next_state + i]->type;
    if (state.has_shape && (!next.has_shape || next.rank() != state.rank())) {
      state = Type::Unranked(state.dtype);
      changed = true;
    }
    for (int axis = 0; axis < state.rank(); ++axis) {
      const Dim free = Dim::Symbol(absl::StrCat("carried_", i, "_", axis));
      if (state.shape[axis] == free || (!all && state.shape[axis] == next.shape[axis])) continue;
      state.shape[axis] = free;
      changed = true;
    }
  }
  return changed;
}

}  // namespace

BodyModel ImportBody(const SourceModel& outer, const pb::NodeProto& holder,
                     const pb::GraphProto& body, const std::vector<const Value*>& operands,
                     const std::map<std::string, Value*>& captured) {
  Arguments arguments = ArgumentsOf(holder, outer.opset(), body, operands);
  OuterSizes sizes;
  for (Type& type : arguments.types) type = sizes.Renamed(type);

  pb::ModelProto proto;
  proto.set_ir_version(std::max(outer.proto().ir_version(), kLeastIrVersionOfBodies));
  *proto.mutable_opset_import() = outer.proto().opset_import();
  *proto.mutable_functions() = outer.proto().functions();
  pb::GraphProto& graph = *proto.mutable_graph() = body;
  SizeLabels labels;
  std::map<std::string, Tensor> weights;
  for (const std::string& name : CapturedNames(body)) {
    const Value* value = captured.at(name);
    if (value->constant() == nullptr) {
      *graph.add_input() = labels.Declare(name, sizes.Renamed(value->type));
      continue;
    }
    pb::TensorProto& initializer = *graph.add_initializer();
    initializer.set_name(name);
    DescribeTensor(weights[name] = *value->constant(), initializer);
  }

  // Each round is an import, and a chain of states could take one for each of its links.
  constexpr int kRoundsOfSingleSizes = 3;
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds; ++round) {
    for (int i = 0; i < body.input_size(); ++i) {
      // A sequence keeps its declaration.
      if (arguments.types[i].dtype != DType::kUnknown)
        *graph.mutable_input(i) = labels.Declare(body.input(i).name(), arguments.types[i]);
    }
    std::shared_ptr<const SourceModel> model = outer.Derived(proto, weights);
    Imported imported = ImportForFile(*model, {});
    if (!Generalize(arguments, imported.graph, round >= kRoundsOfSingleSizes))
      return {std::move(model), std::move(imported)};
  }
  throw Unsupported("the ranks of what it carries keep changing");
}

}  // namespace opf
