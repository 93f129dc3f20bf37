// Applies rules until none matches. Rules add nodes only through the Rewriter, which keeps the
// order of nodes and their ONNX origins right.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph/builder.h"
#include "passes/pass.h"

namespace opf {

// The values that take the place of a node's results, or none if the rule does not apply.
struct Replacement : std::vector<Value*> {
  Replacement() = default;
  Replacement(Value* only) : std::vector<Value*>{only} {}  // NOLINT(google-explicit-constructor)
  Replacement(Expr only) : std::vector<Value*>{only} {}    // NOLINT(google-explicit-constructor)
};

class Rewriter : public Builder {
 public:
  Rewriter(Graph& graph, Node& node, const PassOptions& options)
      : Builder(graph, node, node.origins),
        node_(node),
        options_(options),
        origins_(node.origins) {}

  const Node& node() const { return node_; }
  Expr root() { return Wrap(node_.result()); }
  Expr operand(size_t index) { return Wrap(node_.operands[index]); }
  const PassOptions& options() const { return options_; }

  // The same node on other operands.
  Expr WithOperands(std::vector<Value*> operands) {
    return Emit(node_.op, std::move(operands), node_.attributes, root()->type);
  }

  // Says that the new nodes also do the work of the node that gives `value`. Of a long chain's
  // origins, the first and the last few are kept.
  void Absorb(const Value* value);
  const Origins& origins() const { return origins_; }

  // Records why a pattern that matched is left alone.
  Replacement Decline(std::string reason);
  const std::string& declined() const { return declined_; }

 private:
  Node& node_;
  const PassOptions& options_;
  Origins origins_;
  std::string declined_;
};

enum class Numerics {
  kExact,
  kReorders,  // Rounds differently, so `--strict` turns it off.
};

struct Rule {
  std::string name;
  std::vector<Op> roots;  // The ops that it is tried on; every op if empty.
  std::function<Replacement(Rewriter&)> apply;
  Numerics numerics = Numerics::kExact;
  bool is_required = false;  // No switch turns it off, because the graph might then not run.
};

void Rewrite(Graph& graph, const std::vector<Rule>& rules, PassContext& context);
Pass RewritePass(std::string name, std::vector<Rule> rules);

}  // namespace opf
