#include "frontend/import/runnable.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "frontend/import/node_importer.h"
#include "ir/tensor/narrow.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

// Each reason once, with the nodes that it holds for.
class Refusals {
 public:
  void Add(const std::string& reason, const Origins& nodes) {
    const auto [entry, is_new] = nodes_.try_emplace(reason);
    if (is_new) reasons_.push_back(reason);
    entry->second.push_back(Describe(nodes));
  }

  // Returns whether `node` has any.
  bool AddUnknownOperators(const OriginPtr& node) {
    std::set<std::string> reasons;
    const auto check = [&](const pb::NodeProto& proto) {
      if (!IsKnownOperator(proto)) reasons.insert(UnknownOperator(proto).what());
    };
    check(*node->proto);
    ForEachSubgraph(*node->proto, [&](const pb::GraphProto& graph) { ForEachNode(graph, check); });
    for (const std::string& reason : reasons) Add(reason, {node});
    return !reasons.empty();
  }

  void ThrowIfAny() const {
    std::vector<std::string> lines;
    for (const std::string& reason : reasons_) {
      const std::vector<std::string>& nodes = nodes_.at(reason);
      const std::string more =
          nodes.size() > 1 ? absl::StrCat(" and ", nodes.size() - 1, " more") : "";
      lines.push_back(absl::StrCat(nodes[0], more, ": ", reason));
    }
    if (!lines.empty()) throw Unsupported(absl::StrJoin(lines, "; "));
  }

 private:
  std::vector<std::string> reasons_;  // In the order of the graph.
  std::map<std::string, std::vector<std::string>> nodes_;
};

struct MissingSizes {
  std::vector<std::string> dims, shapes;            // For the message.
  std::vector<std::string> dim_forms, shape_forms;  // For the options that give them.

  std::string Facts() const {
    std::vector<std::string> facts;
    if (!dims.empty()) {
      facts.push_back(absl::StrCat(dims.size() > 1 ? "the dimensions " : "the dimension ",
                                   absl::StrJoin(dims, ", "), dims.size() > 1 ? " have" : " has",
                                   " no size"));
    }
    if (!shapes.empty()) {
      facts.push_back(absl::StrCat(
          shapes.size() > 1 ? "the shapes of inputs " : "the shape of input ",
          absl::StrJoin(shapes, ", "), shapes.size() > 1 ? " are" : " is", " not known"));
    }
    return absl::StrJoin(facts, ", and ");
  }

  std::string Advice() const {
    std::vector<std::string> options;
    if (!dims.empty()) options.push_back(SpellOptions("dim", dim_forms));
    if (!shapes.empty()) options.push_back(SpellOptions("shape", shape_forms));
    return absl::StrCat("give ", dims.size() + shapes.size() > 1 ? "them" : "it", " with ",
                        absl::StrJoin(options, " and "));
  }
};

bool HasSubgraphs(const pb::NodeProto& node) {
  return std::ranges::any_of(node.attribute(), &pb::AttributeProto::has_g);
}

void ExpectNumbers(const SourceModel& model) {
  std::vector<std::string> lines;
  for (const Port& input : model.inputs()) {
    if (IsComputable(input.type.dtype) || IsNarrow(input.type.dtype)) continue;
    lines.push_back(absl::StrCat("input ", Quoted(input.name),
                                 " is not a tensor of numbers (its type is ", input.type.dtype,
                                 "), which is not supported"));
  }
  if (!lines.empty()) throw Unsupported(absl::StrJoin(lines, "; "));
}

}  // namespace

void ExpectStaticInputs(const SourceModel& model, const Bindings& bindings) {
  const std::vector<Type> types = BindInputTypes(model, bindings);
  ExpectNumbers(model);
  MissingSizes missing;
  std::set<std::string> listed;
  for (size_t i = 0; i < types.size(); ++i) {
    const std::string& input = model.inputs()[i].name;
    if (!types[i].has_shape) {
      missing.shapes.push_back(Quoted(input));
      missing.shape_forms.push_back(input + "=...");
    }
    for (const Dim& dim : types[i].shape) {
      const std::string* name = dim.symbol();
      if (name == nullptr || FollowsFromOtherSizes(model, *name) || !listed.insert(*name).second)
        continue;
      missing.dims.push_back(absl::StrCat(Quoted(*name), " of input ", Quoted(input)));
      missing.dim_forms.push_back(*name + "=N");
    }
  }
  if (!missing.dims.empty() || !missing.shapes.empty())
    throw InvalidInput(missing.Facts(), "; ", missing.Advice());
}

void ExpectSupportedNodes(const Graph& graph) {
  Refusals refusals;
  bool is_first = true;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::kOpaque) continue;
    const auto& spelling = node.opaque().spelling;
    // A node that only lacks the sizes of an earlier one's result is not at fault.
    const bool has_sizes = std::ranges::all_of(
        node.operands, [](const Value* operand) { return operand->type.is_static(); });
    const bool is_own_fault = std::exchange(is_first, false) || has_sizes;
    // The importer gives up on a subgraph at its first fault.
    const bool lists_operators = spelling && (!is_own_fault || HasSubgraphs(*spelling->proto));
    if (lists_operators && refusals.AddUnknownOperators(spelling)) continue;
    if (is_own_fault) refusals.Add(node.opaque().reason, node.origins);
  }
  refusals.ThrowIfAny();
}

void ExpectKnownOperators(const Origins& nodes) {
  Refusals refusals;
  for (const OriginPtr& node : nodes) refusals.AddUnknownOperators(node);
  refusals.ThrowIfAny();
}

}  // namespace opf
