#include "frontend/import/text_rules.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "frontend/import/node_importer.h"
#include "frontend/model/normalize.h"
#include "frontend/model/text_functions.h"
#include "onnx/defs/schema.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {

struct TextRule {
  pb::FunctionProto pattern, replacement;
  std::map<std::string, const pb::NodeProto*> producers;  // Of the pattern's values.
  std::map<std::string, Tensor> constants;
};

namespace {

// Imports `node` by itself. One that we do not know stays opaque, and gives `unknown`.
std::vector<Value*> ImportAlone(Builder& builder, int opset, const pb::NodeProto& node,
                                const std::map<std::string, Value*>& values, const Type& unknown) {
  const auto origin = MakeOrigin(std::make_shared<pb::NodeProto>(node), 0);
  Scope scope([&](const std::string& name) { return values.at(name); });
  std::vector<Value*> results;
  try {
    for (const Item& item : NodeImporter(builder, {opset}).ImportNode(origin, scope))
      results.push_back(item.tensor());
    return results;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    std::vector<Value*> operands;
    for (const std::string& name : node.input()) {
      if (!name.empty()) operands.push_back(values.at(name));
    }
    const size_t count = node.output_size() - std::ranges::count(node.output(), "");
    return builder
        .EmitNode(Op::kOpaque, operands, attr::Opaque{error.what(), origin},
                  std::vector(count, unknown))
        .result_values();
  }
}

void ReadPattern(TextRule& rule) {
  const pb::FunctionProto& pattern = rule.pattern;
  std::set<std::string> read(pattern.output().begin(), pattern.output().end());
  for (const pb::NodeProto& node : pattern.node()) {
    if (node.output_size() != 1)
      throw InvalidInput("each node of a pattern has one output, unlike ", Quoted(node.op_type()));
    const std::string& name = node.output(0);
    if (node.op_type() == "Constant") {
      Graph scratch;
      Builder builder(scratch);
      const Tensor* tensor =
          ImportAlone(builder, WrittenOpset(pattern), node, {}, {})[0]->constant();
      if (tensor == nullptr) throw InvalidInput("the constant ", Quoted(name), " is not a number");
      rule.constants[name] = *tensor;
    } else if (node.op_type() == "CastLike" && rule.constants.contains(node.input(0))) {
      rule.constants[name] = rule.constants.at(node.input(0));
    } else {
      rule.producers[name] = &node;
    }
  }
  for (const pb::NodeProto& node : pattern.node() | std::views::reverse) {
    if (read.contains(node.output(0)) && rule.producers.contains(node.output(0)))
      read.insert(node.input().begin(), node.input().end());
  }
  if (pattern.output_size() != 1 || !rule.producers.contains(pattern.output(0)))
    throw InvalidInput("a pattern has one output, which an operator gives");
  for (const std::string& name : pattern.input()) {
    if (!read.contains(name))
      throw InvalidInput("the pattern's output does not depend on its input ", Quoted(name));
  }
}

void CheckReplacement(const TextRule& rule) {
  if (rule.replacement.input_size() != rule.pattern.input_size() ||
      rule.replacement.output_size() != 1)
    throw InvalidInput("the replacement needs as many inputs as the pattern, and one output");
  std::set<std::string> bound = {""};
  for (const pb::FunctionProto* function : {&rule.pattern, &rule.replacement}) {
    for (const pb::NodeProto& node : function->node()) {
      for (const pb::AttributeProto& attribute : node.attribute()) {
        if (attribute.has_g()) throw Unsupported("a rule cannot hold a subgraph");
        if (bound.insert(attribute.ref_attr_name()).second && function != &rule.pattern)
          throw InvalidInput("the pattern binds no attribute ", Quoted(attribute.ref_attr_name()));
      }
    }
  }
}

// The ONNX node that `node` stands for, all by itself.
const pb::NodeProto* WrittenAs(const Node& node) {
  if (node.results.size() != 1) return nullptr;
  if (node.spelling() != nullptr) return node.spelling()->proto.get();
  const auto is_part = [&](const Value* operand) {
    return operand->constant() == nullptr && operand->producer->origins == node.origins;
  };
  if (node.operands.empty() || node.origins.size() != 1 ||
      std::ranges::any_of(node.operands, is_part))
    return nullptr;
  const pb::NodeProto& proto = *node.origins[0]->proto;
  return proto.output(0) == node.result()->name ? &proto : nullptr;
}

class Matcher {
 public:
  Matcher(const TextRule& rule, int first_new_id) : rule_(&rule), first_new_id_(first_new_id) {}

  const std::vector<const Node*>& nodes() const { return nodes_; }

  using Goals = std::vector<std::pair<std::string, Value*>>;

