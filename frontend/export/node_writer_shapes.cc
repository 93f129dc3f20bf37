// The part of NodeWriter that spells symbolic sizes with as little arithmetic as it can.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "frontend/export/node_writer.h"
#include "frontend/export/padding_mask.h"
#include "support/error.h"

namespace opf {
namespace {

// The axes of size 1 whose removal turns `longer` into `shorter`, if there are such axes.
std::optional<Ints> UnitAxesBetween(const Shape& longer, const Shape& shorter) {
  Ints axes;
  size_t matched = 0;
  for (int64_t axis = 0; axis < std::ssize(longer); ++axis) {
    if (matched < shorter.size() && longer[axis] == shorter[matched]) {
      ++matched;
    } else if (longer[axis] == 1) {
      axes.push_back(axis);
    } else {
      return std::nullopt;
    }
  }
  if (matched < shorter.size() || axes.empty()) return std::nullopt;
  return axes;
}

bool DividesBySize(const Dim& dim) {
  return std::ranges::any_of(dim.terms(), [](const auto& term) {
    return std::ranges::any_of(term.first, [](const Dim::Factor& factor) {
      return factor.kind == Dim::Factor::Kind::kFloorDiv && !factor.operands[1].is_constant();
    });
  });
}

bool IsSymbolic(const Dim& dim) { return !dim.is_constant(); }

bool IsConstantShape(const Shape& shape) { return std::ranges::none_of(shape, IsSymbolic); }

Shape WithoutUnitAxes(Shape shape) {
  std::erase(shape, Dim(1));
  return shape;
}

// `to` with Reshape's 0 for each size that it keeps, and its -1 for one that it can work out. That
// fails when another size is 0, so `is_nonzero` must hold for those.
Shape AbbreviatedTarget(const Shape& from, Shape to,
                        const std::function<bool(const Dim&)>& is_nonzero) {
  const Shape full = to;
  for (size_t axis = 0; axis < std::min(from.size(), to.size()); ++axis) {
    if (!to[axis].is_constant() && to[axis] == from[axis]) to[axis] = 0;
  }
  // Among several free sizes, only one that came from a -1 is worth it.
  const auto axis = std::ranges::count_if(to, IsSymbolic) == 1
                        ? std::ranges::find_if(to, IsSymbolic) - to.begin()
                        : std::ranges::find_if(to, DividesBySize) - to.begin();
  if (axis == std::ssize(to)) return to;
  Shape rest = full;
  rest[axis] = 1;
  if (FloorDiv(Product(from), Product(rest)) == to[axis] &&
      (DividesBySize(to[axis]) || std::ranges::all_of(rest, is_nonzero))) {
    to[axis] = -1;
  }
  return to;
}

std::optional<int64_t> FlattenAxis(std::span<const Dim> from, const Shape& to) {
  for (size_t axis = 0; to.size() == 2 && axis <= from.size(); ++axis) {
    if (Product(from.first(axis)) == to[0] && Product(from.subspan(axis)) == to[1]) return axis;
  }
  return std::nullopt;
}

bool InputsTell(const Graph& graph, const Shape& sizes) {
  std::set<std::string> given;
  std::set<std::string> needed;
  for (const Value* input : graph.inputs()) {
    for (const Dim& dim : input->shape()) dim.CollectSymbols(given);
  }
  for (const Dim& dim : sizes) dim.CollectSymbols(needed);
  return std::ranges::includes(given, needed);
}

}  // namespace

pb::NodeProto& NodeWriter::WriteAxes(const std::string& op_type, const std::string& input,
                                     const Ints& axes, const std::string& output) {
  if (source_.opset() >= 13) return Add(op_type, {input, Constant(Tensor::Vector(axes))}, output);
  pb::NodeProto& proto = Add(op_type, {input}, output);
  SetAttribute(proto, "axes", axes);
  return proto;
}

pb::NodeProto& NodeWriter::WriteReshape(const Node& node) {
  const Shape& from = node.operands[0]->shape();
  const Shape& to = node.result()->shape();
  const std::string& input = NameOf(node.operands[0]);
  const std::string& output = NameOf(node.result());
  if (UnsqueezesPaddingMask(node, source_.opset())) {
    pb::NodeProto& once = WriteAxes("Unsqueeze", input, {1}, {});
    NameAfterOrigins(node, once);
    return WriteAxes("Unsqueeze", once.output(0), {2}, output);
  }
  if (const auto axes = UnitAxesBetween(from, to))
    return WriteAxes("Squeeze", input, *axes, output);
  if (const auto axes = UnitAxesBetween(to, from)) {
    return WriteAxes("Unsqueeze", input, *axes, output);
  }
  if (std::ranges::count(to, Dim(0)) == 0)
    return WriteFreeReshape(node.result()->dtype(), from, to, input, output);
  if (source_.opset() >= 14) return WriteExactReshape(to, input, output);
  // An older Reshape cannot say "zero", but an empty tensor has no elements to carry over.
  Ints sizes;
  Shape repeats;
  for (const Dim& dim : to) {
    sizes.push_back(dim.is_constant() ? dim.constant() : 1);
    repeats.push_back(dim.is_constant() ? 1 : dim);
  }
  return Add("Tile", {Constant(Tensor(node.result()->dtype(), sizes)), SizesVector(repeats)},
             output);
}

// Any free size may turn out to be 0, which Reshape reads as "keep the input's size".
pb::NodeProto& NodeWriter::WriteFreeReshape(DType dtype, const Shape& from, const Shape& to,
                                            const std::string& input, const std::string& output) {
  const bool is_computable = InputsTell(graph_, to);
  const auto is_nonzero = [&](const Dim& size) {
    return nonzero_.Contains(size) || !is_computable;
  };
  // Flatten takes integers only from opset 9.
  const bool has_flatten = source_.opset() >= 9 || IsFloat(dtype);
  const Shape target = AbbreviatedTarget(from, to, is_nonzero);
  const auto abbreviated = [&]() -> pb::NodeProto& {
    return Add("Reshape", {input, SizesVector(target)}, output);
  };
  if (IsConstantShape(target) || std::ranges::count(target, Dim(-1)) > 0) return abbreviated();
  if (const auto axis = FlattenAxis(from, to); axis && has_flatten) {
    pb::NodeProto& flatten = Add("Flatten", {input}, output);
    SetAttribute(flatten, "axis", *axis);
    return flatten;
  }
  // The axes of size 1 may be all that stands in the way of those two forms.
  for (const auto& [first, last] : {std::pair(WithoutUnitAxes(from), WithoutUnitAxes(to)),
                                    {from, WithoutUnitAxes(to)},
                                    {WithoutUnitAxes(from), to}}) {
    if (!IsConstantShape(AbbreviatedTarget(first, last, is_nonzero)) &&
        !(has_flatten && FlattenAxis(first, last))) {
      continue;
    }
    std::string name = input;
    if (first != from)
      name = WriteAxes("Squeeze", name, *UnitAxesBetween(from, first), {}).output(0);
    if (last == to) return WriteFreeReshape(dtype, first, last, name, output);
    if (first != last) name = WriteFreeReshape(dtype, first, last, name, {}).output(0);
    return WriteAxes("Unsqueeze", name, *UnitAxesBetween(to, last), output);
  }
  return source_.opset() >= 14 && is_computable ? WriteExactReshape(to, input, output)
                                                : abbreviated();
}

pb::NodeProto& NodeWriter::WriteExactReshape(const Shape& to, const std::string& input,
                                             const std::string& output) {
  pb::NodeProto& proto = Add("Reshape", {input, SizesVector(to)}, output);
  SetAttribute(proto, "allowzero", int64_t{1});
  return proto;
}

std::string NodeWriter::Sizes(const Node& dims) {
  std::string vector = SizesVector(dims.dims().values);
  const Type& type = dims.result()->type;
  if (type.rank() == 1) return vector;
  return Compute("Reshape", {vector, Constant(Tensor::Vector(type.sizes()))});
}

std::string NodeWriter::SizesVector(const Shape& dims) {
  if (std::ranges::all_of(dims, &Dim::is_constant)) return Constant(Tensor::Vector(ToInts(dims)));
  const std::string key = ToString(dims);
  if (sizes_.contains(key)) return sizes_.at(key);
  // Later nodes share these values, so they must not end up inside a function.
  const absl::Cleanup restore = [this, nodes = std::exchange(nodes_, &main_)] { nodes_ = nodes; };
  for (const Value* input : graph_.inputs()) {
    if (input->shape() == dims) return sizes_[key] = Compute("Shape", {input->name});
  }
  if (dims.size() == 1) {
    const std::string size = Size(dims[0]);
    return sizes_[key] = size;
  }
  Names parts;
  for (auto next = dims.begin(); next != dims.end();) {
    const auto run_end = std::max(
        std::find_if_not(next, dims.end(), std::mem_fn(&Dim::is_constant)), std::next(next));
    parts.push_back(SizesVector({next, run_end}));
    next = run_end;
  }
  pb::NodeProto& concat = Add("Concat", parts);
  SetAttribute(concat, "axis", int64_t{0});
  return sizes_[key] = concat.output(0);
}

std::string NodeWriter::Size(const Dim& dim) {
  if (const std::string* symbol = dim.symbol()) return SymbolSize(*symbol);
  std::string sum;
  const auto join = [&](const std::string& op_type, std::string& total, const std::string& more) {
    total = total.empty() ? more : Compute(op_type, {total, more});
  };
  for (const auto& [factors, coefficient] : dim.terms()) {
    std::string product;
    for (const Dim::Factor& factor : factors) join("Mul", product, Size(factor));
    if (coefficient != 1) join("Mul", product, SizesVector({coefficient}));
    join("Add", sum, product);
  }
  if (dim.offset() != 0) join("Add", sum, SizesVector({dim.offset()}));
  return sum;
}

std::string NodeWriter::Size(const Dim::Factor& factor) {
  if (factor.kind == Dim::Factor::Kind::kSymbol) return SizesVector({Dim::Symbol(factor.text)});
  if (!sizes_.contains(factor.text)) {
    const std::string size = ComputeFactor(factor);
    sizes_[factor.text] = size;
  }
  return sizes_.at(factor.text);
}

// Importing any of these spellings gives the same factor again.
std::string NodeWriter::ComputeFactor(const Dim::Factor& factor) {
  // Min takes integers only from opset 12.
  if (factor.kind == Dim::Factor::Kind::kMin && source_.opset() < 12) {
    return Compute("ReduceMin", {SizesVector(factor.operands)});
  }
  const Names operands = {SizesVector({factor.operands[0]}), SizesVector({factor.operands[1]})};
  if (factor.kind == Dim::Factor::Kind::kFloorDiv) {
    // Div truncates, so a dividend that may be negative first loses its remainder.
    if (factor.operands[0].IsNonNegative() || source_.opset() < 10) return Compute("Div", operands);
    return Compute("Div", {Compute("Sub", {operands[0], Compute("Mod", operands)}), operands[1]});
  }
  return Compute("Min", operands);
}

std::string NodeWriter::SymbolSize(const std::string& symbol) {
  for (const Value* input : graph_.inputs()) {
    const auto found = std::ranges::find(input->shape(), Dim::Symbol(symbol));
    if (found == input->shape().end()) continue;
    const int64_t axis = found - input->shape().begin();
    if (keeps_encoder_spelling_) {
      const std::string index = Constant(Tensor::Vector({axis}).Reshaped({}));
      const std::string size = Compute("Gather", {SizesVector(input->shape()), index});
      return WriteAxes("Unsqueeze", size, {0}, {}).output(0);
    }
    if (source_.opset() < 15) {
      return Compute("Gather", {SizesVector(input->shape()), SizesVector({axis})});
    }
    pb::NodeProto& shape = Add("Shape", {input->name});
    SetAttribute(shape, "start", axis);
    SetAttribute(shape, "end", axis + 1);
    return shape.output(0);
  }
  throw InternalError("no input has the dimension ", Quoted(symbol));
}

}  // namespace opf
