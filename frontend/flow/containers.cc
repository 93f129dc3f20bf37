// Sequences and optionals. Most of their operators only rearrange lists, and add no node.
#include <algorithm>

#include "frontend/flow/flow.h"

namespace opf {
namespace {

using Kind = Item::Kind;

Items Only(Item item) { return {std::move(item)}; }
Items Sequence(Items parts) { return Only(Item(Kind::kSequence, std::move(parts))); }

// An input of the model, or a result of a node that is kept whole, may be a container too.
void ExpectKnownKind(const Item& item) {
  if (!item.is_container() && item.value->dtype() == DType::kUnknown) {
    throw Unsupported("the contents of ", Quoted(item.value->name), " are not known");
  }
}

Items& Elements(FlowNode& node, size_t index = 0) {
  if (node.input(index).kind != Kind::kSequence) {
    throw Unsupported("the elements of its input ", index, " are not known");
  }
  return node.inputs[index].parts;
}

// A position from 0 to `last`. A negative one counts from the sequence's end.
int64_t Position(FlowNode& node, size_t input, int64_t last) {
  const int64_t length = std::ssize(Elements(node));
  const int64_t given = node.has_input(input) ? node.Number(node.tensor(input)) : last;
  const int64_t position = given < 0 ? given + length : given;
  if (position < 0 || position > last) {
    throw InvalidInput("a sequence of ", length, " has no position ", given);
  }
  return position;
}

Items SequenceInsert(FlowNode& node) {
  Items& parts = Elements(node);
  parts.emplace(parts.begin() + Position(node, 2, std::ssize(parts)), node.tensor(1));
  return Sequence(std::move(parts));
}

Items SequenceErase(FlowNode& node) {
  Items& parts = Elements(node);
  parts.erase(parts.begin() + Position(node, 1, std::ssize(parts) - 1));
  return Sequence(std::move(parts));
}

Items SequenceAt(FlowNode& node) {
  const Items& parts = Elements(node);
  return Only(parts[Position(node, 1, std::ssize(parts) - 1)]);
}

Items SequenceConstruct(FlowNode& node) {
  Items parts;
  for (size_t i = 0; i < node.inputs.size(); ++i) parts.emplace_back(node.tensor(i));
  return Sequence(std::move(parts));
}

Items SequenceLength(FlowNode& node) {
  return Only(Item(node.builder().Size(std::ssize(Elements(node)))));
}

Items SequenceMap(FlowNode& node) {
  const pb::GraphProto& body = node.Subgraph("body");
  const size_t length = Elements(node).size();
  Items results(body.output_size(), Item(Kind::kSequence, {}));
  for (size_t step = 0; step < length; ++step) {
    node.importer.CountIteration();
    Items arguments;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Item& input = node.input(i);
      ExpectKnownKind(input);
      if (input.is_container() && input.parts.size() != length) {
        throw InvalidInput("its sequences differ in length");
      }
      arguments.push_back(input.is_container() ? input.parts[step] : input);
    }
    const Items outputs = node.Call(body, std::move(arguments));
    for (size_t i = 0; i < outputs.size(); ++i) results[i].parts.emplace_back(outputs[i].tensor());
  }
  return results;
}

Items ConcatFromSequence(FlowNode& node) {
  const Items& parts = Elements(node);
  const int64_t axis = node.attributes.Int("axis");
  if (parts.empty()) throw InvalidInput("its sequence is empty");
  if (node.attributes.Flag("new_axis")) return Only(node.Stack(parts, axis));
  std::vector<Value*> tensors;
  for (const Item& part : parts) tensors.push_back(part.tensor());
  return Only(node.importer.Apply("Concat", tensors, axis));
}

// Where each part ends.
Ints SplitPoints(const FlowNode& node, int64_t length) {
  const Tensor split = node.has_input(1) ? *node.importer.Know(node.tensor(1))->constant()
                                         : Tensor::Scalar(DType::kI64, 1);
  const Ints sizes = split.ToVector<int64_t>();
  const bool repeats = split.sizes().empty();
  Ints ends;
  for (int64_t end = 0; repeats ? end < length : ends.size() < sizes.size(); ends.push_back(end)) {
    node.importer.CountIteration();
    const int64_t size = repeats ? std::min(sizes[0], length - end) : sizes[ends.size()];
    if (size < (repeats ? 1 : 0)) throw InvalidInput("a part has the size ", size);
    end = CheckedAdd(end, size);
  }
  if ((ends.empty() ? 0 : ends.back()) != length) {
    throw InvalidInput("the sizes ", ToString(sizes), " do not add up to ", length);
  }
  return ends;
}

Items SplitToSequence(FlowNode& node) {
  const Expr x = node.importer.Sized(node.tensor(0));
  const int64_t axis = x.Axis(node.attributes.Int("axis", 0));
  const bool drops_axis = !node.has_input(1) && !node.attributes.Flag("keepdims", true);
  const auto vector = [&](int64_t value) { return node.builder().Dims({value}, {1}); };
  Items parts;
  int64_t first = 0;
  for (const int64_t end : SplitPoints(node, x.dim(axis).constant())) {
    parts.emplace_back(
        drops_axis ? node.Pick(x, axis, node.builder().Size(first))
                   : node.importer.Apply("Slice", {x, vector(first), vector(end), vector(axis)}));
    first = end;
  }
  return Sequence(std::move(parts));
}

Items Optional(FlowNode& node) {
  return Only(Item(Kind::kOptional, node.has_input(0) ? Only(node.input(0)) : Items()));
}

// From opset 18 these two also take a plain tensor or sequence.
Items OptionalHasElement(FlowNode& node) {
  bool has = node.has_input(0);
  if (has) ExpectKnownKind(node.input(0));
  if (has && node.input(0).kind == Kind::kOptional) has = !node.input(0).parts.empty();
  return Only(Item(node.builder().Scalar(DType::kBool, has ? 1 : 0)));
}

Items OptionalGetElement(FlowNode& node) {
  const Item& input = node.input(0);
  ExpectKnownKind(input);
  if (input.kind != Kind::kOptional) return Only(input);
  if (input.parts.empty()) throw InvalidInput("its optional is empty");
  return input.parts;
}

}  // namespace

FlowRules ContainerRules() {
  return {{"SequenceEmpty", [](FlowNode&) { return Sequence({}); }},
          {"SequenceConstruct", SequenceConstruct},
          {"SequenceInsert", SequenceInsert},
          {"SequenceErase", SequenceErase},
          {"SequenceAt", SequenceAt},
          {"SequenceLength", SequenceLength},
          {"SequenceMap", SequenceMap},
          {"ConcatFromSequence", ConcatFromSequence},
          {"SplitToSequence", SplitToSequence},
          {"Optional", Optional},
          {"OptionalHasElement", OptionalHasElement},
          {"OptionalGetElement", OptionalGetElement}};
}

}  // namespace opf