  // Whether each value can be the pattern's value of that name, all at once.
  bool Meets(Goals goals) {
    if (goals.empty()) return true;
    const auto [name, value] = goals.back();
    goals.pop_back();
    if (rule_->constants.contains(name))
      return Holds(value, rule_->constants.at(name)) && Meets(goals);
    const auto [bound, is_new] = values_.emplace(name, value);
    if (!is_new) return bound->second == value && Meets(goals);
    if (!HasStatedType(name, value->type)) return false;
    if (!rule_->producers.contains(name)) return Meets(goals);
    const Node& node = *value->producer;
    Goals operands;
    if (!IsLike(*rule_->producers.at(name), node, operands)) return false;
    nodes_.push_back(&node);
    for (int order = 0; order < (Info(node.op).commutative ? 2 : 1); ++order) {
      if (order == 1) std::swap(operands[0].second, operands[1].second);
      Goals all = goals;
      all.insert(all.end(), operands.begin(), operands.end());
      if (Matcher attempt = *this; attempt.Meets(all)) {
        *this = attempt;
        return true;
      }
    }
    return false;
  }

  Value* Replace(Builder& builder, int opset) const {
    const pb::FunctionProto& function = rule_->replacement;
    std::map<std::string, Value*> values;
    for (int i = 0; i < function.input_size(); ++i)
      values[function.input(i)] = values_.at(rule_->pattern.input(i));
    for (const pb::NodeProto& written : function.node()) {
      const pb::NodeProto node = WithBoundAttributes(written);
      const bool is_last = node.output_size() == 1 && node.output(0) == function.output(0);
      const std::vector<Value*> results =
          ImportAlone(builder, opset == 0 ? WrittenOpset(function) : opset, node, values,
                      is_last ? nodes_[0]->result()->type : Type::Unranked(DType::kUnknown));
      auto result = results.begin();
      for (const std::string& name : node.output()) {
        if (!name.empty()) values[name] = *result++;
      }
    }
    return values.at(function.output(0));
  }

 private:
  // Numbers are compared in the model's type.
  static bool Holds(const Value* value, const Tensor& wanted) {
    const Tensor* given = value->constant();
    if (given == nullptr || given->elements() != wanted.elements() ||
        !IsComputable(given->dtype()) || IsFloat(given->dtype()) != IsFloat(wanted.dtype()) ||
        (given->elements() > 1 && given->sizes() != wanted.sizes()))
      return false;
    return IsFloat(given->dtype()) ? given->view() == wanted.As(given->dtype()).view()
                                   : given->ToVector<int64_t>() == wanted.ToVector<int64_t>();
  }

  bool HasStatedType(const std::string& name, const Type& type) const {
    const auto& infos = rule_->pattern.value_info();
    const auto info = std::ranges::find(infos, name, &pb::ValueInfoProto::name);
    if (info == infos.end()) return true;
    const auto& stated = info->type().tensor_type();
    const auto fits = [](const auto& wanted, const Dim& dim) {
      return !wanted.has_dim_value() || dim == wanted.dim_value();
    };
    return static_cast<DType>(stated.elem_type()) == type.dtype &&
           (!stated.has_shape() ||
            (type.has_shape && std::ranges::equal(stated.shape().dim(), type.shape, fits)));
  }

  // Empty if the node gives none and the operator has no default.
  pb::AttributeProto AttributeOf(const pb::NodeProto& node, const std::string& name) const {
    const auto given = std::ranges::find(node.attribute(), name, &pb::AttributeProto::name);
    const pb::OpSchema* schema =
        pb::OpSchemaRegistry::Schema(node.op_type(), WrittenOpset(rule_->pattern), node.domain());
    pb::AttributeProto attribute;
    if (given != node.attribute().end()) {
      attribute = *given;
    } else if (schema != nullptr && schema->attributes().contains(name)) {
      attribute = schema->attributes().at(name).default_value;
    }
    attribute.clear_name();
    attribute.clear_doc_string();
    return attribute;
  }

  bool HasAttribute(const pb::NodeProto& wanted, const pb::NodeProto& given,
                    const std::string& name) {
    const pb::AttributeProto own = AttributeOf(given, name);
    pb::AttributeProto expected = AttributeOf(wanted, name);
    if (expected.has_ref_attr_name())
      expected = attributes_.emplace(expected.ref_attr_name(), own).first->second;
    return own.SerializeAsString() == expected.SerializeAsString();
  }

