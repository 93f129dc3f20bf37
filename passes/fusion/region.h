// A set of nodes that may become one fusion.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/plan/plan.h"

namespace opf {

struct Region {
  std::vector<const Node*> nodes;  // In the graph's order.
  std::vector<Value*> inputs;
  std::vector<Value*> outputs;
  std::vector<const Value*> weights;  // The inputs that no run writes, once a plan knows them.
  // The output is a choice between this input and other values, and may have its address.
  std::optional<int> updated_input;
  // Of the outputs that are stored with gaps, and of such inputs.
  std::map<size_t, RowSpacing> spacings, input_spacings;

  // A generated kernel holds literals in its source; a library call reads them like any input.
  enum class Literals { kInside, kInputs };
  static Region Of(std::vector<const Node*> nodes, Literals literals);
  static Region OfBody(const Graph& body);

  // The same region, but reading `value` rather than computing it.
  Region WithInput(Value* value) const;

  int InputIndex(const Value* value) const;  // -1 if it is no input.
  // The input or the computed value that `value` is a view of, or else itself.
  const Value* BeforeViews(const Value* value) const;
  bool IsWeight(int input) const;
  Origins origins() const;
  // Then it runs every time, even on weights alone, so that only their packed form stays.
  bool Unpacks() const;
  bool RunsOnce() const { return weights.size() == inputs.size() && !Unpacks(); }
  int64_t stored_bytes() const;
};

// A constant with one element.
bool IsLiteral(const Value* value);

// Replaces the region by one fusion node, which is placed before `before`.
Node& Outline(Graph& graph, const Region& region, Node& before, EmitterKind emitter);

}  // namespace opf
