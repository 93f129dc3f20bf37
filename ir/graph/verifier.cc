#include "ir/graph/verifier.h"

#include "absl/container/flat_hash_map.h"
#include "ir/graph/infer.h"
#include "support/error.h"

namespace opf {
namespace {

void ExpectTypes(const std::vector<Value*>& actual, const std::vector<Value*>& expected,
                 std::string_view what) {
  if (actual.size() != expected.size()) {
    throw InternalError("has ", actual.size(), " ", what, "s, its body ", expected.size());
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i]->type != expected[i]->type) {
      throw InternalError(what, " ", i, " is ", actual[i]->type, ", expected ", expected[i]->type);
    }
  }
}

void VerifyTypes(const Node& node) {
  if (node.attributes.index() != DefaultAttributes(node.op).index())
    throw InternalError("has the attributes of another op");
  if (node.op == Op::kComposite || node.op == Op::kFusion) {
    const Graph& body = *node.body();
    ExpectTypes(node.operands, body.inputs(), "operand");
    ExpectTypes(node.result_values(), body.outputs(), "result");
    Verify(body);
  } else if (node.op == Op::kLoop) {
    const Graph& body = *node.loop().body;
    const auto state = [&](const std::vector<Value*>& values) {
      return std::vector(values.begin(), values.begin() + node.loop().states);
    };
    ExpectTypes(node.operands, {body.inputs().begin() + 1, body.inputs().end()}, "operand");
    ExpectTypes(state(node.result_values()), state(body.outputs()), "result");
    ExpectTypes(state(node.operands), state(body.outputs()), "state");
    Verify(body);
  } else if (node.op != Op::kInput && Info(node.op).kind != OpKind::kOther) {
    const Type& stated = node.result()->type;
    const Type inferred = InferType(node.op, node.operands, node.attributes, stated);
    if (inferred != stated) throw InternalError("the result is ", stated, ", expected ", inferred);
  }
}

}  // namespace

void Verify(const Graph& graph) {
  absl::flat_hash_map<const Value*, size_t> uses;
  for (const Node& node : graph.nodes()) {
    try {
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const auto defined = uses.find(node.operands[i]);
        if (defined == uses.end()) throw InternalError("operand ", i, " is not defined before it");
        ++defined->second;
      }
      VerifyTypes(node);
    } catch (const Error& error) {
      throw InternalError(Info(node.op).name, " from ", Describe(node.origins), ": ", error.what());
    }
    for (const auto& result : node.results) uses[result.get()] = 0;
  }
  for (const auto& [value, count] : uses) {
    if (value->users.size() != count) {
      throw InternalError("the result of ", Describe(value->producer->origins), " lists ",
                          value->users.size(), " uses and has ", count);
    }
  }
}

}  // namespace opf