  // A Reshape has lost its second input, but only its result's shape matters.
  bool ReshapesAs(const pb::NodeProto& wanted, const Node& node) const {
    if (!rule_->constants.contains(wanted.input(1))) return false;
    Graph scratch;
    Builder builder(scratch);
    const std::map<std::string, Value*> values = {
        {wanted.input(0), scratch.AddInput(node.operands[0]->type)},
        {wanted.input(1), builder.Constant(rule_->constants.at(wanted.input(1)))}};
    try {
      return ImportAlone(builder, WrittenOpset(rule_->pattern), wanted, values, {})[0]->type ==
             node.result()->type;
    } catch (const Error&) {
      return false;
    }
  }

  bool IsLike(const pb::NodeProto& wanted, const Node& node, Goals& operands) {
    const pb::NodeProto* given = node.id < first_new_id_ ? WrittenAs(node) : nullptr;
    if (given == nullptr || given->op_type() != wanted.op_type() ||
        (IsStandardDomain(given->domain()) ? "" : given->domain()) != wanted.domain())
      return false;
    if (node.op == Op::kReshape && wanted.input_size() == 2) {
      operands.emplace_back(wanted.input(0), node.operands[0]);
      return ReshapesAs(wanted, node);
    }
    for (int i = 0; i < std::max(wanted.input_size(), given->input_size()); ++i) {
      const auto has = [i](const pb::NodeProto& proto) {
        return i < proto.input_size() && !proto.input(i).empty();
      };
      if (has(wanted) != has(*given) || (has(wanted) && operands.size() == node.operands.size()))
        return false;
      if (has(wanted)) operands.emplace_back(wanted.input(i), node.operands[operands.size()]);
    }
    const auto agrees = [&](const auto& attribute) {
      return HasAttribute(wanted, *given, attribute.name());
    };
    return std::ranges::all_of(wanted.attribute(), agrees) &&
           std::ranges::all_of(given->attribute(), agrees);
  }

  pb::NodeProto WithBoundAttributes(const pb::NodeProto& written) const {
    pb::NodeProto node = written;
    node.clear_attribute();
    for (const pb::AttributeProto& attribute : written.attribute()) {
      const pb::AttributeProto& value =
          attribute.has_ref_attr_name() ? attributes_.at(attribute.ref_attr_name()) : attribute;
      if (value.has_type()) (*node.add_attribute() = value).set_name(attribute.name());
    }
    return node;
  }

  const TextRule* rule_;
  int first_new_id_;
  std::map<std::string, Value*> values_;
  std::map<std::string, pb::AttributeProto> attributes_;
  std::vector<const Node*> nodes_;
};

}  // namespace

std::vector<std::shared_ptr<const TextRule>> ParseRules(std::string_view text) {
  std::vector<std::shared_ptr<TextRule>> rules;
  std::map<std::string, TextRule*> by_name;
  for (pb::FunctionProto& function : ParseFunctions(text)) {
    const std::string name = Quoted(function.name());
    TextRule*& rule = by_name[function.name()];
    if (rule == nullptr) rule = rules.emplace_back(std::make_shared<TextRule>()).get();
    if (function.domain() != "pattern" && function.domain() != "replacement")
      throw InvalidInput("the domain of ", name, R"( must be "pattern" or "replacement")");
    pb::FunctionProto& side = function.domain() == "pattern" ? rule->pattern : rule->replacement;
    if (side.has_name()) throw InvalidInput("the rule ", name, " has a second ", function.domain());
    side = std::move(function);
  }
  for (const auto& [name, rule] : by_name) {
    try {
      if (!rule->pattern.has_name() || !rule->replacement.has_name())
        throw InvalidInput("it has no ", rule->pattern.has_name() ? "replacement" : "pattern");
      CheckReplacement(*rule);
      ReadPattern(*rule);
    } catch (const Error& error) {
      throw error.Within("the rule ", Quoted(name));
    }
  }
  return {rules.begin(), rules.end()};
}

const std::string& NameOf(const TextRule& rule) { return rule.pattern.name(); }

std::map<std::string, int64_t> ImportsOf(const TextRule& rule) {
  std::map<std::string, int64_t> imports;
  for (const auto& import : rule.replacement.opset_import())
    imports[import.domain()] = import.version();
  return imports;
}

void CheckFitsOpset(const TextRule& rule, int opset) {
  try {
    CheckFitsOpset(rule.replacement, opset);
  } catch (const Error& error) {
    throw error.Within("the rule ", Quoted(NameOf(rule)), " does not fit the file (see ",
                       SpellOption("opset"), ")");
  }
}

std::optional<TextMatch> Match(const TextRule& rule, const Node& root, int first_new_id) {
  Matcher matcher(rule, first_new_id);
  if (root.results.size() != 1 || !matcher.Meets({{rule.pattern.output(0), root.result()}}))
    return std::nullopt;
  return TextMatch{matcher.nodes(), [matcher](Builder& builder, int opset) {
                     return matcher.Replace(builder, opset);
                   }};
}

}  // namespace opf
