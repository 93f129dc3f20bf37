// Adds standard ONNX operators to a graph, as importing them would. So a rule can make nodes that
// `optimize` writes under their own names.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph/builder.h"

namespace opf {

using OnnxAttribute = std::variant<int64_t, double, std::string, Ints>;
using OnnxAttributes = std::map<std::string, OnnxAttribute>;

// An omitted input is null.
std::vector<Expr> SpellAll(Builder& builder, int opset, std::string_view op_type,
                           const std::vector<Value*>& inputs, const OnnxAttributes& attributes,
                           int outputs);
inline Expr Spell(Builder& builder, int opset, std::string_view op_type,
                  const std::vector<Value*>& inputs, const OnnxAttributes& attributes = {}) {
  return SpellAll(builder, opset, op_type, inputs, attributes, 1)[0];
}

// The composite `like`, with its name and attributes, on other inputs.
std::vector<Expr> RespellAll(Builder& builder, int opset, const Node& like,
                             const std::vector<Value*>& inputs, const OnnxAttributes& changes,
                             std::string_view op_type = {});
inline Expr Respell(Builder& builder, int opset, const Node& like,
                    const std::vector<Value*>& inputs, const OnnxAttributes& changes = {},
                    std::string_view op_type = {}) {
  return RespellAll(builder, opset, like, inputs, changes, op_type)[0];
}

// Whether `node` is a composite for this standard operator.
bool IsOnnx(const Node& node, std::string_view op_type);

}  // namespace opf
